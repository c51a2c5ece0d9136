"""Liveness and readiness probes (no token required) and Prometheus metrics (token required)."""

from http import HTTPStatus
from typing import Literal

from fastapi import APIRouter, Response

from app.api.auth import Reader
from app.context import AppContextDep
from app.monitoring.checks import run_readiness_checks
from app.monitoring.health import build_health_report
from app.monitoring.metrics import render_metrics
from prostate_cad.service.db.pagination import ResponseModel

router = APIRouter(tags=["Health"])

CheckStatus = Literal["ok", "failing"]


class Readiness(ResponseModel):
    status: CheckStatus
    checks: dict[str, CheckStatus]
    """Causes are omitted because the route is unauthenticated. `prostate-cad status` shows them."""


@router.get("/healthz")
async def get_liveness() -> dict[str, str]:
    """Report that the process is responsive."""
    return {"status": "ok"}


@router.get("/readyz", responses={HTTPStatus.SERVICE_UNAVAILABLE.value: {"model": Readiness}})
def get_readiness(context: AppContextDep, response: Response) -> Readiness:
    """Report whether the database, broker, disk and model are healthy."""
    checks = run_readiness_checks(context.settings, context.database)
    is_ready = all(check.passed for check in checks)
    if not is_ready:
        response.status_code = HTTPStatus.SERVICE_UNAVAILABLE
    return Readiness(
        status=_to_check_status(is_ready), checks={check.name: _to_check_status(check.passed) for check in checks}
    )


@router.get("/metrics", include_in_schema=False)
def get_metrics(principal: Reader) -> Response:
    settings = principal.context.settings
    metrics_text = render_metrics(settings, build_health_report(settings, principal.context.database))
    return Response(metrics_text, media_type="text/plain; version=0.0.4")


def _to_check_status(has_passed: bool) -> CheckStatus:
    return "ok" if has_passed else "failing"
