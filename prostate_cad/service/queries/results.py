"""Result versions. A version is immutable, and is current only while its study is `done`."""

from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad.service.db.pagination import PAGE_SIZE, ResponseModel, parse_cursor
from prostate_cad.service.db.tables import PENDING_STATUSES, ResultVersion, Study
from prostate_cad.service.errors import NoCurrentResultError, NotFoundError
from prostate_cad.service.queries.study_queries import find_study


class FeedEntry(ResponseModel):
    study_instance_uid: str
    accession: str
    patient_id: str
    version: int
    current: bool
    """False once a later version exists, and while the study is not `done`."""
    likelihood: float
    created_at: datetime


class Feed(ResponseModel):
    items: list[FeedEntry]
    next_cursor: str
    """The `cursor` for all subsequent entries, including future ones."""


def find_result(session: Session, study_instance_uid: str, version: int | None = None) -> ResultVersion:
    """Return the result with `version`, or the current result if `version` is None."""
    study = find_study(session, study_instance_uid)
    requested_version = study.version if version is None else version
    if requested_version is None:
        raise NoCurrentResultError(study.status, study.reason)
    result = find_version(session, study, requested_version) if 0 < requested_version <= study.latest_version else None
    if result is None:
        raise NotFoundError(f"Result version {version} does not exist; the latest version is {study.latest_version}.")
    return result


def find_version(session: Session, study: Study, version: int) -> ResultVersion | None:
    return session.scalar(select(ResultVersion).filter_by(study_id=study.id, version=version))


def is_result_pending(session: Session, study_instance_uid: str, version: int | None) -> bool:
    study = find_study(session, study_instance_uid)
    return study.status in PENDING_STATUSES and (version is None or version > study.latest_version)


def get_results_feed(session: Session, cursor: str | None = None, limit: int = PAGE_SIZE) -> Feed:
    """Return a page of versions, oldest first. Following `next_cursor` yields each exactly once."""
    last_id = parse_cursor(cursor) if cursor else 0
    query = select(ResultVersion, Study).join_from(ResultVersion, Study)
    rows = session.execute(query.where(ResultVersion.id > last_id).order_by(ResultVersion.id).limit(limit)).all()
    items = [
        FeedEntry(
            study_instance_uid=study.study_instance_uid,
            accession=study.accession,
            patient_id=study.patient_id,
            version=result.version,
            current=result.version == study.version,
            likelihood=result.likelihood,
            created_at=result.created_at,
        )
        for result, study in rows
    ]
    return Feed(items=items, next_cursor=str(rows[-1][0].id if rows else last_id))
