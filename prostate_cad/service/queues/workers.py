"""The worker registry, updated by heartbeats."""

from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import compute_due_time, get_utc_now
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.db.tables import Worker


class WorkerSummary(ResponseModel):
    name: str
    model_version: str | None
    """Null until the model is loaded."""
    problem: str | None
    """The error that prevents the worker from running jobs."""
    started_at: datetime


def record_heartbeat(
    session: Session, name: str, ttl_s: float, model_version: str | None, error_message: str | None
) -> None:
    session.merge(
        Worker(name=name, model_version=model_version, problem=error_message, alive_until=compute_due_time(ttl_s))
    )


def unregister_worker(session: Session, name: str) -> None:
    """Delete the worker's row, and all rows whose heartbeat expired more than a day ago."""
    is_stale = Worker.alive_until < get_utc_now() - timedelta(days=1)
    session.execute(delete(Worker).where((Worker.name == name) | is_stale))


def list_live_workers(session: Session) -> list[WorkerSummary]:
    rows = session.scalars(select(Worker).where(Worker.alive_until > get_utc_now()).order_by(Worker.name))
    return [WorkerSummary.model_validate(row) for row in rows]
