"""`manifest.json`: the contents and provenance of a bundle."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from prostate_cad.errors import InvalidBundleError
from prostate_cad.imaging.scan import MrSequence

MANIFEST_FILE = "manifest.json"


class DetectorEntry(BaseModel):
    sequences: list[MrSequence]
    voxel_features: list[str]
    region_features: list[str]
    threshold: float
    prevalence: float


class TrainingData(BaseModel):
    studies: int
    significant_studies: int
    patient_keys: list[str]
    """Hashed IDs of the training patients, so that an evaluation can exclude them."""


class Manifest(BaseModel):
    format: Literal[1] = 1
    name: str
    recipe: str
    detectors: list[DetectorEntry]
    data: TrainingData
    versions: dict[str, str]
    """Library versions at training time. They are informational only."""
    sha256: dict[str, str]

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        """Read the manifest in `directory` and verify the checksums of the bundle's files."""
        try:
            manifest = cls.model_validate_json((directory / MANIFEST_FILE).read_bytes())
            mismatched_files = [
                name for name, checksum in manifest.sha256.items() if compute_checksum(directory / name) != checksum
            ]
        except OSError as error:
            raise InvalidBundleError(f"The model bundle cannot be read: {error}") from error
        except ValidationError as error:
            raise InvalidBundleError(
                f"{directory / MANIFEST_FILE} is invalid, or was written by a later version of prostate-cad."
            ) from error
        if mismatched_files:
            raise InvalidBundleError(f"In the bundle {directory}, {mismatched_files[0]} does not match its checksum.")
        return manifest

    def write(self, directory: Path) -> None:
        (directory / MANIFEST_FILE).write_text(self.model_dump_json(indent=2) + "\n", "utf-8")

    @property
    def version(self) -> str:
        """Hash of everything in the bundle that can affect a result."""
        content = self.model_dump_json(include={"recipe", "detectors", "sha256"})
        return hashlib.sha256(content.encode()).hexdigest()[:12]


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
