"""Middleware for body limits, security headers and an access log without patient identifiers."""

import asyncio
import logging
import time
from http import HTTPStatus

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("app.access")

MAX_BODY_BYTES = 64 * 1024
_UPLOAD_SCOPE_KEY = "prostate_cad.is_upload"
# A response may override these headers.
_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def disable_body_limit(request: Request) -> None:
    """Exempt `request` from `MAX_BODY_BYTES`. The route must authorize first, stream the body and limit its size."""
    request.scope[_UPLOAD_SCOPE_KEY] = True


class RequestLimitsMiddleware:
    def __init__(self, app: ASGIApp, idle_timeout_s: float) -> None:
        self.app = app
        self.idle_timeout_s = idle_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()
        status = HTTPStatus.INTERNAL_SERVER_ERROR

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                for name, value in _DEFAULT_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        try:
            await self.app(scope, self._wrap_receive(scope, receive), send_with_headers)
        finally:
            _log_request(scope, status, time.perf_counter() - start_time)

    def _wrap_receive(self, scope: Scope, receive: Receive) -> Receive:
        received_bytes, is_complete = 0, False

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_complete
            try:
                async with asyncio.timeout(None if is_complete else self.idle_timeout_s):
                    message = await receive()
            except TimeoutError:
                detail = f"The request timed out: no data was received for {self.idle_timeout_s:g} seconds."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            received_bytes += len(message.get("body", b""))
            is_complete = not message.get("more_body")
            if received_bytes > MAX_BODY_BYTES and _UPLOAD_SCOPE_KEY not in scope:
                raise HTTPException(413, f"The request body exceeds the limit of {MAX_BODY_BYTES // 1024} KiB.")
            return message

        return receive_within_limits


def _log_request(scope: Scope, status: int, duration_s: float) -> None:
    """Log the route pattern instead of the URL, because both the path and the query can identify a patient."""
    route = getattr(scope.get("route"), "path", "(no route)")
    client_address = scope["client"][0] if scope.get("client") else "-"
    # Pages and probes poll frequently, and reads are already in the audit log.
    is_routine = scope["method"] in ("GET", "HEAD") and status < HTTPStatus.BAD_REQUEST
    level = logging.DEBUG if is_routine else logging.INFO
    logger.log(level, "%s %s %s %d in %.3f s", client_address, scope["method"], route, status, duration_s)
