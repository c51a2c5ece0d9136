"""Routes for the analysis job queue."""

from http import HTTPStatus

from fastapi import APIRouter

from app.api.auth import Admin, Principal, Reader
from app.api.parameters import Cursor, Limit, QueryList
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.pagination import PAGE_SIZE, Page
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queries import study_queries
from prostate_cad.service.queries.study_queries import JobSummary

router = APIRouter(prefix="/jobs", tags=["Jobs"])


@router.get("")
def list_jobs(
    principal: Reader, status: QueryList[Status], cursor: Cursor = None, limit: Limit = PAGE_SIZE
) -> Page[JobSummary]:
    """List jobs. Each study has one job, which is reopened for each run."""
    with principal.audit_read("list_jobs") as session:
        return study_queries.list_jobs(session, statuses=status, cursor=cursor, limit=limit)


@router.get("/{job_id}")
def get_job(principal: Reader, job_id: int) -> JobSummary:
    with principal.audit_read("read_job", _get_study_uid(principal, job_id)) as session:
        return study_queries.get_job_summary(session, job_id)


@router.post("/{job_id}/retry", status_code=HTTPStatus.ACCEPTED)
def retry_job(principal: Admin, job_id: int) -> JobSummary:
    """Queue the job now and reset its attempt count."""
    with principal.audit_write("retry_job", _get_study_uid(principal, job_id)) as session:
        return study_commands.retry_job(session, job_id)


@router.post("/{job_id}/cancel")
def cancel_job(principal: Admin, job_id: int) -> JobSummary:
    """Cancel the job. The study ends as `failed`, with cancellation as the reason."""
    with principal.audit_write("cancel_job", _get_study_uid(principal, job_id)) as session:
        return study_commands.cancel_job(session, job_id)


@router.post("/{job_id}/prioritize")
def prioritize_job(principal: Admin, job_id: int) -> JobSummary:
    """Move the job ahead of all jobs that are not prioritized."""
    with principal.audit_write("prioritize_job", _get_study_uid(principal, job_id)) as session:
        return study_commands.prioritize_job(session, job_id)


def _get_study_uid(principal: Principal, job_id: int) -> str:
    with principal.context.database.read() as session:
        return study_queries.get_job_summary(session, job_id).study_instance_uid
