"""The ORM tables, whose table and column names are fixed by existing databases.

Deleting a study cascades to its dependent rows. A transaction that changes a study or its job locks the study first.
"""

from datetime import date, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar
from uuid import uuid4

from sqlalchemy import JSON, Enum, ForeignKey, Index, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from prostate_cad.service.db.columns import BIG_INTEGER, SanitizedText, UtcDateTime, get_utc_now


class Status(StrEnum):
    RECEIVING = "receiving"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    NOT_ANALYSED = "not_analysed"
    FAILED = "failed"


PENDING_STATUSES = (Status.RECEIVING, Status.QUEUED, Status.RUNNING)

PrimaryKey = Annotated[int, mapped_column(primary_key=True, sort_order=-1)]
StudyId = Annotated[int, mapped_column(ForeignKey("studies.id", ondelete="CASCADE"))]
ResultId = Annotated[int, mapped_column(ForeignKey("results.id", ondelete="CASCADE"))]
DefaultTimestamp = Annotated[datetime, mapped_column(default=get_utc_now)]

# IDs that clients and workers reference must never be reassigned to a later row.
AUTOINCREMENT = {"sqlite_autoincrement": True}


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BIG_INTEGER,
        str: SanitizedText,
        datetime: UtcDateTime,
        Status: Enum(Status, native_enum=False, values_callable=lambda members: list(members)),
    }


def _generate_study_directory() -> str:
    name = uuid4().hex
    return f"studies/{name[:2]}/{name}"


def get_images_directory(study_directory: str) -> Path:
    return Path(study_directory, "images")


def get_result_directory(study_directory: str, version: int) -> Path:
    return Path(study_directory, "results", str(version))


class Study(Base):
    __tablename__ = "studies"
    __table_args__ = (
        Index(None, "accession", "id"),
        Index(None, "patient_id", "id"),
        Index(None, "study_date", "id"),
        Index(None, "status", "id"),
        Index(None, "images_removed", "updated_at"),
        AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    study_instance_uid: Mapped[str] = mapped_column(unique=True)
    directory: Mapped[str] = mapped_column("folder", default=_generate_study_directory)
    """The path relative to the data directory. It is random, so a deleted and resent study gets a new directory."""
    patient_id: Mapped[str] = mapped_column(default="")
    patient_name: Mapped[str] = mapped_column(default="")
    accession: Mapped[str] = mapped_column(default="")
    study_date: Mapped[date | None]
    description: Mapped[str] = mapped_column(default="")
    instance_count: Mapped[int] = mapped_column(default=0)
    status: Mapped[Status] = mapped_column(default=Status.RECEIVING)
    """The status of both the study and its job. Only `queues.jobs` changes it."""
    reason: Mapped[str | None]
    psa_ng_ml: Mapped[float | None]
    overrides: Mapped[dict[str, str]] = mapped_column(JSON, default=dict)
    """The Series Instance UIDs that an administrator selected, by role."""
    latest_version: Mapped[int] = mapped_column(default=0)
    images_removed: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[DefaultTimestamp]
    last_sent_at: Mapped[datetime | None]
    """The time of the latest C-STORE instance, from which the settle time runs. None after an upload."""
    updated_at: Mapped[DefaultTimestamp]
    """The time of the last status change."""

    @property
    def version(self) -> int | None:
        """The version of the current result, if any."""
        return self.latest_version if self.status is Status.DONE else None


class Series(Base):
    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("study_id", "series_instance_uid"),)

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId]
    series_instance_uid: Mapped[str]
    number: Mapped[int | None]
    modality: Mapped[str] = mapped_column(default="")
    description: Mapped[str] = mapped_column(default="")
    instance_count: Mapped[int] = mapped_column(default=0)
    role: Mapped[str | None]
    """The comma-separated roles of the series in the latest job."""
    unused_reason: Mapped[str | None]


class Instance(Base):
    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("study_id", "sop_instance_uid"),)

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId]
    series_instance_uid: Mapped[str]
    sop_instance_uid: Mapped[str]
    path: Mapped[str]
    """The file path relative to the data directory, under `get_images_directory`."""
    size_bytes: Mapped[int]
    digest: Mapped[str]
    """The stored file's CRC-32 in hexadecimal and its size in bytes, joined by a hyphen."""
    header: Mapped[str]
    """A `dicom.parsing.header.Header`, as JSON."""


class Job(Base):
    """A study's queue entry. Each study has exactly one, which is reset for each run."""

    __tablename__ = "jobs"
    __table_args__ = (AUTOINCREMENT,)

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId] = mapped_column(unique=True)
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    """The end of the quiet period, retry delay or lease. None for a finished job."""
    priority: Mapped[int] = mapped_column(default=0)
    attempts: Mapped[int] = mapped_column(default=0)
    lease: Mapped[str | None]
    """A fencing token, new for each attempt. Writes with any other token are rejected."""
    worker: Mapped[str | None]
    ready_at: Mapped[DefaultTimestamp]
    """The time at which the study became, or will become, ready for this run."""
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None] = mapped_column(index=True)


class ResultVersion(Base):
    """A result version. IDs increase in commit order, and are the cursor of the results feed."""

    __tablename__ = "results"
    __table_args__ = (UniqueConstraint("study_id", "version"), AUTOINCREMENT)

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId]
    version: Mapped[int]
    fingerprint: Mapped[str]
    """A hash of the result's inputs. A run with the same fingerprint creates no new version."""
    document: Mapped[str]
    """A `Result` as JSON, served verbatim."""
    likelihood: Mapped[float]
    directory: Mapped[str] = mapped_column("folder")
    """The `ResultFiles` directory (maps and DICOM objects), relative to the data directory."""
    created_at: Mapped[DefaultTimestamp] = mapped_column(index=True)


class Candidate(Base):
    """A copy of a candidate in `ResultVersion.document`, for direct SQL queries."""

    __tablename__ = "candidates"

    result_id: Mapped[ResultId] = mapped_column(primary_key=True)
    rank: Mapped[int] = mapped_column(primary_key=True)
    likelihood: Mapped[float]
    left_mm: Mapped[float]
    posterior_mm: Mapped[float]
    superior_mm: Mapped[float]
    volume_ml: Mapped[float]
    long_axis_mm: Mapped[float]
    side: Mapped[str]
    zone: Mapped[str]
    sector: Mapped[str]
    adc_mean: Mapped[float | None]


class Event(Base):
    """An entry in a study's timeline."""

    __tablename__ = "events"

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId] = mapped_column(index=True)
    at: Mapped[DefaultTimestamp]
    kind: Mapped[str]
    """The new status, or `objects` once the DICOM objects are written."""
    detail: Mapped[str | None]
    stage_seconds: Mapped[dict[str, float]] = mapped_column(JSON, default=dict)


class OutboxEntry(Base):
    """A study with a final status whose deliveries have not been enqueued yet."""

    __tablename__ = "endings"

    study_id: Mapped[StudyId] = mapped_column(primary_key=True)


class Delivery(Base):
    """The delivery of a result to one destination, or of a notification to the webhook."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "status", "destination", "due_at"), Index(None, "status", "id"), AUTOINCREMENT)

    id: Mapped[PrimaryKey]
    study_id: Mapped[StudyId] = mapped_column(index=True)
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)
    """None for a notification about a study without a result."""
    destination: Mapped[str]
    """The address without credentials, or `webhook`."""
    status: Mapped[str]
    due_at: Mapped[DefaultTimestamp]
    """The end of the backoff delay or lease."""
    lease: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    error: Mapped[str | None]
    stored_uids: Mapped[list[str]] = mapped_column("stored", JSON, default=list)
    """The SOP Instance UIDs that the destination has accepted."""
    notification: Mapped[dict[str, Any] | None] = mapped_column("notice", JSON(none_as_null=True))
    """The webhook payload."""
    created_at: Mapped[DefaultTimestamp]
    finished_at: Mapped[datetime | None]


class Worker(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    model_version: Mapped[str | None]
    """None until a model is loaded."""
    problem: Mapped[str | None]
    """The error that prevents the worker from running jobs."""
    started_at: Mapped[DefaultTimestamp]
    alive_until: Mapped[datetime]


class PendingDeletion(Base):
    """A path to delete, committed together with the removal of its row so that a crash cannot orphan it."""

    __tablename__ = "discards"
    __table_args__ = (AUTOINCREMENT,)

    id: Mapped[PrimaryKey]
    path: Mapped[str]


class Token(Base):
    __tablename__ = "tokens"

    id: Mapped[PrimaryKey]
    name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[DefaultTimestamp]
    single_use: Mapped[bool] = mapped_column(default=False)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]


class AuditEntry(Base):
    """An audit record. It has no foreign key to its study, so it remains after a deletion."""

    __tablename__ = "audit_log"
    __table_args__ = (Index(None, "study_instance_uid", "id"),)

    id: Mapped[PrimaryKey]
    at: Mapped[DefaultTimestamp]
    actor: Mapped[str]
    action: Mapped[str]
    study_instance_uid: Mapped[str | None]
    address: Mapped[str | None]
