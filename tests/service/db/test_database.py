import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from threading import Barrier

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text
from sqlalchemy.exc import IntegrityError

from prostate_cad.errors import UserError
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import Base, Study
from prostate_cad.settings import Settings
from tests.support.servers import reserve_port


def test_migrations_match_orm_metadata(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_open_migrates_once_when_called_concurrently(database_settings, tmp_path):
    barrier = Barrier(4)

    def open_and_count_versions(index):
        # With Postgres the services may run on different hosts, which share no file lock.
        data_dir = tmp_path / str(index if database_settings.database_url else 0)
        barrier.wait()
        database = Database.open(database_settings.model_copy(update={"data_dir": data_dir}))
        with database.read() as session:
            versions = session.scalars(text("SELECT * FROM alembic_version")).all()
        database.close()
        return len(versions)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(open_and_count_versions, range(4))) == [1, 1, 1, 1]


def test_sqlite_uses_wal_with_full_synchronous_mode(tmp_path):
    with Database.open(Settings(data_dir=tmp_path)).write() as session:
        assert session.scalar(text("PRAGMA journal_mode")) == "wal"
        assert session.scalar(text("PRAGMA synchronous")) == 2  # FULL


def test_open_restricts_data_directory_to_owner(tmp_path):
    tmp_path.chmod(0o755)
    Database.open(Settings(data_dir=tmp_path))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_read_uses_snapshot_without_blocking_writer(database):
    count_query = select(func.count(Study.id))
    with database.read() as read_session:
        assert read_session.scalar(count_query) == 0
        with database.write() as write_session:
            write_session.add(Study(study_instance_uid="1"))
        assert read_session.scalar(count_query) == 0


def test_columns_sanitize_text_and_convert_time_to_utc(database):
    timestamp = datetime(2026, 7, 1, 12, tzinfo=timezone(timedelta(hours=9)))
    with database.write() as session:
        session.add(Study(study_instance_uid="1", patient_name="山田\0\ud800", created_at=timestamp))
    with database.read() as session:
        study = session.scalar(select(Study).filter_by(patient_name="山田\0\ud800"))
    assert study.patient_name == "山田\ufffd?"
    assert study.created_at.isoformat() == "2026-07-01T03:00:00+00:00"


def test_database_error_omits_patient_name(queue):
    queue.add_study("1.1")
    with pytest.raises(IntegrityError) as error_info:
        queue.add_study("1.1", patient_name="Doe^John")
    assert "Doe" not in str(error_info.value)


@pytest.mark.parametrize("url", ["invalid", "mysql://user:hunter2@localhost/db", "sqlite://"])
def test_open_names_setting_for_invalid_database_url(tmp_path, url):
    with pytest.raises(UserError, match="PROSTATE_CAD_DATABASE_URL must be"):
        Database.open(Settings(data_dir=tmp_path, database_url=url))


def test_open_reports_unreachable_database_without_password(tmp_path):
    url = f"postgresql://user:hunter2@127.0.0.1:{reserve_port()}/db"
    with pytest.raises(UserError, match="The database cannot be opened") as error_info:
        Database.open(Settings(data_dir=tmp_path, database_url=url))
    assert "hunter2" not in str(error_info.value)


def test_open_rejects_schema_from_later_release(database, database_settings):
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UserError, match="later release"):
        Database.open(database_settings)
