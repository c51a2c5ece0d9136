"""The dashboard pages that require sign-in. They reuse the API's route functions where possible."""

from datetime import date
from http import HTTPStatus
from itertools import groupby
from operator import attrgetter
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BeforeValidator

from app.api import administration, deliveries, jobs, studies
from app.api.auth import Admin, AnyPrincipal, Principal, Reader, Uploader
from app.api.parameters import Cursor, QueryList
from app.dashboard.templating import render_page
from app.dashboard.viewer import build_legend
from app.monitoring import checks
from app.monitoring.health import build_health_report
from prostate_cad.imaging.scan import Role
from prostate_cad.results.document import MAX_PSA_NG_ML, Result
from prostate_cad.service.access.roles import TokenRole
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queries import delivery_queries, results, study_queries
from prostate_cad.service.queries.study_queries import SeriesSummary
from prostate_cad.service.queues.deliveries import DeliveryStatus
from prostate_cad.service.queues.workers import list_live_workers

router = APIRouter()

MAX_LATEST_STUDIES = 6
MAX_STUDIES_WITHOUT_RESULT = 4

ValueT = TypeVar("ValueT")
SearchField = Annotated[ValueT | None, BeforeValidator(lambda text: text.strip() or None)]
"""A search form field, which may be blank or have surrounding whitespace."""


@router.get("/")
def show_overview(request: Request, principal: AnyPrincipal) -> Response:
    if principal.role is TokenRole.UPLOAD:
        return RedirectResponse("/upload", HTTPStatus.SEE_OTHER)
    settings = principal.context.settings
    health = build_health_report(settings, principal.context.database)
    return render_page(
        request,
        "overview.html",
        principal,
        settings=settings,
        health=health,
        max_jobs_per_hour=max(sum(outcome_counts.values()) for outcome_counts in health.outcomes_by_hour),
        model_versions=checks.list_model_versions(health.workers),
        latest_studies=studies.list_studies(principal, [], limit=MAX_LATEST_STUDIES).items,
        studies_without_result=studies.list_studies(
            principal, [Status.FAILED, Status.NOT_ANALYSED], limit=MAX_STUDIES_WITHOUT_RESULT
        ).items,
    )


@router.get("/studies")
def show_studies(
    request: Request,
    principal: Reader,
    status: QueryList[Status],
    accession: SearchField[str] = None,
    patient_id: SearchField[str] = None,
    date_from: SearchField[date] = None,
    date_to: SearchField[date] = None,
    cursor: Cursor = None,
) -> Response:
    page = studies.list_studies(principal, status, accession, patient_id, date_from, date_to, cursor)
    return render_page(request, "studies.html", principal, page=page, worker_error=_get_worker_error(principal))


@router.get("/studies/{study_instance_uid}")
def show_study(request: Request, principal: Reader, study_instance_uid: str, version: int | None = None) -> Response:
    settings, uid = principal.context.settings, study_instance_uid
    # Use one transaction so that the status and the result are consistent.
    with principal.audit_read("read_study", uid) as session:
        study = study_queries.get_study_detail(session, uid)
        displayed_version = study.version if version is None else version
        result_row = None if displayed_version is None else results.find_result(session, uid, displayed_version)
        delivery_page = delivery_queries.list_deliveries(session, settings, study_instance_uid=uid)
    return render_page(
        request,
        "study.html",
        principal,
        study=study,
        series_groups=_group_similar_series(study.series),
        result=result_row and Result.model_validate_json(result_row.document),
        deliveries=delivery_page.items,
        has_destinations=bool(settings.destinations),
        roles=list(Role),
        legend=build_legend(),
        max_psa_ng_ml=MAX_PSA_NG_ML,
        worker_error=_get_worker_error(principal),
    )


@router.get("/jobs")
def show_jobs(request: Request, principal: Reader, status: QueryList[Status], cursor: Cursor = None) -> Response:
    page = jobs.list_jobs(principal, status, cursor)
    return render_page(request, "jobs.html", principal, page=page, worker_error=_get_worker_error(principal))


@router.get("/deliveries")
def show_deliveries(
    request: Request, principal: Reader, status: QueryList[DeliveryStatus], cursor: Cursor = None
) -> Response:
    page = deliveries.list_deliveries(principal, status, cursor=cursor)
    return render_page(request, "deliveries.html", principal, page=page)


@router.get("/upload")
def show_upload(request: Request, principal: Uploader) -> Response:
    can_read = principal.role is TokenRole.ADMIN
    return render_page(
        request,
        "upload.html",
        principal,
        max_upload_bytes=principal.context.settings.max_upload_bytes,
        max_psa_ng_ml=MAX_PSA_NG_ML,
        latest_studies=studies.list_studies(principal, [], limit=MAX_LATEST_STUDIES).items if can_read else [],
        worker_error=_get_worker_error(principal) if can_read else None,
    )


@router.get("/audit")
def show_audit_log(
    request: Request, principal: Admin, study_instance_uid: SearchField[str] = None, cursor: Cursor = None
) -> Response:
    page = administration.list_audit_entries(principal, study_instance_uid, cursor)
    return render_page(request, "audit.html", principal, page=page)


def _group_similar_series(series: list[SeriesSummary]) -> list[list[SeriesSummary]]:
    """Group consecutive `series` with equal displayed fields, since some scanners store one series per DCE phase."""
    get_displayed_fields = attrgetter("description", "modality", "role", "unused_reason")
    return [list(group) for _, group in groupby(series, get_displayed_fields)]


def _get_worker_error(principal: Principal) -> str | None:
    with principal.context.database.read() as session:
        return checks.get_worker_error(principal.context.settings, list_live_workers(session))
