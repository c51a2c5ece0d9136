"""Database fixtures for SQLite and Postgres, with the schema created by the real migrations."""

from contextlib import closing

import pytest

from prostate_cad.service.db.database import Database
from prostate_cad.settings import Settings
from tests.support.servers import Postgres


@pytest.fixture(scope="session")
def postgres():
    """A shared server. A test that stops Postgres must start its own instance."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_settings(request, tmp_path):
    """Settings with an empty data directory and an empty database."""
    if request.param == "sqlite":
        yield Settings(data_dir=tmp_path / "data")
        return
    server = request.getfixturevalue("postgres")
    url = server.create_database()
    yield Settings(data_dir=tmp_path / "data", database_url=url)
    server.drop_database(url)


@pytest.fixture
def database(database_settings):
    with closing(Database.open(database_settings)) as migrated_database:
        yield migrated_database
