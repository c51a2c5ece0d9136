"""Errors raised by queries and commands."""

from prostate_cad.errors import UserError


class NotFoundError(UserError):
    """The requested resource does not exist."""


class ConflictError(UserError):
    """The operation conflicts with the resource's current state."""


class NoCurrentResultError(ConflictError):
    def __init__(self, status: str, reason: str | None) -> None:
        super().__init__(f"The study's status is {status}, so it has no current result.")
        self.status = status
        self.reason = reason
