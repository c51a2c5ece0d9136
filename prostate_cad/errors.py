"""Errors whose messages are shown to users. The messages of other errors are never shown."""

import sys
import traceback


class UserError(Exception):
    """Invalid input. The message gives the cause and contains no patient identifier."""


class NotAnalysableError(UserError):
    """A study that cannot be analysed. A retry with the same input fails again."""


class UnreadableFileError(UserError):
    """A file that is not DICOM, or is corrupt."""


class LimitExceededError(UserError):
    """Input that exceeds a limit, which the message states."""


class InvalidBundleError(UserError):
    """A model bundle that is incomplete, modified, or fails its known-answer test."""


def format_error_for_log(error: Exception) -> str:
    """Return the type and traceback of `error`, without its message, which may contain patient data."""
    # Importing SQLAlchemy is slow, and its errors can only occur once it is loaded.
    sqlalchemy_errors = sys.modules.get("sqlalchemy.exc")
    if isinstance(error, getattr(sqlalchemy_errors, "OperationalError", ())):
        driver_error = vars(error)["orig"]  # Describes connections and locks, never row values.
        return f"{type(driver_error).__name__}: {driver_error}"
    strerror = f" ({error.strerror})" if isinstance(error, OSError) else ""
    return f"{type(error).__name__}{strerror}\n{''.join(traceback.format_tb(error.__traceback__))}"
