"""Gateway startup and shutdown."""

import gc
import logging
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from app.context import AppContext
from app.http_server import HttpServer
from app.listener.allowlist import build_allowlist, is_loopback
from app.listener.server import StorageScp
from app.scheduler import run_background_tasks
from prostate_cad.errors import UserError
from prostate_cad.service.access import tokens
from prostate_cad.service.db.database import Database
from prostate_cad.service.ingestion.service import IngestionService
from prostate_cad.settings import Settings, get_env_name

logger = logging.getLogger(__name__)

# Each connection uses a file descriptor, and idle connections must not exhaust the limit.
_MAX_OPEN_FILES = 65_536


@dataclass(frozen=True)
class StartupInfo:
    context: AppContext
    url: str
    dicom_port: int
    new_admin_token: str | None


def run_gateway(settings: Settings, on_start: Callable[[StartupInfo], None]) -> None:
    """Serve until KeyboardInterrupt (`main` also raises it on SIGTERM), then drain."""
    build_allowlist(settings)  # Validate the allowlist before anything starts.
    if not is_loopback(settings.host) and settings.tls_cert is None:
        logger.warning("Tokens and results are transmitted unencrypted: set %s", get_env_name("tls_cert"))
    os.umask(0o077)
    _raise_open_file_limit()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        database = stack.enter_context(closing(Database.open(settings)))
        notify_dispatcher = stack.enter_context(run_background_tasks(settings, database))
        ingestion = stack.enter_context(IngestionService(settings, database, notify_dispatcher))
        context = AppContext(settings, database, ingestion, notify_dispatcher)
        with _translate_bind_error(settings, "dicom_port"):
            listener = StorageScp(settings, ingestion)
        with _translate_bind_error(settings, "http_port"):
            http_server = HttpServer(context)
        gc.freeze()  # Otherwise each full collection scans every module and stalls senders.
        stack.enter_context(listener)
        on_start(StartupInfo(context, http_server.url, listener.port, _create_initial_admin_token(context)))
        with suppress(KeyboardInterrupt):
            http_server.serve_until_signalled()


def _create_initial_admin_token(context: AppContext) -> str | None:
    if context.settings.admin_token:
        return None
    with context.database.write() as session:
        return tokens.create_initial_admin_token(session)


@contextmanager
def _translate_bind_error(settings: Settings, port_setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host} port {getattr(settings, port_setting)}: "
            f"{error.strerror}. See {get_env_name('host')} and {get_env_name(port_setting)}."
        ) from error


def _raise_open_file_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # The effective limit on macOS is lower than the reported one.
        requested_limit = _MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, requested_limit), hard_limit))
