import pytest

from tests.support.databases import database, database_settings, postgres  # noqa: F401
from tests.support.job_queue import QueueDriver


@pytest.fixture
def queue(database, database_settings):  # noqa: F811
    return QueueDriver(database, database_settings, lease_seconds=3600, retry_seconds=3600)
