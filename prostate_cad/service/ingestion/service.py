"""Ingestion for C-STORE, uploads and STOW-RS. An accepted instance is durable and indexed."""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from prostate_cad.concurrency.parallel import map_in_threads
from prostate_cad.concurrency.periodic_task import PeriodicTask
from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.errors import UserError
from prostate_cad.limits import MIB
from prostate_cad.service.access import audit
from prostate_cad.service.db.columns import compute_due_time
from prostate_cad.service.db.database import Database
from prostate_cad.service.ingestion.indexing import IngestionLease, ReceivedInstance, index_instances
from prostate_cad.service.queues import jobs
from prostate_cad.service.storage.files import StagingDirectory, get_free_bytes, start_writeback
from prostate_cad.settings import Settings

logger = logging.getLogger(__name__)

# If the gateway is killed, its leases expire and the studies are analysed.
LEASE_DURATION_S = 10
LEASE_RENEWAL_INTERVAL_S = 2
# A PACS may keep an association open for hours after it has sent a study.
MAX_LEASE_AGE_S = 600
# File systems batch concurrent fsync calls into one journal commit.
_FSYNC_THREAD_COUNT = 8
_SMALL_FILE_BYTES = MIB
_SPACE_CHECK_INTERVAL_BYTES = 4 * MIB


class OutOfSpaceError(UserError):
    def __init__(self) -> None:
        super().__init__("Insufficient free disk space. Retry after space is freed.")


@dataclass(eq=False)
class Transfer:
    """One association or request. Its studies are leased until `IngestionService.finish_transfer`."""

    sender: audit.Actor
    is_incremental: bool = False
    """Whether later transfers may add instances, so that the quiet period and settle time apply."""
    study_instance_uids: set[str] = field(default_factory=set)


class IngestionService:
    """A context manager that ingests instances and renews the leases on their studies."""

    def __init__(self, settings: Settings, database: Database, notify_dispatcher: Callable[[], None]) -> None:
        self.settings = settings
        self.limits = settings.limits
        self.database = database
        self.staging_directory = StagingDirectory(database.data_dir)
        self._notify_dispatcher = notify_dispatcher
        self._commit_queue: deque[tuple[Transfer, Sequence[ReceivedInstance], Future[None]]] = deque()
        self._write_lock = threading.Lock()
        self._leases: dict[Transfer, dict[int, float]] = {}
        """For each open transfer, the monotonic time of its latest instance by study ID."""
        self._lease_renewal = PeriodicTask("lease renewal", self._renew_leases, LEASE_RENEWAL_INTERVAL_S)

    def __enter__(self) -> Self:
        self._lease_renewal.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._lease_renewal.stop()
        self.staging_directory.close()

    def check_free_space(self, required_bytes: int = 0) -> None:
        if get_free_bytes(self.staging_directory.path) - required_bytes < self.settings.min_free_bytes:
            raise OutOfSpaceError

    def ingest_instances(self, transfer: Transfer, instances: Sequence[Instance]) -> list[ReceivedInstance]:
        """Ingest files from the staging directory. On return, each is durable or has a `rejection`."""
        received_instances = [
            ReceivedInstance(instance, instance.path.stat().st_size, transfer.is_incremental) for instance in instances
        ]
        with translate_disk_full_error():
            if not self._can_defer_fsync(transfer, received_instances):
                if len(received_instances) == 1:
                    received_instances[0].fsync_file()
                else:
                    list(map_in_threads(ReceivedInstance.fsync_file, received_instances, _FSYNC_THREAD_COUNT))
            while unprocessed_instances := [instance for instance in received_instances if not instance.is_processed]:
                for instance in unprocessed_instances:
                    instance.compare_with_duplicate()
                self._index_with_group_commit(transfer, unprocessed_instances)
        return received_instances

    def finish_transfer(self, transfer: Transfer) -> None:
        """Start the quiet period of the studies of `transfer` that no other transfer has leased."""
        quiet_period_s = self.settings.quiet_seconds if transfer.is_incremental else 0
        with self._write_lock:
            study_ids = self._leases.pop(transfer, {}).keys() - self._build_lease().study_ids
            if transfer.study_instance_uids:
                with self.database.write() as session:
                    jobs.reschedule_jobs(session, study_ids, compute_due_time(quiet_period_s))
                    for uid in transfer.study_instance_uids:
                        audit.record_action(session, transfer.sender, "send", uid)
                self._notify_dispatcher()

    def _can_defer_fsync(self, transfer: Transfer, received_instances: Sequence[ReceivedInstance]) -> bool:
        """Return whether to fsync after the move, sharing a journal commit with the directory.

        That fsync runs inside the transaction, so it is limited to a single small file of an
        ongoing transfer while no other thread writes.
        """
        is_small = len(received_instances) == 1 and received_instances[0].size_bytes <= _SMALL_FILE_BYTES
        return is_small and transfer in self._leases and not self._write_lock.locked()

    def _index_with_group_commit(self, transfer: Transfer, received_instances: Sequence[ReceivedInstance]) -> None:
        """Index the instances. The thread that acquires the lock commits for all waiting threads."""
        future: Future[None] = Future()
        self._commit_queue.append((transfer, received_instances, future))
        with self._write_lock:
            if not future.done():
                self._commit_group([self._commit_queue.popleft() for _ in range(len(self._commit_queue))])
        future.result()

    def _commit_group(self, batches: Sequence[tuple[Transfer, Sequence[ReceivedInstance], Future[None]]]) -> None:
        all_instances = [instance for _, received_instances, _ in batches for instance in received_instances]
        try:
            with self.database.engine.begin() as connection:
                index_instances(connection, self.database.data_dir, self.limits, all_instances, self._build_lease())
        except Exception as error:
            for _, _, future in batches:
                future.set_exception(error)
            return
        for transfer, received_instances, future in batches:
            for instance in received_instances:
                if instance.study_id is not None:
                    self._leases.setdefault(transfer, {})[instance.study_id] = time.monotonic()
                    transfer.study_instance_uids.add(instance.header.study_instance_uid)
            future.set_result(None)

    def _renew_leases(self) -> None:
        try:
            with self._write_lock:
                lease = self._build_lease()
                if lease.study_ids:
                    with self.database.write() as session:
                        jobs.reschedule_jobs(session, lease.study_ids, lease.expires_at)
        except SQLAlchemyError as error:
            logger.warning("Could not renew the ingestion leases: %s", type(error))

    def _build_lease(self) -> IngestionLease:
        cutoff_time = time.monotonic() - MAX_LEASE_AGE_S
        transfer_leases = self._leases.values()
        study_ids = {
            study_id
            for last_received_times in transfer_leases
            for study_id, received_at in last_received_times.items()
            if received_at > cutoff_time
        }
        return IngestionLease(compute_due_time(LEASE_DURATION_S + self.settings.quiet_seconds), study_ids)


class SpoolFile:
    """A file being received. Writes fail before free space drops below `min_free_bytes`."""

    def __init__(self, ingestion: IngestionService, path: Path) -> None:
        self.path = path
        self.size_bytes = 0
        self._ingestion = ingestion
        self._next_check_bytes = 0
        self._buffer = bytearray()
        with translate_disk_full_error():
            self._file = path.open("xb")

    def write(self, data: bytes | memoryview) -> None:
        self.size_bytes += len(data)
        if self.size_bytes > self._next_check_bytes:
            self._ingestion.check_free_space(len(data))
            self._next_check_bytes = self.size_bytes + _SPACE_CHECK_INTERVAL_BYTES
        with translate_disk_full_error():
            self._file.write(data)
        if self.size_bytes <= _SMALL_FILE_BYTES:
            self._buffer += data

    @property
    def source(self) -> bytes | Path:
        """The content of a small file, which is still in memory, or else the path. Valid after `close`."""
        return bytes(self._buffer) if self.size_bytes <= _SMALL_FILE_BYTES else self.path

    def close(self) -> None:
        with translate_disk_full_error():
            if self.size_bytes <= _SMALL_FILE_BYTES:
                start_writeback(self._file)  # Overlap disk I/O with header parsing.
            self._file.close()

    def delete(self) -> None:
        """Delete the file, unless ingestion has moved it."""
        with suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


@contextmanager
def translate_disk_full_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OutOfSpaceError from error
        raise
