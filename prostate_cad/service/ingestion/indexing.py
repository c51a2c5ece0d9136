"""Indexing of received instances: files are made durable, then their rows commit atomically."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from prostate_cad.dicom.loading.comparison import has_same_content
from prostate_cad.dicom.parsing.header import Header, Instance
from prostate_cad.dicom.parsing.parser import MR_IMAGE_CLASSES
from prostate_cad.errors import LimitExceededError
from prostate_cad.limits import Limits
from prostate_cad.service.db import tables
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.database import open_session
from prostate_cad.service.db.prepared_statements import PreparedStatement
from prostate_cad.service.db.tables import Series, Status, Study
from prostate_cad.service.queues import jobs
from prostate_cad.service.storage.deletions import schedule_deletion
from prostate_cad.service.storage.files import create_directory, fsync_path

CAD_RESULT_REASON = "One of this service's own results."  # Stored as `Series.unused_reason`.
NOT_MR_REASON = "Not an MR image."

# These statements run for every instance, before it is acknowledged.
_LOCK_STUDY = PreparedStatement(
    select(Study.id, Study.directory, Study.instance_count, Study.status, Study.last_sent_at)
    .add_columns(Study.patient_id, Study.patient_name, Study.accession, Study.description)
    .add_columns(Study.study_date, Study.images_removed)
    .where(Study.study_instance_uid == bindparam("uid"))
    .with_for_update()
)
_FIND_INSTANCE = PreparedStatement(
    select(tables.Instance.id, tables.Instance.path, tables.Instance.header)
    .add_columns(tables.Instance.digest)
    .filter_by(study_id=bindparam("study"), sop_instance_uid=bindparam("uid"))
)
_INSERT_INSTANCE = PreparedStatement(
    insert(tables.Instance).inline(),
    *("study_id", "series_instance_uid", "sop_instance_uid"),
    *("path", "size_bytes", "digest", "header"),
)
_UPDATE_SERIES_COUNT = PreparedStatement(
    update(Series)
    .filter_by(study_id=bindparam("study"), series_instance_uid=bindparam("uid"))
    .values(instance_count=Series.instance_count + bindparam("count_delta"))
)
_UPDATE_STUDY_COUNT = PreparedStatement(
    update(Study).filter_by(id=bindparam("study")), "instance_count", "last_sent_at"
)


@dataclass
class ReceivedInstance:
    """A file in the staging directory, and its processing state."""

    instance: Instance
    size_bytes: int
    is_incremental: bool
    is_synced: bool = False
    is_processed: bool = False
    study_id: int | None = None
    """None for a CAD result whose study was deleted. Such an instance is not stored."""
    rejection: LimitExceededError | None = None
    duplicate: Instance | None = None
    """The stored instance with the same UID."""
    has_same_digest: bool = False
    is_identical: bool = False

    @property
    def header(self) -> Header:
        return self.instance.header

    @property
    def file_name(self) -> str:
        return f"{self.instance.path.name}.dcm"

    @property
    def digest(self) -> str:
        return f"{self.header.checksum:08x}-{self.size_bytes}"

    def fsync_file(self) -> None:
        fsync_path(self.instance.path)
        self.is_synced = True

    def compare_with_duplicate(self) -> None:
        """Set `is_identical`. This may decode pixel data, so call it outside transactions."""
        try:
            self.is_identical = self.duplicate is not None and has_same_content(
                self.duplicate, self.instance, self.has_same_digest
            )
        except OSError:
            self.is_identical = False  # The stored file is unreadable, and is replaced.


@dataclass(frozen=True)
class IngestionLease:
    """A lease that defers the analysis of studies while more instances may arrive."""

    expires_at: datetime
    study_ids: set[int]
    """The studies that are already leased."""


def index_instances(
    connection: Connection,
    data_dir: Path,
    limits: Limits,
    received_instances: Sequence[ReceivedInstance],
    lease: IngestionLease,
) -> None:
    """Index instances, except those that need a duplicate comparison or a new study row.

    Commit, call `compare_with_duplicate`, and repeat with those whose `is_processed` is false.
    """
    instances_by_study = defaultdict(list)
    for received_instance in received_instances:
        instances_by_study[received_instance.header.study_instance_uid].append(received_instance)
    # A consistent lock order prevents deadlocks.
    for uid, study_instances in sorted(instances_by_study.items()):
        if study := _LOCK_STUDY.fetch_first_row(connection, uid=uid):
            study_update = _StudyUpdate(connection, study, data_dir, limits)
            for received_instance in study_instances:
                study_update.process_instance(received_instance)
            study_update.apply_changes(lease)
        else:
            # The row commits before the first file is stored, so a crash cannot orphan a directory.
            _create_study(connection, study_instances, lease.expires_at)


def _create_study(connection: Connection, received_instances: Sequence[ReceivedInstance], due_at: datetime) -> None:
    header = next((instance.header for instance in received_instances if not instance.header.is_cad_result), None)
    if header is None:
        for instance in received_instances:
            instance.is_processed = True
        return
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    study_id = connection.scalar(
        dialect.insert(Study)
        .values(study_instance_uid=header.study_instance_uid, **_get_study_attributes(header))
        .on_conflict_do_nothing()  # Another gateway may have inserted the study.
        .returning(Study.id)
    )
    if study_id is not None:
        with open_session(connection) as session:
            jobs.schedule_job(session, study_id, due_at)


class _StudyUpdate:
    """The changes of one transaction to one locked study."""

    def __init__(self, connection: Connection, study: Any, data_dir: Path, limits: Limits) -> None:
        """Start an update of `study`, a row returned by `_LOCK_STUDY`."""
        self._connection = connection
        self._study = study
        self._data_dir = data_dir
        self._limits = limits
        self._accepted_by_uid: dict[str, ReceivedInstance] = {}
        self._replaced_headers: list[Header] = []
        self._resent_headers: list[Header] = []

    @property
    def _instance_count(self) -> int:
        return int(self._study.instance_count) + len(self._accepted_by_uid) - len(self._replaced_headers)

    def process_instance(self, received_instance: ReceivedInstance) -> None:
        uid = received_instance.header.sop_instance_uid
        if uid in self._accepted_by_uid:
            return  # The next transaction processes this instance as a duplicate.
        stored_row = _FIND_INSTANCE.fetch_first_row(self._connection, study=self._study.id, uid=uid)
        if stored_row is None:
            self._add_instance(received_instance)
        elif (
            received_instance.duplicate is None or received_instance.duplicate.path != self._data_dir / stored_row.path
        ):
            received_instance.duplicate = Instance(
                self._data_dir / stored_row.path, Header.from_json(stored_row.header)
            )
            received_instance.has_same_digest = stored_row.digest == received_instance.digest
            return
        elif received_instance.is_identical:
            self._resent_headers.append(received_instance.header)
        else:
            self._connection.execute(delete(tables.Instance).filter_by(id=stored_row.id))
            with open_session(self._connection) as session:
                schedule_deletion(session, stored_row.path)
            self._replaced_headers.append(received_instance.duplicate.header)
            self._accepted_by_uid[uid] = received_instance
        received_instance.study_id, received_instance.is_processed = self._study.id, True

    def apply_changes(self, lease: IngestionLease) -> None:
        if self._study.status is not Status.RECEIVING or self._study.id not in lease.study_ids:
            with open_session(self._connection) as session:
                self._schedule_job(session, lease.expires_at)
        if self._accepted_by_uid:
            self._update_series()
            self._update_study()
            self._store_files()

    def _schedule_job(self, session: Session, due_at: datetime) -> None:
        changed_headers = [*self._replaced_headers, *(instance.header for instance in self._accepted_by_uid.values())]
        if any(_is_analysis_input(header) or self._has_patient_mismatch(header) for header in changed_headers):
            jobs.schedule_job(session, self._study.id, due_at)
        elif any(map(_is_analysis_input, self._resent_headers)):
            jobs.handle_resend(session, self._study.id, due_at)

    def _has_patient_mismatch(self, header: Header) -> bool:
        """Return whether the patient ID differs. Adding or replacing such a file changes the outcome."""
        return not header.is_cad_result and header.patient_id not in ("", self._study.patient_id)

    def _add_instance(self, received_instance: ReceivedInstance) -> None:
        try:
            self._limits.check_study_instances(self._instance_count + 1)
        except LimitExceededError as error:
            received_instance.rejection = error
        else:
            self._accepted_by_uid[received_instance.header.sop_instance_uid] = received_instance

    def _update_series(self) -> None:
        headers = {instance.header.series_instance_uid: instance.header for instance in self._accepted_by_uid.values()}
        count_deltas = Counter(instance.header.series_instance_uid for instance in self._accepted_by_uid.values())
        count_deltas.subtract(header.series_instance_uid for header in self._replaced_headers)
        for uid, count_delta in count_deltas.items():
            if not _UPDATE_SERIES_COUNT.execute(
                self._connection, study=self._study.id, uid=uid, count_delta=count_delta
            ):
                series_values = {"study_id": self._study.id, "series_instance_uid": uid}
                series_values |= _get_series_attributes(headers[uid])
                self._connection.execute(insert(Series), series_values | {"instance_count": count_delta})
        if self._replaced_headers:
            study_filter = {"study_id": self._study.id}
            self._connection.execute(delete(Series).filter_by(**study_filter, instance_count=0))
            for uid, header in headers.items():
                statement = update(Series).filter_by(**study_filter, series_instance_uid=uid)
                self._connection.execute(statement, _get_series_attributes(header))

    def _update_study(self) -> None:
        last_sent_at = self._study.last_sent_at
        if analysis_inputs := [
            instance for instance in self._accepted_by_uid.values() if _is_analysis_input(instance.header)
        ]:
            last_sent_at = get_utc_now() if analysis_inputs[-1].is_incremental else None
            self._update_study_attributes(analysis_inputs[-1].header)
        _UPDATE_STUDY_COUNT.execute(
            self._connection, study=self._study.id, instance_count=self._instance_count, last_sent_at=last_sent_at
        )

    def _update_study_attributes(self, header: Header) -> None:
        attributes = _get_study_attributes(header) | {"images_removed": False}
        changes = {name: value for name, value in attributes.items() if value != getattr(self._study, name)}
        if "patient_id" in changes and self._study.patient_id:
            changes["psa_ng_ml"] = None  # The PSA may belong to the previous patient.
        if changes:
            self._connection.execute(update(Study).filter_by(id=self._study.id), changes)

    def _store_files(self) -> None:
        relative_directory, images_directory = _resolve_images_directory(self._data_dir, self._study.directory)
        create_directory(images_directory)
        for uid, received_instance in self._accepted_by_uid.items():
            _INSERT_INSTANCE.execute(
                self._connection,
                study_id=self._study.id,
                series_instance_uid=received_instance.header.series_instance_uid,
                sop_instance_uid=uid,
                path=f"{relative_directory}/{received_instance.file_name}",
                size_bytes=received_instance.size_bytes,
                digest=received_instance.digest,
                header=received_instance.header.to_json(),
            )
        try:
            for received_instance in self._accepted_by_uid.values():
                target_path = f"{images_directory}/{received_instance.file_name}"
                os.replace(received_instance.instance.path, target_path)  # noqa: PTH105 (Path is slower)
                if not received_instance.is_synced:
                    fsync_path(target_path)
            fsync_path(images_directory)
        except OSError:
            # The rows are rolled back, so each retry would otherwise leave an orphaned copy.
            for received_instance in self._accepted_by_uid.values():
                (images_directory / received_instance.file_name).unlink(missing_ok=True)
            raise


@lru_cache
def _resolve_images_directory(data_dir: Path, study_directory: str) -> tuple[Path, Path]:
    """Return the images directory as a path relative to `data_dir`, and as an absolute path."""
    relative_directory = tables.get_images_directory(study_directory)
    return relative_directory, data_dir / relative_directory


def _is_analysis_input(header: Header) -> bool:
    """Return whether the instance can affect a result, unlike reports and secondary captures."""
    return header.sop_class_uid in MR_IMAGE_CLASSES and not header.is_cad_result


def _get_study_attributes(header: Header) -> dict[str, Any]:
    """Return the study's column values, omitting empty ones, which derived series often have."""
    study_values = {
        "accession": header.accession_number,
        "description": header.study_description,
        "study_date": _parse_date(header.study_date),
    }
    # The patient's ID and name are updated together, so they never refer to different patients.
    patient_attributes = {"patient_id": header.patient_id, "patient_name": header.patient_name}
    attributes = {name: value for name, value in study_values.items() if value}
    return attributes | patient_attributes if any(patient_attributes.values()) else attributes


def _parse_date(date_text: str) -> date | None:
    try:
        return date.fromisoformat(date_text.replace(".", ""))
    except ValueError:
        return None


def _get_series_attributes(header: Header) -> dict[str, Any]:
    unused_reason = CAD_RESULT_REASON if header.is_cad_result else None if _is_analysis_input(header) else NOT_MR_REASON
    series_number = header.series_number
    return {
        "number": series_number if series_number is not None and abs(series_number) < 2**63 else None,
        "modality": header.modality,
        "description": header.series_description,
        "unused_reason": unused_reason,
    }
