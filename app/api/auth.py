"""Authentication, authorization and auditing of API and dashboard requests."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.orm import Session

from app.context import AppContext, AppContextDep
from prostate_cad.service.access import audit, tokens
from prostate_cad.service.access.roles import TokenRole

COOKIE_NAME = "prostate_cad_token"

_bearer_scheme = HTTPBearer(auto_error=False, description="Created by `prostate-cad token create`.")


class NotAuthenticatedError(HTTPException):
    def __init__(self) -> None:
        super().__init__(
            HTTPStatus.UNAUTHORIZED,
            "The token is missing or invalid. Send a valid token as Authorization: Bearer TOKEN.",
            headers={"WWW-Authenticate": "Bearer"},
        )


@dataclass(frozen=True)
class Principal:
    actor: audit.Actor
    role: TokenRole
    context: AppContext

    @contextmanager
    def audit_read(self, action: str, study_instance_uid: str | None = None) -> Iterator[Session]:
        """Yield a read session, then audit `action`. If auditing fails, the request returns no data."""
        with self.context.database.read() as session:
            yield session
        self.context.read_auditor.record_read(self.context.database, self.actor, action, study_instance_uid)

    @contextmanager
    def audit_write(self, action: str, study_instance_uid: str) -> Iterator[Session]:
        with self.context.database.write() as session:
            yield session
            audit.record_action(session, self.actor, action, study_instance_uid)
        self.context.notify_dispatcher()


def verify_token(context: AppContext, secret: str) -> tuple[str, TokenRole] | None:
    """Return the name and role of the token with `secret`, or None if it is invalid."""
    admin_token = context.settings.admin_token
    if admin_token and secrets.compare_digest(
        tokens.hash_secret(secret), tokens.hash_secret(admin_token.get_secret_value())
    ):
        return tokens.SETTINGS_ADMIN_NAME, TokenRole.ADMIN
    with context.database.read() as session:
        token = tokens.find_token(session, secret)
    return None if token is None else (token.name, token.role)


def require_same_origin(request: Request) -> None:
    """Raise HTTP 403 for a cross-origin `request` (CSRF), based on headers that a web page cannot forge."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site == "same-origin"
    else:  # Sec-Fetch-Site is sent only over HTTPS and to localhost.
        origin_host = request.headers.get("origin", "").partition("://")[2]
        is_same_origin = origin_host == request.headers.get("host")
    if not is_same_origin:
        raise HTTPException(HTTPStatus.FORBIDDEN, "The request must come from the dashboard's own origin.")


def authenticate_request(
    request: Request,
    context: AppContextDep,
    bearer_auth: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)],
) -> Principal:
    secret = bearer_auth.credentials if bearer_auth else request.cookies.get(COOKIE_NAME)
    identity = verify_token(context, secret) if secret else None
    if identity is None:
        raise NotAuthenticatedError
    if not bearer_auth and request.method not in ("GET", "HEAD"):
        require_same_origin(request)
    name, role = identity
    return Principal(audit.Actor(name, request.client and request.client.host), role, context)


AnyPrincipal = Annotated[Principal, Depends(authenticate_request)]


def _require_role(required_role: TokenRole) -> Callable[[Principal], Awaitable[Principal]]:
    async def check_role(principal: AnyPrincipal) -> Principal:
        if principal.role not in (required_role, TokenRole.ADMIN):
            detail = f"The request requires the role {required_role}, but the token has the role {principal.role}."
            raise HTTPException(HTTPStatus.FORBIDDEN, detail)
        return principal

    return check_role


Uploader = Annotated[Principal, Depends(_require_role(TokenRole.UPLOAD))]
Reader = Annotated[Principal, Depends(_require_role(TokenRole.READ))]
Admin = Annotated[Principal, Depends(_require_role(TokenRole.ADMIN))]
