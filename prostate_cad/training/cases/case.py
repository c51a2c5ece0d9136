"""A study and its labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from prostate_cad.errors import NotAnalysableError, UnreadableFileError, UserError
from prostate_cad.imaging.scan import MrSequence, Scan
from prostate_cad.imaging.volume import Volume, read_volume
from prostate_cad.results.findings import Point
from prostate_cad.training.cases.images import ImageSource, get_file_signature, hash_repr

SIGNIFICANT_ISUP = 2


@dataclass(frozen=True)
class Mark:
    """A radiologist's point annotation of a finding."""

    position_lps: Point
    is_significant: bool
    isup: int | None = None


@dataclass(frozen=True)
class LabelledCase:
    """A labelled study. Volumes are read on demand and not cached, to limit memory; each has its own grid."""

    name: str
    patient: str
    """The grouping key for all splits, shared by the studies of one patient."""
    image_source: ImageSource
    zones_file: Path | None = None
    lesions_file: Path | None = None
    ktrans_file: Path | None = None
    zones_source: str | None = None
    """The origin of the zone labels: `expert` or `model`; None if unspecified."""
    isup: int | None = None
    pirads: int | None = None
    """The maximum PI-RADS score of the study's findings."""
    marks: tuple[Mark, ...] = ()
    is_significant_by_grade: bool | None = None
    is_significant_by_marks: bool | None = None
    """Whether any finding is significant, including those without a position, which `marks` omits."""

    @cached_property
    def significant(self) -> bool | None:
        """True for significant cancer, from the grade, else the mask, else the marks; None if unknown. Public API."""
        if self.is_significant_by_grade is not None:
            return self.is_significant_by_grade
        lesions = self.lesions
        return self.is_significant_by_marks if lesions is None else bool(lesions.voxels.any())

    def read_scan(self, sequences: frozenset[MrSequence] = frozenset(MrSequence)) -> Scan:
        """Read the T2 and those of `sequences` that the study has."""
        scan = self.image_source.read_scan(sequences)
        significant_marks_lps = [mark.position_lps for mark in self.marks if mark.is_significant]
        if significant_marks_lps and not self.lesions_file and not scan.t2.grid.contains(significant_marks_lps).any():
            raise NotAnalysableError(
                "Every significant mark lies outside the T2. Marks must be in this study's DICOM "
                "patient coordinates (LPS, mm), not in voxels or RAS."
            )
        if MrSequence.KTRANS in sequences and scan.ktrans is None:
            return replace(scan, ktrans=self.ktrans)
        return scan

    @property
    def t2(self) -> Volume:
        return self.read_scan(frozenset({MrSequence.T2})).t2

    @property
    def zones(self) -> Volume | None:
        """The zone labels: 1 in the peripheral zone and 2 in the rest of the gland."""
        if self.zones_file is None:
            return None
        zones = self._read_mask(self.zones_file)
        if not np.isin(zones.voxels, (0, 1, 2)).all():
            raise UserError(f"{self.zones_file} must contain only 0, 1 (peripheral zone) and 2 (rest of the gland).")
        return zones.with_voxels(zones.voxels.astype(np.uint8))

    @property
    def lesions(self) -> Volume | None:
        """The boolean mask of significant cancer."""
        if self.lesions_file is None:
            return None
        lesions = self._read_mask(self.lesions_file)
        lesion_mask = lesions.voxels > 0
        if self.is_significant_by_grade is False and lesion_mask.any():
            raise UserError(
                f"{self.lesions_file} contains a lesion, but the case is graded as free of "
                "significant cancer. Correct the grade, or segment only ISUP 2 and above."
            )
        return lesions.with_voxels(lesion_mask)

    def _read_mask(self, path: Path) -> Volume:
        try:
            return read_volume(path)
        except UnreadableFileError as error:
            raise UserError(f"In the case {self.name}, {error}") from error

    @property
    def ktrans(self) -> Volume | None:
        """The precomputed Ktrans map from the data set, in its published units."""
        return read_volume(self.ktrans_file) if self.ktrans_file else None

    @property
    def fingerprint(self) -> str:
        """A hash of the labels and of each file's path, size and modification time. No image is read."""
        optional_files = (self.zones_file, self.lesions_file, self.ktrans_file)
        files = [*self.image_source.list_files(), *filter(None, optional_files)]
        return hash_repr((self, [get_file_signature(path) for path in files]))
