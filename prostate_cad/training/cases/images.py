"""Image sources of a case, one class for each storage format."""

import hashlib
import lzma
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from prostate_cad.dicom.loading.directory import read_study
from prostate_cad.errors import UnreadableFileError
from prostate_cad.imaging.case_directory import ACQUISITION_FILE, find_image, read_case_directory
from prostate_cad.imaging.scan import MrSequence, Role, Scan
from prostate_cad.imaging.volume import Volume, read_volume
from prostate_cad.limits import DEFAULT_LIMITS


@dataclass(frozen=True)
class CaseDirectory:
    directory: Path

    def list_files(self) -> list[Path]:
        paths = [*(find_image(self.directory, role) for role in Role), self.directory / ACQUISITION_FILE]
        return [path for path in paths if path and path.is_file()]

    def read_scan(self, sequences: frozenset[MrSequence]) -> Scan:
        return read_case_directory(self.directory, sequences)


@dataclass(frozen=True)
class PicaiStudy:
    directory: Path
    name: str

    def list_files(self) -> list[Path]:
        return list(filter(Path.is_file, map(self._get_image_path, ("t2w", "adc", "hbv"))))

    def read_scan(self, sequences: frozenset[MrSequence]) -> Scan:
        def read_diffusion_image(image_type: str) -> Volume | None:
            path = self._get_image_path(image_type)
            return read_volume(path) if MrSequence.DIFFUSION in sequences and path.is_file() else None

        t2 = read_volume(self._get_image_path("t2w"))
        return Scan(t2, adc=read_diffusion_image("adc"), high_b=read_diffusion_image("hbv"))

    def _get_image_path(self, image_type: str) -> Path:
        return self.directory / f"{self.name}_{image_type}.mha"


@dataclass(frozen=True)
class DicomStudy:
    path: Path
    """A directory or a zip archive."""

    def list_files(self) -> list[Path]:
        return sorted(filter(Path.is_file, [self.path, *self.path.rglob("*")]))

    def read_scan(self, sequences: frozenset[MrSequence]) -> Scan:
        return read_study(self.path, sequences)


@dataclass(frozen=True)
class DicomTar:
    """A tar archive of DICOM files, extracted once into the user's cache because decompression takes seconds."""

    archive: Path

    def list_files(self) -> list[Path]:
        return [self.archive]

    def read_scan(self, sequences: frozenset[MrSequence]) -> Scan:
        cache_directory = platformdirs.user_cache_path("prostate-cad") / "studies"
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        study_directory = cache_directory / hash_repr(get_file_signature(self.archive))
        with FileLock(study_directory.with_suffix(".lock")):
            if not study_directory.exists():
                with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
                    self._extract_archive(Path(temporary_directory, "study")).rename(study_directory)
        return read_study(study_directory, sequences)

    def _extract_archive(self, directory: Path) -> Path:
        directory.mkdir()
        extracted_bytes = 0
        try:
            with tarfile.open(self.archive) as tar:
                for file_count, member in enumerate(filter(tarfile.TarInfo.isfile, tar), 1):
                    extracted_bytes += member.size
                    DEFAULT_LIMITS.check_upload_bytes(extracted_bytes)
                    DEFAULT_LIMITS.check_study_instances(file_count)
                    tar.extract(member, directory, filter="data")
        except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or "It is corrupt or is not a tar archive"
            raise UnreadableFileError(f"{self.archive.name} cannot be extracted. {cause}.") from error
        return directory


ImageSource = CaseDirectory | PicaiStudy | DicomStudy | DicomTar


def get_file_signature(path: Path) -> tuple[str, int, int]:
    stat_result = path.stat()
    return str(path), stat_result.st_size, stat_result.st_mtime_ns


def hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
