"""The error of a job attempt, with a short cause for administrators and details for the log."""

import errno
import signal
from typing import Self

from sqlalchemy.exc import OperationalError

from prostate_cad.errors import UserError, format_error_for_log

_DISK_FULL_MESSAGE = "The disk was full."
_CAUSE_BY_ERRNO: dict[int | None, str] = {
    errno.ENOSPC: _DISK_FULL_MESSAGE,
    errno.EDQUOT: _DISK_FULL_MESSAGE,
    errno.ENOENT: "A stored file is missing. The gateway and workers must share the data directory.",
    errno.EACCES: "The worker lacks read or write permission for the data directory.",
}


class JobAttemptError(Exception):
    """A retriable failure of a job attempt."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        return cls(_get_cause(error), format_error_for_log(error))

    @classmethod
    def from_exit_code(cls, exit_code: int | None) -> Self:
        if exit_code == -signal.SIGKILL:
            return cls("The analysis was killed, probably because it ran out of memory.")
        exit_reason = signal.strsignal(-exit_code) if exit_code and exit_code < 0 else f"exit code {exit_code}"
        return cls(f"The analysis crashed ({exit_reason}).")


def _get_cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The analysis ran out of memory."
    if isinstance(error, OperationalError):
        return "The database could not be reached or written to."
    if isinstance(error, OSError) and error.errno in _CAUSE_BY_ERRNO:
        return _CAUSE_BY_ERRNO[error.errno]
    return "The analysis failed with an internal error."
