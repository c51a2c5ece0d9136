from contextlib import closing
from functools import partial

import pytest

from prostate_cad.service.db.database import Database
from prostate_cad.settings import Settings
from tests.support.outbox import OutboxDriver
from tests.support.tls import certificate  # noqa: F401


@pytest.fixture
def create_outbox(tmp_path):
    """A factory that takes destinations and settings. SQLite only: queue tests cover Postgres."""
    settings = Settings(data_dir=tmp_path / "data")
    with closing(Database.open(settings)) as database:
        yield partial(OutboxDriver, database, settings)
