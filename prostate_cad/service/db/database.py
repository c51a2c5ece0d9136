"""Connections, migrations and transactions for SQLite and Postgres."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from importlib.resources import files
from pathlib import Path
from typing import Self

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, OperationalError
from sqlalchemy.orm import Session

from prostate_cad.errors import UserError
from prostate_cad.settings import Settings

LOCK_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10


class AdvisoryLock(IntEnum):
    """Postgres advisory lock keys, for operations that must be serialized across transactions."""

    MIGRATE = 0x70636164_01
    ADD_RESULT = 0x70636164_02


def acquire_advisory_lock(session: Session, lock: AdvisoryLock) -> None:
    """Acquire `lock` until the transaction ends. On SQLite, which has a single writer, do nothing."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.pg_advisory_xact_lock(int(lock))))


@contextmanager
def open_session(connection: Connection) -> Iterator[Session]:
    """Yield an ORM session within the current transaction of `connection`."""
    with Session(connection) as session, session.begin():
        yield session


class Database:
    """The database and the data directory to which its paths are relative. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        """Create the engines, which connect lazily. Unlike `open`, this does not migrate."""
        self.data_dir: Path = settings.data_dir.resolve()
        url = _build_url(settings, self.data_dir)
        if url.get_backend_name() == "sqlite":
            self.engine = _create_sqlite_engine(url)
            self._read_engine = self.engine.execution_options(begin="BEGIN")
        else:
            self.engine = _create_postgres_engine(url)
            self._read_engine = self.engine.execution_options(isolation_level="REPEATABLE READ")

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """Return the database after creating the data directory and applying pending migrations."""
        database = cls(settings)
        try:
            database.data_dir.mkdir(parents=True, exist_ok=True)
            database.data_dir.chmod(0o700)
            database._apply_migrations()
        except OSError as error:
            raise UserError(f"The data directory cannot be used: {error}") from error
        except OperationalError as error:
            raise UserError(f"The database cannot be opened: {error.orig}") from error
        return database

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a consistent snapshot that blocks no writer. Loaded rows stay readable afterwards."""
        with Session(self._read_engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a transaction that commits durably on exit. Keep it short, and never nest two."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        self.engine.dispose()

    def _apply_migrations(self) -> None:
        # Imported here because processes that only run jobs never migrate.
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config()
        config.set_main_option("script_location", str(files("migrations")).replace("%", "%%"))
        # Switching SQLite to WAL fails immediately if another process is doing so concurrently.
        with (self.data_dir / "migration.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            with self.write() as session:
                acquire_advisory_lock(session, AdvisoryLock.MIGRATE)
                config.attributes["connection"] = session.connection()
                try:
                    command.upgrade(config, "head")
                except CommandError as error:
                    raise UserError(f"The database schema is from a later release. {error}.") from error


def _build_url(settings: Settings, data_dir: Path) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(data_dir / "prostate-cad.sqlite"))
    invalid_url_error = UserError("PROSTATE_CAD_DATABASE_URL must be a postgresql:// or sqlite:/// URL.")
    try:
        url = make_url(settings.database_url.get_secret_value())
    except (ArgumentError, ValueError):
        raise invalid_url_error from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or not url.database:
        raise invalid_url_error
    return url


def _create_postgres_engine(url: URL) -> Engine:
    # A suspended process must not hold a study's lock indefinitely.
    session_options = f"-c idle_in_transaction_session_timeout={LOCK_TIMEOUT_S}s"
    default_parameters = {"connect_timeout": str(CONNECT_TIMEOUT_S), "options": session_options}
    return create_engine(
        url.set(query=default_parameters | dict(url.query)),
        hide_parameters=True,  # Parameters contain patient names, and errors are logged.
        pool_pre_ping=True,
        max_overflow=15,
    )


def _create_sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, hide_parameters=True, max_overflow=-1, connect_args={"timeout": LOCK_TIMEOUT_S})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # `begin_transaction` issues BEGIN, not the driver.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        # Writers lock at BEGIN: upgrading a read transaction would fail instead of waiting.
        connection.exec_driver_sql(connection.get_execution_options().get("begin", "BEGIN IMMEDIATE"))

    return engine
