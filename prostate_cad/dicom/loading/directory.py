"""Indexing of the studies in a directory, zip or file, for commands that run without the service."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.parsing.archives import Skipped, UploadSizeCounter, is_zip, unpack_zip
from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.dicom.selection.series import ALL_SEQUENCES, select_series
from prostate_cad.errors import LimitExceededError, NotAnalysableError, UnreadableFileError
from prostate_cad.imaging.scan import MrSequence, Scan
from prostate_cad.limits import DEFAULT_LIMITS, Limits


@dataclass(frozen=True)
class StudyIndex:
    studies: Mapping[str, Sequence[Instance]]
    """Instances by StudyInstanceUID."""
    skipped_files: Sequence[Skipped]

    @property
    def instances(self) -> list[Instance]:
        return [instance for study in self.studies.values() for instance in study]


def find_studies(path: Path, unpack_directory: Path, limits: Limits = DEFAULT_LIMITS) -> StudyIndex:
    """Index the instances under `path`. If two files share a SOPInstanceUID, keep the last."""
    if not path.exists():
        raise UnreadableFileError(f"{path} does not exist.")
    studies: dict[str, dict[str, Instance]] = defaultdict(dict)
    skipped_files = []
    size_counter = UploadSizeCounter(limits)
    for file_path in _walk_files(path):
        file_label = file_path.name if file_path == path else str(file_path.relative_to(path))
        for read_result in _read_file(file_path, file_label, unpack_directory, size_counter):
            if isinstance(read_result, Skipped):
                skipped_files.append(read_result)
                continue
            study = studies[read_result.header.study_instance_uid]
            study[read_result.header.sop_instance_uid] = read_result
            limits.check_study_instances(len(study))
    return StudyIndex({uid: list(study.values()) for uid, study in studies.items()}, skipped_files)


def _select_mr_study(study_index: StudyIndex, path: Path) -> StudyIndex:
    """Return the only MR study in `study_index`, ignoring studies without MR images."""
    mr_studies = {
        uid: study for uid, study in study_index.studies.items() if any(instance.header.frames for instance in study)
    }
    studies = mr_studies or study_index.studies
    if not studies:
        skip_reasons = "".join(
            f" {skipped_file.name}: {skipped_file.reason}" for skipped_file in study_index.skipped_files[:3]
        )
        raise NotAnalysableError(f"No DICOM images were found in {path.name or path}.{skip_reasons}")
    if len(studies) > 1:
        raise NotAnalysableError(
            f"{path.name or path} contains {len(studies)} studies, expected 1: {', '.join(sorted(studies)[:5])}."
        )
    return StudyIndex(studies, study_index.skipped_files)


@contextmanager
def open_study(path: Path, limits: Limits = DEFAULT_LIMITS) -> Iterator[StudyIndex]:
    """Yield the only MR study at `path`. Extracted files are deleted on exit."""
    with TemporaryDirectory(prefix="prostate-cad-") as unpack_directory:
        yield _select_mr_study(find_studies(path, Path(unpack_directory), limits), path)


def read_study(path: Path, sequences: frozenset[MrSequence] = ALL_SEQUENCES) -> Scan:
    with open_study(path) as study_index:
        return read_scan(select_series(study_index.instances, sequences))


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path`, sorted by name. Follow each directory symlink only once."""
    if not path.is_dir():
        yield path
    visited_paths = set()
    for directory, subdirectories, file_names in os.walk(path, followlinks=True):
        real_path = os.path.realpath(directory)
        subdirectories[:] = [] if real_path in visited_paths else sorted(subdirectories)
        if real_path not in visited_paths:
            yield from (Path(directory, name) for name in sorted(file_names))
        visited_paths.add(real_path)


def _read_file(
    file_path: Path, file_label: str, unpack_directory: Path, size_counter: UploadSizeCounter
) -> Iterator[Instance | Skipped]:
    try:
        if not file_path.is_file():
            raise UnreadableFileError("The path is not a regular file.")
        with file_path.open("rb") as stream:
            is_archive = is_zip(stream.read(132))
        if not is_archive:
            yield Instance(file_path, read_header(file_path, size_counter.limits))
            return
    except (UnreadableFileError, LimitExceededError) as error:
        yield Skipped(file_label, str(error))
    except OSError as error:
        yield Skipped(file_label, f"The file cannot be opened: {error.strerror}.")
    else:
        for read_result in unpack_zip(file_path, file_label, unpack_directory, size_counter):
            yield read_result if isinstance(read_result, Skipped) else read_result[1]
