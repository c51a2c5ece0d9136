"""Routes to search, read, update and delete studies."""

from datetime import date
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Body
from pydantic import BaseModel, ConfigDict, Field

from app.api.auth import Admin, Reader, Uploader
from app.api.parameters import Cursor, Limit, QueryList
from prostate_cad.imaging.scan import Role
from prostate_cad.results.document import MAX_PSA_NG_ML
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.pagination import PAGE_SIZE, Page, ResponseModel
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queries import study_queries
from prostate_cad.service.queries.study_queries import JobSummary, StudyDetail, StudySummary
from prostate_cad.service.storage import deletions

router = APIRouter(prefix="/studies", tags=["Studies"])


class Psa(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    psa_ng_ml: float | None = Field(ge=0, le=MAX_PSA_NG_ML, description="Null clears the PSA.", examples=[6.5])


class PsaAnswer(ResponseModel):  # Public OpenAPI schema name.
    study_instance_uid: str
    status: Status


@router.get("")
def list_studies(
    principal: Reader,
    status: QueryList[Status],
    accession: str | None = None,
    patient_id: str | None = None,
    date_from: date | None = None,
    date_to: date | None = None,
    cursor: Cursor = None,
    limit: Limit = PAGE_SIZE,
) -> Page[StudySummary]:
    """List studies, most recently received first. Text must match exactly; dates are inclusive."""
    with principal.audit_read("list_studies") as session:
        return study_queries.list_studies(
            session,
            accession=accession,
            patient_id=patient_id,
            statuses=status,
            date_from=date_from,
            date_to=date_to,
            cursor=cursor,
            limit=limit,
        )


@router.get("/{study_instance_uid}")
def get_study(principal: Reader, study_instance_uid: str) -> StudyDetail:
    """Return the study's status, versions, timeline, and each series with its role or unused reason."""
    with principal.audit_read("read_study", study_instance_uid) as session:
        return study_queries.get_study_detail(session, study_instance_uid)


@router.delete("/{study_instance_uid}", status_code=HTTPStatus.NO_CONTENT)
def delete_study(principal: Admin, study_instance_uid: str) -> None:
    """Delete the study's images and all its results. Only its audit log entries remain."""
    with principal.audit_write("delete", study_instance_uid) as session:
        study_commands.delete_study(session, study_instance_uid)
    deletions.process_deletions(principal.context.database)


# `name` sets the public OpenAPI operation ID.
@router.post("/{study_instance_uid}/analyse", name="analyse_now", status_code=HTTPStatus.ACCEPTED)
def request_analysis(principal: Admin, study_instance_uid: str) -> JobSummary:
    """Skip the rest of the quiet period, or reanalyse a finished study with the current model."""
    with principal.audit_write("analyse", study_instance_uid) as session:
        return study_commands.request_analysis(session, study_instance_uid)


@router.put("/{study_instance_uid}/series", name="choose_series", status_code=HTTPStatus.ACCEPTED)
def override_series(
    principal: Admin,
    study_instance_uid: str,
    series_by_role: Annotated[dict[Role, str], Body(examples=[{"t2": "1.2.3.4"}])],
) -> JobSummary:
    """Override the series UID for the given roles and reanalyse the study. `{}` clears the overrides."""
    with principal.audit_write("choose_series", study_instance_uid) as session:
        return study_commands.override_series(session, study_instance_uid, series_by_role)


@router.put("/{study_instance_uid}/psa", status_code=HTTPStatus.ACCEPTED)
def set_psa(principal: Uploader, study_instance_uid: str, psa: Psa) -> PsaAnswer:
    """Set the PSA. A changed value creates a new result version that includes the PSA density."""
    with principal.audit_write("set_psa", study_instance_uid) as session:
        job = study_commands.set_psa(session, study_instance_uid, psa.psa_ng_ml)
    return PsaAnswer.model_validate(job)  # The upload role may not read the other fields.
