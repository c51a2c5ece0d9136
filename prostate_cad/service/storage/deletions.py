"""Deferred file deletion, so that a crash leaves no orphaned file and no row without its file."""

from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import PendingDeletion
from prostate_cad.service.storage.files import remove_path

_BATCH_SIZE = 500


def schedule_deletion(session: Session, path: Path | str) -> None:
    """Schedule `path`, relative to the data directory, for `process_deletions` if the transaction commits."""
    session.add(PendingDeletion(path=str(path)))


def process_deletions(database: Database) -> None:
    while True:
        with database.read() as session:
            rows = session.scalars(select(PendingDeletion).limit(_BATCH_SIZE)).all()
        if not rows:
            return
        for row in rows:
            remove_path(database.data_dir / row.path)
        with database.write() as session:
            session.execute(delete(PendingDeletion).where(PendingDeletion.id.in_([row.id for row in rows])))
