"""Logging for long-running commands. Logs must not contain patient identifiers."""

import json
import logging
import sys
import warnings
from datetime import UTC, datetime

from prostate_cad.errors import format_error_for_log
from prostate_cad.settings import Settings

# Below these levels, the libraries log DICOM attribute values or URLs that may contain secrets.
_LIBRARY_LEVELS = {
    "alembic": logging.WARNING,
    "httpcore": logging.WARNING,
    "httpx": logging.WARNING,
    "pydicom": logging.CRITICAL,
    "pynetdicom": logging.WARNING,
    "python_multipart": logging.CRITICAL,
    "uvicorn": logging.WARNING,
}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "job_id": getattr(record, "job_id", None),
            "message": record.getMessage().strip(),
            "error": _format_exception(record),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = self.formatTime(record, "%H:%M:%S")
        return f"{timestamp} {record.levelname} {record.getMessage()}\n{_format_exception(record) or ''}".strip()


def _format_exception(record: logging.LogRecord) -> str | None:
    error = record.exc_info[1] if record.exc_info else None
    return format_error_for_log(error) if isinstance(error, Exception) else None


def configure_logging(settings: Settings) -> None:
    """Log to stderr: plain text if it is a terminal, otherwise JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=settings.log_level, handlers=[handler])
    logging.captureWarnings(True)
    for logger_name, level in _LIBRARY_LEVELS.items():
        logging.getLogger(logger_name).setLevel(level)
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
