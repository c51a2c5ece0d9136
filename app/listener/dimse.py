"""DIMSE message handling in the association's reader thread, streaming data sets to disk.

pynetdicom's DIMSE provider buffers each data set in memory and passes it to a polling thread. That
costs 3.9 s of CPU time per study, against 2.1 s with this module.
"""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from prometheus_client import Counter

from app.listener import command_sets
from app.pynetdicom_adapter import DimseChannel
from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.errors import LimitExceededError, UnreadableFileError
from prostate_cad.service.ingestion.service import IngestionService, OutOfSpaceError, SpoolFile, Transfer

logger = logging.getLogger(__name__)

C_STORE_COUNTER = Counter("prostate_cad_c_store", "C-STORE requests, by response status.", ["status"])

# The message control header of a fragment, PS3.8 section E.2.
_COMMAND_BIT, _LAST_FRAGMENT_BIT = 1, 2
_MAX_COMMAND_BYTES = 4096
_MIN_PROGRESS_BYTES = 2048
_STATUS_BY_ERROR: dict[type[Exception], command_sets.DimseStatus] = {
    OutOfSpaceError: command_sets.DimseStatus.OUT_OF_RESOURCES,
    LimitExceededError: command_sets.DimseStatus.PAST_A_LIMIT,
    UnreadableFileError: command_sets.DimseStatus.CANNOT_UNDERSTAND,
}


class ProtocolError(Exception):
    pass


class StreamingDimseProvider:
    def __init__(self, channel: DimseChannel, ingestion: IngestionService, transfer: Transfer) -> None:
        self._channel = channel
        self._last_progress_at = time.monotonic()
        self._is_storing = False
        self._ingestion = ingestion
        self._transfer = transfer
        self._encoded_command = b""
        self._request: command_sets.CommandSet | None = None
        self._spool: SpoolFile | None = None
        self._error: Exception | None = None

    @property
    def idle_s(self) -> float:
        """Seconds since the last response or fragment of at least `_MIN_PROGRESS_BYTES`."""
        return 0 if self._is_storing else time.monotonic() - self._last_progress_at

    def receive_fragments(self, fragments: Iterable[tuple[int, bytes]]) -> None:
        try:
            for context_id, fragment in fragments:
                self._receive_fragment(context_id, fragment)
        except ProtocolError as error:
            logger.warning("Aborting the association with %s: %s", self._transfer.sender, error)
            self._channel.abort_association()

    def delete_spool(self) -> None:
        if self._spool:
            self._spool.delete()
        self._spool = None

    def _open_spool(self) -> SpoolFile:
        self._spool = self._spool or SpoolFile(self._ingestion, self._ingestion.staging_directory.generate_path())
        return self._spool

    def _receive_fragment(self, context_id: int, fragment: bytes) -> None:
        transfer_syntax = self._channel.get_transfer_syntax(context_id)
        if not fragment or transfer_syntax is None:
            raise ProtocolError(f"empty fragment, or presentation context {context_id} was not accepted")
        is_command, is_last = fragment[0] & _COMMAND_BIT, fragment[0] & _LAST_FRAGMENT_BIT
        if len(fragment) >= _MIN_PROGRESS_BYTES:
            self._last_progress_at = time.monotonic()
        if self._request is None and is_command:
            self._encoded_command += fragment[1:]
            if len(self._encoded_command) > _MAX_COMMAND_BYTES:
                raise ProtocolError(f"command set exceeds {_MAX_COMMAND_BYTES} bytes")
            if is_last:
                self._begin_request(context_id, transfer_syntax)
        elif self._request is not None and not is_command:
            self._write_data(self._request, memoryview(fragment)[1:])
            if is_last:
                self._complete_request(self._request, context_id)
        else:
            raise ProtocolError("command and data set fragments are out of order")

    def _begin_request(self, context_id: int, transfer_syntax: str) -> None:
        try:
            request = self._request = command_sets.decode_command(self._encoded_command)
        except Exception as error:  # pydicom raises many exception types.
            raise ProtocolError("command set cannot be decoded") from error
        self._encoded_command = b""
        self._write_data(request, command_sets.encode_file_header(request, transfer_syntax))
        if not request.has_data_set:
            self._complete_request(request, context_id)

    def _write_data(self, request: command_sets.CommandSet, data: bytes | memoryview) -> None:
        """Spool `data`. Drop it after an error: the SCU reads the response only after sending."""
        if request.operation != command_sets.DimseOperation.STORE or self._error:
            return
        try:
            spool = self._open_spool()
            self._ingestion.limits.check_instance_bytes(spool.size_bytes + len(data))
            spool.write(data)
        except Exception as error:
            self.delete_spool()
            self._error = error

    def _complete_request(self, request: command_sets.CommandSet, context_id: int) -> None:
        if request.operation == command_sets.DimseOperation.STORE:
            self._is_storing = True
            status, comment = self._store_instance()
            C_STORE_COUNTER.labels(status.name.lower()).inc()
        elif request.operation == command_sets.DimseOperation.ECHO:
            status, comment = command_sets.DimseStatus.SUCCESS, ""
        else:
            status, comment = command_sets.DimseStatus.UNRECOGNIZED_OPERATION, ""
        self._last_progress_at, self._is_storing = time.monotonic(), False
        fragment = bytes([_COMMAND_BIT | _LAST_FRAGMENT_BIT]) + command_sets.encode_response(request, status, comment)
        # Send immediately, so that the cleanup below overlaps with the sender reading its next file.
        self._channel.send_fragment(context_id, fragment)
        self.delete_spool()
        self._request = self._error = None
        if request.operation == command_sets.DimseOperation.STORE:
            # The next request retries and reports the error.
            with suppress(OSError, OutOfSpaceError):
                self._open_spool()

    def _store_instance(self) -> tuple[command_sets.DimseStatus, str]:
        store_error = self._error
        if self._spool:
            try:
                self._spool.close()
                header = read_header(self._spool.source, self._ingestion.limits)
                [received_instance] = self._ingestion.ingest_instances(
                    self._transfer, [Instance(self._spool.path, header)]
                )
                store_error = received_instance.rejection
            except Exception as error:
                store_error = error
        if store_error is None:
            return command_sets.DimseStatus.SUCCESS, ""
        if status := _STATUS_BY_ERROR.get(type(store_error)):
            logger.warning("Rejected an instance from %s: %s", self._transfer.sender, store_error)
            return status, str(store_error)
        logger.error("Could not store an instance from %s", self._transfer.sender, exc_info=store_error)
        return command_sets.DimseStatus.OUT_OF_RESOURCES, "The instance could not be stored. Send it again later."
