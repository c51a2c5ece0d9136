"""Summary statistics of the job queue and the workers."""

from datetime import timedelta
from statistics import median

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.db.tables import Job, Status, Study
from prostate_cad.service.queues.workers import WorkerSummary, list_live_workers

RECENT_JOB_LIMIT = 100


class Overview(ResponseModel):
    counts: dict[Status, int]
    oldest_waiting_s: float | None
    """The time since the oldest `queued` job became ready."""
    finished_last_hour: int
    finished_last_day: int
    median_time_to_result_s: float | None
    """The median time from ready to `done`, over the last 100 studies of the past day."""
    workers: list[WorkerSummary]


def build_overview(session: Session) -> Overview:
    now = get_utc_now()
    hour_cutoff, day_cutoff = now - timedelta(hours=1), now - timedelta(days=1)
    counts = session.execute(select(Study.status, func.count()).group_by(Study.status))
    oldest_ready_at = session.scalar(
        select(func.min(Job.ready_at)).join_from(Job, Study).where(Study.status == Status.QUEUED)
    )
    recent_jobs = session.execute(
        select(Job.ready_at, Job.finished_at, Study.status)
        .join_from(Job, Study)
        .where(Job.finished_at > day_cutoff)
        .order_by(Job.finished_at.desc())
        .limit(RECENT_JOB_LIMIT)
    )
    latencies_s = [
        (finished_at - ready_at).total_seconds()
        for ready_at, finished_at, status in recent_jobs
        if finished_at and status is Status.DONE
    ]
    finished_last_hour, finished_last_day = (
        session.execute(select(func.count()).where(Job.finished_at > cutoff)).scalar_one()
        for cutoff in (hour_cutoff, day_cutoff)
    )
    return Overview(
        counts=dict.fromkeys(Status, 0) | dict(counts.all()),
        oldest_waiting_s=None if oldest_ready_at is None else (now - oldest_ready_at).total_seconds(),
        finished_last_hour=finished_last_hour,
        finished_last_day=finished_last_day,
        median_time_to_result_s=median(latencies_s) if latencies_s else None,
        workers=list_live_workers(session),
    )
