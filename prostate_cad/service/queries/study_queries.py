"""Study and job queries for the API and the dashboard."""

from collections.abc import Collection
from datetime import date, datetime
from typing import Self

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad.service.db.pagination import MAX_ID, PAGE_SIZE, Page, ResponseModel, fetch_page
from prostate_cad.service.db.tables import Event, Job, ResultVersion, Series, Status, Study
from prostate_cad.service.errors import NotFoundError


class StudySummary(ResponseModel):
    study_instance_uid: str
    patient_id: str
    patient_name: str
    accession: str
    study_date: date | None
    description: str
    instance_count: int
    status: Status
    reason: str | None
    """The reason for the status `not_analysed` or `failed`."""
    version: int | None
    """The version of the current result. Null unless the study is `done`."""
    created_at: datetime
    updated_at: datetime


class JobSummary(ResponseModel):
    id: int
    study_instance_uid: str
    accession: str
    status: Status
    reason: str | None
    priority: int
    attempts: int
    worker: str | None
    due_at: datetime | None
    """The end of the quiet period, retry delay or lease."""
    ready_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def from_job(cls, job: Job, study: Study) -> Self:
        return cls.model_validate(
            {name: getattr(job if hasattr(job, name) else study, name) for name in cls.model_fields}
        )


class SeriesSummary(ResponseModel):
    series_instance_uid: str
    number: int | None
    modality: str
    description: str
    instance_count: int
    role: str | None
    """The comma-separated roles of the series in the latest job."""
    unused_reason: str | None


class VersionSummary(ResponseModel):
    version: int
    likelihood: float
    created_at: datetime


class EventSummary(ResponseModel):
    at: datetime
    kind: str
    """The new status, or `objects` once the DICOM objects are written."""
    detail: str | None
    stage_seconds: dict[str, float]


class StudyDetail(StudySummary):
    psa_ng_ml: float | None
    overrides: dict[str, str]
    """The Series Instance UIDs that an administrator selected, by role."""
    images_removed: bool
    """Whether the source images were removed after their retention time."""
    job: JobSummary | None
    series: list[SeriesSummary]
    versions: list[VersionSummary]
    timeline: list[EventSummary]


def find_study(session: Session, study_instance_uid: str, *, for_update: bool = False) -> Study:
    query = select(Study).where(Study.study_instance_uid == study_instance_uid)
    if for_update:
        query = query.with_for_update().execution_options(populate_existing=True)
    study = session.scalar(query)
    if study is None:
        raise NotFoundError("No study has the requested `study_instance_uid`.")
    return study


def list_studies(
    session: Session,
    *,
    accession: str | None = None,
    patient_id: str | None = None,
    statuses: Collection[Status] = (),
    date_from: date | None = None,
    date_to: date | None = None,
    cursor: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[StudySummary]:
    """Return a page of studies, newest first. Text filters match exactly; dates are inclusive."""
    query = select(Study)
    if accession:
        query = query.where(Study.accession == accession)
    if patient_id:
        query = query.where(Study.patient_id == patient_id)
    if statuses:
        query = query.where(Study.status.in_(statuses))
    if date_from:
        query = query.where(Study.study_date >= date_from)
    if date_to:
        query = query.where(Study.study_date <= date_to)
    return fetch_page(session, query, Study.id, StudySummary.model_validate, cursor, limit)


def get_study_detail(session: Session, study_instance_uid: str) -> StudyDetail:
    study = find_study(session, study_instance_uid)
    job = session.scalar(select(Job).where(Job.study_id == study.id))
    related_rows = {
        name: session.scalars(select(table).filter_by(study_id=study.id).order_by(*order_columns)).all()
        for name, table, order_columns in (
            ("series", Series, [Series.number.nulls_last(), Series.id]),
            ("versions", ResultVersion, [ResultVersion.version]),
            ("timeline", Event, [Event.id]),
        )
    }
    study_fields = {name: getattr(study, name) for name in StudyDetail.model_fields if hasattr(study, name)}
    return StudyDetail.model_validate({**study_fields, **related_rows, "job": job and JobSummary.from_job(job, study)})


def list_jobs(
    session: Session, *, statuses: Collection[Status] = (), cursor: str | None = None, limit: int = PAGE_SIZE
) -> Page[JobSummary]:
    query = select(Job, Study).join_from(Study, Job)
    if statuses:
        query = query.where(Study.status.in_(statuses))
    return fetch_page(session, query, Study.id, JobSummary.from_job, cursor, limit)


def get_job_summary(session: Session, job_id: int) -> JobSummary:
    job = session.get(Job, job_id) if 0 < job_id <= MAX_ID else None
    if job is None:
        raise NotFoundError(f"There is no job with ID {job_id}.")
    return JobSummary.from_job(job, session.get_one(Study, job.study_id))
