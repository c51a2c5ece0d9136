"""The job queue. Only this module changes a study's status.

    receiving --> queued <--> running --> done | not_analysed | failed

New input resets the job from any status, and revokes the lease of a running attempt. `Job.due_at`
is the end of the quiet period, the retry delay or the lease, depending on the status.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

from sqlalchemy import ColumnElement, Select, bindparam, exists, select, update
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import compute_due_time, get_utc_now
from prostate_cad.service.db.tables import Event, Job, Status, Study
from prostate_cad.service.queues import deliveries
from prostate_cad.settings import Settings

MAX_BACKOFF_EXPONENT = 6
WORKER_LOST_REASON = "The worker stopped, or lost its database connection, during the analysis."

# Built once, because ingestion runs this statement for every instance.
_RESTART_QUIET_PERIOD = (
    update(Job)
    .where(Job.study_id == bindparam("study"))
    .where(exists().where(Study.id == Job.study_id, Study.status == Status.RECEIVING))
    .values(due_at=bindparam("due_time"), ready_at=bindparam("due_time"))
)


class LeaseLostError(Exception):
    """The job was cancelled, received new input or was reassigned. The attempt must be aborted."""


@dataclass(frozen=True)
class JobLease:
    job_id: int
    study_id: int
    token: str


def schedule_job(session: Session, study_id: int, due_at: datetime) -> None:
    """Schedule the job at `due_at` after an input change. The caller must hold the study's lock."""
    if due_at > get_utc_now():
        parameters = {"study": study_id, "due_time": due_at}
        if session.connection().execute(_RESTART_QUIET_PERIOD, parameters).rowcount:
            return
    reset_job(session, session.get_one(Study, study_id, populate_existing=True), due_at)


def reschedule_jobs(session: Session, study_ids: Collection[int], due_at: datetime) -> None:
    """Set the end of the quiet period to `due_at` for the studies that are still receiving."""
    for study in _lock_studies(session, Study.id.in_(study_ids), Study.status == Status.RECEIVING):
        schedule_job(session, study.id, due_at)


def handle_resend(session: Session, study_id: int, due_at: datetime) -> None:
    """Extend the quiet period, or restart a failed job, after identical content was resent."""
    is_reschedulable = Study.status.in_([Status.RECEIVING, Status.FAILED])
    for study in _lock_studies(session, Study.id == study_id, is_reschedulable):
        schedule_job(session, study.id, due_at)


def reset_job(session: Session, study: Study, due_at: datetime, reason: str | None = None) -> None:
    """Reset the locked study's job for a new run at `due_at`."""
    job = find_job(session, study) or Job(study_id=study.id)
    job.due_at = job.ready_at = due_at
    job.attempts = 0
    job.lease = job.worker = job.started_at = job.finished_at = None
    session.add(job)
    _set_status(session, study, Status.RECEIVING if due_at > get_utc_now() else Status.QUEUED, reason)


def find_job(session: Session, study: Study) -> Job | None:
    query = select(Job).where(Job.study_id == study.id)
    return session.scalar(query.execution_options(populate_existing=True))


def has_due_jobs(session: Session) -> bool:
    return bool(session.scalar(select(exists().where(Job.due_at <= get_utc_now()))))


def get_ready_jobs(session: Session) -> set[tuple[int, datetime | None]]:
    """Return the ID and due time of each job that can be leased now."""
    return set(session.execute(_select_due_jobs(Status.QUEUED).with_only_columns(Job.id, Job.due_at)))


def has_overdue_jobs(session: Session) -> bool:
    """Return whether a quiet period or lease has expired. Read-only, so an idle service acquires no locks."""
    return session.execute(_select_due_jobs(Status.RECEIVING, Status.RUNNING).limit(1)).first() is not None


def process_overdue_jobs(session: Session, settings: Settings) -> None:
    """Queue jobs whose quiet period has ended, and retry or fail those whose lease has expired."""
    query = _select_due_jobs(Status.RECEIVING, Status.RUNNING).with_for_update(skip_locked=True)
    for job, study in session.execute(query).all():
        if study.status is Status.RECEIVING:
            _set_status(session, study, Status.QUEUED)
        else:
            _retry_or_fail_job(session, settings, job, study, WORKER_LOST_REASON, delay_s=0)


def lease_next_job(session: Session, settings: Settings, worker_name: str) -> JobLease | None:
    """Lease the ready job with the highest priority and the earliest due time, if any."""
    process_overdue_jobs(session, settings)
    # The join also locks the study, and skips studies that ingestion has locked, so the query never blocks.
    next_job_query = (
        _select_due_jobs(Status.QUEUED)
        .with_only_columns(Job.id)
        .order_by(Job.priority.desc(), Job.due_at)
        .limit(1)
        .with_for_update(skip_locked=True)
        .correlate(None)
    )
    token = uuid4().hex
    row = session.execute(
        update(Job)
        .where(Job.id == next_job_query.scalar_subquery())
        .values(
            lease=token,
            worker=worker_name,
            attempts=Job.attempts + 1,
            started_at=get_utc_now(),
            due_at=compute_due_time(settings.lease_seconds),
        )
        .returning(Job.id, Job.study_id, Job.attempts)
    ).first()
    if row is None:
        return None
    study = session.get_one(Study, row.study_id)
    _set_status(session, study, Status.RUNNING, f"Attempt {row.attempts}, on {worker_name}.")
    return JobLease(row.id, row.study_id, token)


def renew_lease(session: Session, settings: Settings, lease: JobLease) -> None:
    job, _ = lock_leased_job(session, lease)
    job.due_at = compute_due_time(settings.lease_seconds)


def lock_leased_job(session: Session, lease: JobLease) -> tuple[Job, Study]:
    """Lock the job's study, or raise `LeaseLostError`. This is the fencing check before every write."""
    study = session.get(Study, lease.study_id, with_for_update=True)
    job = None if study is None else find_job(session, study)
    if study is None or job is None or job.lease != lease.token:
        raise LeaseLostError
    return job, study


def fail_attempt(session: Session, settings: Settings, lease: JobLease, failure_reason: str) -> None:
    """Schedule a retry with exponential backoff, or fail the job after `max_attempts`."""
    job, study = lock_leased_job(session, lease)
    delay_s = settings.retry_seconds * 2 ** min(job.attempts - 1, MAX_BACKOFF_EXPONENT)
    _retry_or_fail_job(session, settings, job, study, failure_reason, delay_s)


def requeue_job(session: Session, lease: JobLease) -> None:
    """Requeue the job without counting the attempt, when its worker shuts down."""
    job, study = lock_leased_job(session, lease)
    job.attempts -= 1
    job.lease, job.due_at = None, job.ready_at
    _set_status(session, study, Status.QUEUED, "The worker was shut down.")


def finish_job(
    session: Session,
    job: Job,
    study: Study,
    status: Status,
    detail: str,
    stage_seconds: Mapping[str, float] | None = None,
) -> None:
    """Set the locked study's final `status`. Unless that is `done`, `detail` is also the reason."""
    job.due_at = job.lease = None
    job.priority, job.finished_at = 0, get_utc_now()
    _set_status(session, study, status, detail, stage_seconds)
    deliveries.add_outbox_entry(session, study)


def invalidate_result(session: Session, study: Study, reason: str) -> None:
    """Mark a `done` study whose result was removed as `not_analysed`, without a notification."""
    previous_updated_at = study.updated_at
    _set_status(session, study, Status.NOT_ANALYSED, reason)
    study.updated_at = previous_updated_at  # The images' retention time is measured from `updated_at`.


def add_event(
    session: Session,
    study_id: int,
    event_type: str,
    detail: str | None,
    stage_seconds: Mapping[str, float] | None = None,
) -> None:
    rounded_seconds = {stage: round(value, 3) for stage, value in (stage_seconds or {}).items()}
    session.add(Event(study_id=study_id, kind=event_type, detail=detail, stage_seconds=rounded_seconds))


def _retry_or_fail_job(
    session: Session, settings: Settings, job: Job, study: Study, failure_reason: str, delay_s: float
) -> None:
    if job.attempts >= settings.max_attempts:
        reason = (
            f"{failure_reason} That was attempt {job.attempts} of {settings.max_attempts}. "
            f"See the log for job {job.id}, then retry the job or send the study again."
        )
        finish_job(session, job, study, Status.FAILED, reason)
    else:
        job.lease, job.due_at = None, compute_due_time(delay_s)
        _set_status(session, study, Status.QUEUED, failure_reason)


def _set_status(
    session: Session,
    study: Study,
    status: Status,
    detail: str | None = None,
    stage_seconds: Mapping[str, float] | None = None,
) -> None:
    study.status, study.updated_at = status, get_utc_now()
    study.reason = detail if status in (Status.NOT_ANALYSED, Status.FAILED) else None
    add_event(session, study.id, status.value, detail, stage_seconds)
    session.flush()


def _select_due_jobs(*statuses: Status) -> Select[Job, Study]:
    return select(Job, Study).join_from(Job, Study).where(Job.due_at <= get_utc_now(), Study.status.in_(statuses))


def _lock_studies(session: Session, *conditions: ColumnElement[bool]) -> list[Study]:
    query = select(Study).where(*conditions).order_by(Study.study_instance_uid).with_for_update()
    return list(session.scalars(query))
