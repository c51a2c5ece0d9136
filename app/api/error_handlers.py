"""The mapping from exceptions to problem details responses (RFC 9457)."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prostate_cad.errors import LimitExceededError, UserError
from prostate_cad.service.errors import ConflictError, NoCurrentResultError, NotFoundError
from prostate_cad.service.ingestion.service import OutOfSpaceError

logger = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"

# The first matching type applies. Messages of unexpected exceptions are never sent to the client.
_STATUS_BY_ERROR = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    LimitExceededError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    OutOfSpaceError: HTTPStatus.INSUFFICIENT_STORAGE,
    UserError: HTTPStatus.UNPROCESSABLE_ENTITY,
}
_DATABASE_ERRORS = (OperationalError, InterfaceError, PoolTimeoutError)
_RETRY_AFTER_S = 5


class Problem(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    type: str = "about:blank"
    title: str
    status: int
    """The HTTP status code."""
    detail: str
    study_status: str | None = None
    """The status of the study, if it has no current result."""
    reason: str | None = None
    """The reason that the study is `not_analysed` or `failed`."""


_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request was rejected. `detail` gives the reason.", "content": _PROBLEM_CONTENT},
    "5XX": {"description": "The service failed or is temporarily unavailable.", "content": _PROBLEM_CONTENT},
}


def build_problem(error: Exception) -> Problem:
    status, detail = _get_status_and_detail(error)
    extensions: dict[str, Any] = {}
    if isinstance(error, NoCurrentResultError):
        extensions = {"study_status": error.status, "reason": error.reason}
    return Problem(type="about:blank", title=status.phrase, status=status, detail=detail, **extensions)


async def handle_api_error(request: Request, error: Exception) -> Response:
    problem = build_problem(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if problem.status == HTTPStatus.NOT_MODIFIED:
        return Response(None, problem.status, headers)
    if isinstance(error, _DATABASE_ERRORS):
        logger.warning("The database is unavailable: %s", getattr(error, "orig", error))
        headers["Retry-After"] = str(_RETRY_AFTER_S)
    return JSONResponse(problem.model_dump(exclude_unset=True), problem.status, headers, PROBLEM_MEDIA_TYPE)


def register_error_handlers(app: FastAPI) -> None:
    request_errors = (UserError, HTTPException, RequestValidationError, ClientDisconnect)
    for error_type in (*request_errors, *_DATABASE_ERRORS, Exception):
        app.add_exception_handler(error_type, handle_api_error)


def _get_status_and_detail(error: Exception) -> tuple[HTTPStatus, str]:
    for error_type, status in _STATUS_BY_ERROR.items():
        if isinstance(error, error_type):
            return status, str(error)
    if isinstance(error, HTTPException):
        return HTTPStatus(error.status_code), error.detail
    if isinstance(error, RequestValidationError):
        messages = (f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}." for entry in error.errors())
        return HTTPStatus.UNPROCESSABLE_ENTITY, " ".join(messages).encode(errors="replace").decode()
    if isinstance(error, ClientDisconnect):
        return HTTPStatus.BAD_REQUEST, "The client disconnected before the request was complete."
    if isinstance(error, _DATABASE_ERRORS):
        return HTTPStatus.SERVICE_UNAVAILABLE, "The database is unavailable. Try again shortly."
    return HTTPStatus.INTERNAL_SERVER_ERROR, "An internal error occurred. See the service's log for details."
