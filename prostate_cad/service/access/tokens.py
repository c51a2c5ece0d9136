"""Access tokens. A secret is shown once, on creation; only its hash is stored."""

import hashlib
import re
import secrets
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, or_, select, update
from sqlalchemy.orm import Session

from prostate_cad.errors import UserError
from prostate_cad.service.access.roles import TokenRole
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.database import AdvisoryLock, acquire_advisory_lock
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.db.tables import Token
from prostate_cad.service.errors import ConflictError, NotFoundError

INITIAL_ADMIN_NAME = "admin"
SETTINGS_ADMIN_NAME = "PROSTATE_CAD_ADMIN_TOKEN"
"""The audit log's actor name for the token in that setting."""
LINK_LIFETIME = timedelta(hours=1)
SESSION_LIFETIME = timedelta(hours=12)
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


class TokenSummary(ResponseModel):
    name: str
    role: TokenRole
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


def create_token(
    session: Session, name: str, role: TokenRole, lifetime: timedelta | None = None, *, is_single_use: bool = False
) -> str:
    """Create a token and return its secret. Names are never reused, to keep the audit log unambiguous."""
    if not _NAME_PATTERN.fullmatch(name):
        raise UserError(f"The token name {name[:80]!r} must consist of up to 64 letters, digits and . _ @ -")
    if name == SETTINGS_ADMIN_NAME or session.scalar(select(Token.id).filter_by(name=name)):
        raise ConflictError(f"The token name {name} has already been used. Use a different name.")
    secret = _generate_secret()
    expires_at = None if lifetime is None else get_utc_now() + lifetime
    session.add(
        Token(name=name, role=role, sha256=hash_secret(secret), single_use=is_single_use, expires_at=expires_at)
    )
    return secret


def create_initial_admin_token(session: Session) -> str | None:
    """Create the initial admin token and return its secret, or return None if it exists."""
    acquire_advisory_lock(session, AdvisoryLock.MIGRATE)  # Gateways may start concurrently.
    if session.scalar(select(Token.id).filter_by(name=INITIAL_ADMIN_NAME)):
        return None
    return create_token(session, INITIAL_ADMIN_NAME, TokenRole.ADMIN)


def create_link_token(session: Session) -> str:
    """Return a secret that is valid only for one call of `redeem_link_token`."""
    session.execute(delete(Token).where(Token.single_use, Token.expires_at <= get_utc_now()))
    name = f"link-{secrets.token_hex(4)}"
    return create_token(session, name, TokenRole.ADMIN, LINK_LIFETIME, is_single_use=True)


def redeem_link_token(session: Session, secret: str) -> str | None:
    """Exchange a link's `secret` for that of an admin token that expires after `SESSION_LIFETIME`."""
    session_secret = _generate_secret()
    token_id = session.scalar(
        update(Token)
        .where(Token.single_use, *_build_validity_conditions(secret))
        .values(sha256=hash_secret(session_secret), single_use=False, expires_at=get_utc_now() + SESSION_LIFETIME)
        .returning(Token.id)
    )
    return session_secret if token_id else None


def find_token(session: Session, secret: str) -> TokenSummary | None:
    token = session.scalar(select(Token).where(~Token.single_use, *_build_validity_conditions(secret)))
    return None if token is None else TokenSummary.model_validate(token)


def revoke_token(session: Session, name: str) -> None:
    token = session.scalar(select(Token).filter_by(name=name))
    if token is None:
        raise NotFoundError(f"There is no token named {name}.")
    token.revoked_at = token.revoked_at or get_utc_now()


def list_tokens(session: Session) -> list[TokenSummary]:
    return list(map(TokenSummary.model_validate, session.scalars(select(Token).order_by(Token.id))))


def hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`. A fast hash suffices for 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _generate_secret() -> str:
    return f"pcad_{secrets.token_urlsafe(32)}"


def _build_validity_conditions(secret: str) -> tuple[ColumnElement[bool], ...]:
    return (
        Token.sha256 == hash_secret(secret),
        Token.revoked_at.is_(None),
        or_(Token.expires_at.is_(None), Token.expires_at > get_utc_now()),
    )
