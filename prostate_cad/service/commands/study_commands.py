"""Commands that change a study, its job or its result versions. Reason texts are stored in the timeline."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import Role
from prostate_cad.results.document import Result, validate_psa
from prostate_cad.service.commands.retention import remove_study
from prostate_cad.service.db import tables
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.database import AdvisoryLock, acquire_advisory_lock
from prostate_cad.service.db.tables import PENDING_STATUSES, Job, Series, Status, Study
from prostate_cad.service.errors import ConflictError, NotFoundError
from prostate_cad.service.queries.study_queries import JobSummary, find_study, get_job_summary
from prostate_cad.service.queues import jobs

HIGH_PRIORITY = 1


def request_analysis(session: Session, study_instance_uid: str) -> JobSummary:
    """Skip the remaining quiet period or retry delay, or requeue a finished study."""
    study = find_study(session, study_instance_uid, for_update=True)
    if study.status is not Status.RUNNING:
        _restart_job(session, study, "Asked for by an administrator.")
    return JobSummary.from_job(_get_job(session, study), study)


def retry_job(session: Session, job_id: int) -> JobSummary:
    """Requeue the job. Unchanged input and model produce no new version."""
    return request_analysis(session, get_job_summary(session, job_id).study_instance_uid)


def cancel_job(session: Session, job_id: int) -> JobSummary:
    job, study = _lock_pending_job(session, job_id)
    reason = "Cancelled by an administrator. Retry the job, or send the study again."
    jobs.finish_job(session, job, study, Status.FAILED, reason)
    return JobSummary.from_job(job, study)


def prioritize_job(session: Session, job_id: int) -> JobSummary:
    """Order the job, once it is ready, before all jobs of normal priority."""
    job, study = _lock_pending_job(session, job_id)
    job.priority = HIGH_PRIORITY
    return JobSummary.from_job(job, study)


def override_series(session: Session, study_instance_uid: str, series_by_role: Mapping[Role, str]) -> JobSummary:
    """Replace the series overrides and restart the job. Omitted roles are selected by the rules."""
    study = find_study(session, study_instance_uid, for_update=True)
    series_uids = set(session.scalars(select(Series.series_instance_uid).filter_by(study_id=study.id)))
    for role, series_instance_uid in series_by_role.items():
        if series_instance_uid not in series_uids:
            raise UserError(f"The series selected as {role} is not part of this study: {series_instance_uid!r}.")
    study.overrides = {Role(role).value: uid for role, uid in series_by_role.items()}
    _restart_job(session, study, "The choice of series was changed.")
    return JobSummary.from_job(_get_job(session, study), study)


def set_psa(session: Session, study_instance_uid: str, psa_ng_ml: float | None) -> JobSummary:
    """Set or clear the PSA, and restart the job if the value changed."""
    if psa_ng_ml is not None:
        validate_psa(psa_ng_ml)
    study = find_study(session, study_instance_uid, for_update=True)
    if psa_ng_ml != study.psa_ng_ml:
        study.psa_ng_ml = psa_ng_ml
        # A study that is still being received keeps its quiet period.
        if study.status is not Status.RECEIVING:
            _restart_job(session, study, "The PSA was changed.")
    return JobSummary.from_job(_get_job(session, study), study)


def delete_study(session: Session, study_instance_uid: str) -> None:
    """Delete the study. Call `process_deletions` after the commit to remove its files immediately."""
    remove_study(session, find_study(session, study_instance_uid, for_update=True))


def add_version(session: Session, study: Study, result: Result, fingerprint: str, directory: str) -> None:
    """Add the locked study's next version. Commit promptly: an advisory lock blocks all other results until then."""
    # Without the lock, ID 8 could commit before ID 7, and a feed client would never receive 7.
    acquire_advisory_lock(session, AdvisoryLock.ADD_RESULT)
    row = tables.ResultVersion(
        study_id=study.id,
        version=result.version,
        fingerprint=fingerprint,
        document=result.model_dump_json(),
        likelihood=result.likelihood,
        directory=directory,
        created_at=result.created_at,
    )
    session.add(row)
    session.flush()
    session.add_all(
        tables.Candidate(
            result_id=row.id,
            rank=candidate.rank,
            likelihood=candidate.likelihood,
            left_mm=candidate.position_mm[0],
            posterior_mm=candidate.position_mm[1],
            superior_mm=candidate.position_mm[2],
            volume_ml=candidate.volume_ml,
            long_axis_mm=candidate.long_axis_mm,
            side=candidate.side,
            zone=candidate.zone,
            sector=candidate.sector,
            adc_mean=candidate.adc_mean,
        )
        for candidate in result.candidates
    )
    study.latest_version = result.version


def _restart_job(session: Session, study: Study, reason: str) -> None:
    if study.images_removed:
        raise ConflictError("The study's images were removed after their retention time. Send it again.")
    jobs.reset_job(session, study, get_utc_now(), reason)


def _get_job(session: Session, study: Study) -> Job:
    job = jobs.find_job(session, study)
    if job is None:
        raise NotFoundError(f"No job exists for study ID {study.id}.")
    return job


def _lock_pending_job(session: Session, job_id: int) -> tuple[Job, Study]:
    study = find_study(session, get_job_summary(session, job_id).study_instance_uid, for_update=True)
    if study.status not in PENDING_STATUSES:
        raise ConflictError(f"Job {job_id} already has the final status {study.status}.")
    return _get_job(session, study), study
