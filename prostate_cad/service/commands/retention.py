"""Removal of source images and results whose retention time has expired."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from sqlalchemy import ColumnElement, delete, exists, select, update
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import (
    PENDING_STATUSES,
    Instance,
    ResultVersion,
    Series,
    Study,
    get_images_directory,
)
from prostate_cad.service.queues import jobs
from prostate_cad.service.queues.deliveries import has_pending_delivery
from prostate_cad.service.storage.deletions import schedule_deletion
from prostate_cad.settings import Settings

# Bounds one pass, so that enabling retention on a large archive does not delay a shutdown.
STUDIES_PER_PASS = 100
RESULT_EXPIRED_REASON = "The result has passed its retention time. Retry the job to make a new one."

_HAS_RESULTS = exists().where(ResultVersion.study_id == Study.id)


def apply_retention(database: Database, settings: Settings) -> None:
    """Remove expired data of studies with no pending analysis or delivery. `process_deletions` deletes the files."""
    is_idle = Study.status.not_in(PENDING_STATUSES) & ~has_pending_delivery(settings)
    if settings.keep_images_days is not None:
        cutoff = _compute_cutoff(settings.keep_images_days)
        has_expired_images = Study.images_removed.is_(False) & (Study.updated_at < cutoff)
        _process_matching_studies(database, is_idle & has_expired_images, partial(_remove_images, database.data_dir))
    if settings.keep_results_days is not None:
        cutoff = _compute_cutoff(settings.keep_results_days)
        has_expired_results = Study.id.in_(select(ResultVersion.study_id).where(ResultVersion.created_at < cutoff))
        _process_matching_studies(database, is_idle & has_expired_results, partial(_remove_results, cutoff=cutoff))
        is_empty = Study.images_removed.is_(True) & (Study.updated_at < cutoff) & ~_HAS_RESULTS
        _process_matching_studies(database, is_idle & is_empty, remove_study)


def remove_study(session: Session, study: Study) -> None:
    schedule_deletion(session, study.directory)
    session.delete(study)
    session.flush()


def _process_matching_studies(
    database: Database, condition: ColumnElement[bool], process_study: Callable[[Session, Study], None]
) -> None:
    query = select(Study).where(condition)
    with database.read() as session:
        study_ids = session.scalars(query.with_only_columns(Study.id).limit(STUDIES_PER_PASS)).all()
    for study_id in study_ids:
        with database.write() as session:
            session.get(Study, study_id, with_for_update=True)
            # Check again under the lock, since the study may just have been resent.
            if study := session.scalar(query.where(Study.id == study_id)):
                process_study(session, study)


def _remove_images(data_dir: Path, session: Session, study: Study) -> None:
    # Delete individual files, since a new instance can arrive in this directory before the
    # deletions run. List the directory, since a crash before a commit leaves a file without a row.
    for path in (data_dir / get_images_directory(study.directory)).glob("*"):
        schedule_deletion(session, path.relative_to(data_dir))
    session.execute(delete(Instance).filter_by(study_id=study.id))
    session.execute(update(Series).filter_by(study_id=study.id).values(instance_count=0))
    study.images_removed, study.instance_count = True, 0


def _remove_results(session: Session, study: Study, cutoff: datetime) -> None:
    statement = delete(ResultVersion).filter_by(study_id=study.id).where(ResultVersion.created_at < cutoff)
    deleted_rows = session.execute(statement.returning(ResultVersion.version, ResultVersion.directory)).all()
    for _, directory in deleted_rows:
        schedule_deletion(session, directory)
    if any(version == study.version for version, _ in deleted_rows):
        if study.images_removed:
            remove_study(session, study)
        else:
            jobs.invalidate_result(session, study, RESULT_EXPIRED_REASON)


def _compute_cutoff(retention_days: float) -> datetime:
    return get_utc_now() - timedelta(days=retention_days)
