"""The audit log. Entries remain after a study is deleted, and contain no patient identifier."""

import time
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad.service.db.database import Database
from prostate_cad.service.db.pagination import PAGE_SIZE, Page, ResponseModel, fetch_page
from prostate_cad.service.db.tables import AuditEntry

READ_DEDUPLICATION_WINDOW_S = 60


@dataclass(frozen=True)
class Actor:
    name: str
    """A token name or a calling AE title."""
    address: str | None

    def __str__(self) -> str:
        return f"{self.name}@{self.address}"


class AuditSummary(ResponseModel):
    at: datetime
    actor: str
    address: str | None
    action: str
    study_instance_uid: str | None


def record_action(session: Session, actor: Actor, action: str, study_instance_uid: str | None = None) -> None:
    """Add an audit entry. Call it in the transaction of the change, so that both commit atomically."""
    session.add(
        AuditEntry(actor=actor.name, address=actor.address, action=action, study_instance_uid=study_instance_uid)
    )


class ReadAuditor:
    """Auditing of reads, deduplicated per minute because clients poll and viewers fetch each slice."""

    def __init__(self) -> None:
        self._recent_reads: set[tuple[Actor, str, str | None]] = set()
        self._window_started_at = time.monotonic()

    def record_read(self, database: Database, actor: Actor, action: str, study_instance_uid: str | None) -> None:
        if time.monotonic() - self._window_started_at > READ_DEDUPLICATION_WINDOW_S:
            self._recent_reads, self._window_started_at = set(), time.monotonic()
        read_key = (actor, action, study_instance_uid)
        if read_key not in self._recent_reads:
            with database.write() as session:
                record_action(session, *read_key)
            self._recent_reads.add(read_key)


def list_entries(
    session: Session, *, study_instance_uid: str | None = None, cursor: str | None = None, limit: int = PAGE_SIZE
) -> Page[AuditSummary]:
    query = select(AuditEntry)
    if study_instance_uid:
        query = query.filter_by(study_instance_uid=study_instance_uid)
    return fetch_page(session, query, AuditEntry.id, AuditSummary.model_validate, cursor, limit)
