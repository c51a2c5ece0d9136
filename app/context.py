"""State shared by all requests of one gateway process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, cast

from anyio import CapacityLimiter
from fastapi import Depends, Request

from prostate_cad.service.access.audit import ReadAuditor
from prostate_cad.service.db.database import Database
from prostate_cad.service.ingestion.service import IngestionService
from prostate_cad.settings import Settings

MAX_CONCURRENT_UPLOADS = 2


@dataclass(frozen=True)
class AppContext:
    settings: Settings
    database: Database
    ingestion: IngestionService
    notify_dispatcher: Callable[[], None]
    read_auditor: ReadAuditor = field(default_factory=ReadAuditor)
    upload_limiter: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(MAX_CONCURRENT_UPLOADS))
    """The limit on concurrent uploads, which leaves threads and memory for other requests."""
    stop_event: threading.Event = field(default_factory=threading.Event)
    """An event set at shutdown, so that long-polling requests return immediately."""


async def _get_app_context(request: Request) -> AppContext:
    return cast(AppContext, request.app.state.context)


AppContextDep = Annotated[AppContext, Depends(_get_app_context)]
