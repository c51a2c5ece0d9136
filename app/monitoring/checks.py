"""Readiness checks of the service's dependencies. They are fast enough to poll."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from app.monitoring.formatting import format_size
from prostate_cad.detection.model.manifest import Manifest
from prostate_cad.errors import UserError
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.queues.workers import WorkerSummary, list_live_workers
from prostate_cad.service.storage.files import get_free_bytes
from prostate_cad.settings import Settings, get_env_name


class CheckResult(ResponseModel):
    name: str
    passed: bool  # The field name is a public JSON key.
    detail: str


def run_check(name: str, run_probe: Callable[[], str]) -> CheckResult:
    """Call `run_probe`, which returns a detail message on success and raises UserError on failure."""
    try:
        return CheckResult(name=name, passed=True, detail=run_probe())
    except UserError as error:
        return CheckResult(name=name, passed=False, detail=str(error))


def run_readiness_checks(settings: Settings, database: Database) -> list[CheckResult]:
    workers: list[WorkerSummary] = []

    def probe_database() -> str:
        with translate_database_error(), database.read() as session:
            workers.extend(list_live_workers(session))
        return f"{get_backend_name(database)} is reachable."

    return [
        run_check("database", probe_database),
        run_check("broker", lambda: probe_broker(settings)),
        run_check("disk", lambda: probe_disk(settings, database.data_dir)),
        run_check("model", lambda: _probe_model(settings, workers)),
    ]


@contextmanager
def translate_database_error() -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise UserError(f"The database cannot be used: {cause}") from error


def get_backend_name(database: Database) -> str:
    return {"sqlite": "SQLite", "postgresql": "Postgres"}[database.engine.name]


def is_sqlite_file_missing(database: Database) -> bool:
    """Call before connecting, which would create an empty SQLite file if `data_dir` is wrong."""
    return database.engine.name == "sqlite" and not os.access(str(database.engine.url.database), os.F_OK)


def probe_broker(settings: Settings) -> str:
    if settings.broker_url is None:
        return "No broker is configured, so the gateway runs the jobs."
    from worker.celery_app import check_broker  # Embedded mode never imports Celery.

    check_broker(settings)
    return "The broker is reachable."


def probe_disk(settings: Settings, directory: Path) -> str:
    if not (os.access(directory, os.W_OK | os.X_OK) and directory.is_dir()):
        raise UserError(f"{directory} is not a writable directory.")
    free_bytes = get_free_bytes(directory)
    if free_bytes < settings.min_free_bytes:
        raise UserError(
            f"Only {format_size(free_bytes)} of disk space is free, so studies are rejected. "
            f"{get_env_name('min_free_bytes')} is {format_size(settings.min_free_bytes)}."
        )
    return f"{format_size(free_bytes)} free."


def get_worker_error(settings: Settings, workers: Sequence[WorkerSummary]) -> str | None:
    """Return the reason why no worker can run jobs, or None if one can."""
    if not workers:
        command = "prostate-cad worker" if settings.broker_url else "prostate-cad serve"
        return f"No worker is alive, so no study is being analysed. Start “{command}”."
    return workers[0].problem if all(worker.problem for worker in workers) else None


def list_model_versions(workers: Sequence[WorkerSummary]) -> list[str]:
    return sorted({worker.model_version for worker in workers if worker.model_version})


def _probe_model(settings: Settings, workers: Sequence[WorkerSummary]) -> str:
    if versions := list_model_versions(workers):
        return f"Version {' and '.join(versions)} is loaded."
    if settings.broker_url and not any(worker.problem for worker in workers):
        # Workers are transient, and the gateway must keep receiving studies without them.
        manifest = Manifest.read(settings.model_dir or Path(str(files("models"))))
        return f"Version {manifest.version} is valid. No worker has loaded it."
    raise UserError(get_worker_error(settings, workers) or "The model is still loading.")
