"""Jinja rendering. Autoescaping prevents HTML injection through DICOM values."""

from datetime import datetime
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.api.auth import Principal
from app.dashboard import labels
from app.monitoring import formatting
from prostate_cad import NOTICE, __version__
from prostate_cad.results import text_report
from prostate_cad.service.access.roles import TokenRole
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.tables import PENDING_STATUSES, Status


def render_page(
    request: Request,
    template_name: str,
    principal: Principal | None,
    status_code: int = HTTPStatus.OK,
    **template_context: object,
) -> HTMLResponse:
    def build_page_url(**overrides: str | None) -> str:
        """Return the page's URL with `overrides` applied to its query. None removes a parameter."""
        parameters = {**request.query_params, **overrides}
        query = urlencode({name: value for name, value in parameters.items() if value})
        return f"{request.url.path}?{query}"

    html = _TEMPLATES.get_template(template_name).render(
        template_context,
        principal=principal,
        is_admin=principal is not None and principal.role is TokenRole.ADMIN,
        path=request.url.path,
        query=request.query_params,
        build_page_url=build_page_url,
    )
    return HTMLResponse(html, status_code)


def _format_age(timestamp: datetime) -> str:
    return formatting.format_duration((get_utc_now() - timestamp).total_seconds())


_TEMPLATES = Environment(
    loader=PackageLoader("app.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "format_age": _format_age,
    "format_count": formatting.format_count,
    "format_duration": formatting.format_duration,
    "format_size": formatting.format_size,
    "format_label": labels.format_label,
    "format_person_name": labels.format_person_name,
    "format_integer": "{:,}".format,
}
_TEMPLATES.globals |= {
    "NOTICE": NOTICE,
    "PENDING_STATUSES": PENDING_STATUSES,
    "APP_VERSION": __version__,
    "STATUSES": tuple(Status),
    "text_report": text_report,
}
