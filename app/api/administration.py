"""Routes for the service overview and the audit log."""

from fastapi import APIRouter

from app.api.auth import Admin, Reader
from app.api.parameters import Cursor, Limit
from prostate_cad.service.access import audit
from prostate_cad.service.access.audit import AuditSummary
from prostate_cad.service.db.pagination import PAGE_SIZE, Page
from prostate_cad.service.queries.overview import Overview, build_overview

router = APIRouter(tags=["Administration"])


@router.get("/overview")
def get_overview(principal: Reader) -> Overview:
    """Return the study counts, queue statistics and live workers."""
    with principal.context.database.read() as session:
        return build_overview(session)


@router.get("/audit")
def list_audit_entries(
    principal: Admin, study_instance_uid: str | None = None, cursor: Cursor = None, limit: Limit = PAGE_SIZE
) -> Page[AuditSummary]:
    """List the audit log entries, newest first: who sent, read, changed or deleted each study."""
    with principal.context.database.read() as session:
        return audit.list_entries(session, study_instance_uid=study_instance_uid, cursor=cursor, limit=limit)
