"""Ingestion of the DICOM files and zip archives of one request, which needs no quiet period."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from prostate_cad.dicom.parsing.archives import Skipped, UploadSizeCounter, is_zip, unpack_zip
from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.errors import LimitExceededError, UserError
from prostate_cad.service.commands import study_commands
from prostate_cad.service.ingestion.service import IngestionService, SpoolFile, Transfer, translate_disk_full_error
from prostate_cad.service.storage.files import create_directory, generate_file_name, remove_path

# Large enough to amortize commits, small enough not to block C-STORE senders for long.
FILES_PER_COMMIT = 128
MAX_FILE_COUNT = 200_000
_SIGNATURE_BYTES = 132
_ORPHANED_RESULT_REASON = "The instance is one of this service's own results, and its study is not stored."


@dataclass(frozen=True, slots=True)
class SopReference:
    study_instance_uid: str
    sop_class_uid: str
    sop_instance_uid: str


@dataclass
class UploadResult:
    stored_instances: list[SopReference] = field(default_factory=list)
    skipped_files: list[Skipped] = field(default_factory=list)
    rejected_instances: list[SopReference] = field(default_factory=list)
    """The skipped files that were readable but were rejected."""
    orphaned_results: list[SopReference] = field(default_factory=list)
    """The skipped files that are CAD results of a study that is not stored."""
    warnings: list[str] = field(default_factory=list)

    @property
    def unreadable_count(self) -> int:
        return len(self.skipped_files) - len(self.rejected_instances) - len(self.orphaned_results)

    @property
    def study_instance_uids(self) -> list[str]:
        return list(dict.fromkeys(reference.study_instance_uid for reference in self.stored_instances))


class Upload:
    """One upload. Write each file through `create_spool`; nothing is stored before `store`."""

    def __init__(self, ingestion: IngestionService, transfer: Transfer) -> None:
        self._ingestion = ingestion
        self._transfer = transfer
        self._directory = ingestion.staging.generate_path()
        self._file_names: list[tuple[str, str]] = []
        """Pairs of the client's file name and the generated file name."""
        self._zip_limit_error: LimitExceededError | None = None

    def create_spool(self, name: str = "") -> SpoolFile:
        if len(self._file_names) >= MAX_FILE_COUNT:
            raise LimitExceededError(f"The upload exceeds the limit of {MAX_FILE_COUNT:,} files.")
        with translate_disk_full_error():
            create_directory(self._directory)
        self._file_names.append((name or f"part {len(self._file_names) + 1}", generate_file_name()))
        return SpoolFile(self._ingestion, self._directory / self._file_names[-1][1])

    def store(self, psa_ng_ml: float | None = None, expected_study_uid: str | None = None) -> UploadResult:
        if not self._file_names:
            raise UserError("The request contains no file.")
        result = UploadResult()
        try:
            with translate_disk_full_error():
                self._store_files(result, expected_study_uid)
            if self._zip_limit_error and not result.stored_instances:
                raise self._zip_limit_error
            if psa_ng_ml is not None:
                self._set_psa(result, psa_ng_ml)
        finally:
            self._ingestion.finish_transfer(self._transfer)
        return result

    def clean_up(self) -> None:
        """Delete the files that `store` has not ingested."""
        remove_path(self._directory)

    def _store_files(self, result: UploadResult, expected_study_uid: str | None) -> None:
        named_instances = self._filter_instances(self._read_files(), result, expected_study_uid)
        while batch := list(islice(named_instances, FILES_PER_COMMIT)):
            received_instances = self._ingestion.ingest_instances(self._transfer, [instance for _, instance in batch])
            for (name, instance), received_instance in zip(batch, received_instances, strict=True):
                if received_instance.rejection:
                    _reject_instance(result, name, instance, str(received_instance.rejection))
                elif received_instance.study_id is None:
                    result.skipped_files.append(Skipped(name, _ORPHANED_RESULT_REASON))
                    result.orphaned_results.append(_to_reference(instance))
                else:
                    result.stored_instances.append(_to_reference(instance))

    def _filter_instances(
        self, files: Iterable[tuple[str, Instance] | Skipped], result: UploadResult, expected_study_uid: str | None
    ) -> Iterator[tuple[str, Instance]]:
        for file in files:
            if isinstance(file, Skipped):
                result.skipped_files.append(file)
            elif expected_study_uid not in (None, file[1].header.study_instance_uid):
                _reject_instance(result, *file, "The instance's StudyInstanceUID differs from the one in the URL.")
            else:
                yield file

    def _read_files(self) -> Iterator[tuple[str, Instance] | Skipped]:
        size_counter = _DiskSpaceCounter(self._ingestion)
        zip_files = []
        for name, generated_name in self._file_names:
            path = self._directory / generated_name
            if _is_zip_file(path):
                zip_files.append((name, path))
                continue
            size_counter.add_stored_bytes(path.stat().st_size)
            try:
                yield name, Instance(path, read_header(path, size_counter.limits))
            except UserError as error:
                yield Skipped(name, str(error))
        for name, path in zip_files:
            try:
                yield from unpack_zip(path, name, self._directory, size_counter)
            except LimitExceededError as error:
                self._zip_limit_error = error
                yield Skipped(name, str(error))
            path.unlink()

    def _set_psa(self, result: UploadResult, psa_ng_ml: float) -> None:
        study_uids = result.study_instance_uids
        if len(study_uids) == 1:
            with self._ingestion.database.write() as session:
                study_commands.set_psa(session, study_uids[0], psa_ng_ml)
        else:
            result.warnings.append(f"The PSA was not recorded, because the upload contains {len(study_uids)} studies.")


class _DiskSpaceCounter(UploadSizeCounter):
    """A size counter that rejects a zip archive before extraction if it would not fit on disk."""

    def __init__(self, ingestion: IngestionService) -> None:
        super().__init__(ingestion.limits)
        self._ingestion = ingestion

    def add_stored_bytes(self, byte_count: int) -> None:
        super().add_bytes(byte_count)

    def add_bytes(self, byte_count: int) -> None:
        super().add_bytes(byte_count)
        self._ingestion.check_free_space(byte_count)


def _is_zip_file(path: Path) -> bool:
    with path.open("rb") as file:
        return is_zip(file.read(_SIGNATURE_BYTES))


def _to_reference(instance: Instance) -> SopReference:
    header = instance.header
    return SopReference(header.study_instance_uid, header.sop_class_uid, header.sop_instance_uid)


def _reject_instance(result: UploadResult, name: str, instance: Instance, reason: str) -> None:
    result.skipped_files.append(Skipped(name, reason))
    result.rejected_instances.append(_to_reference(instance))
