"""Detector input: the images of one study, each on its own grid."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from prostate_cad.imaging.volume import Array, Grid, Volume


class Role(StrEnum):
    """Purpose of a series in the analysis. The values are also file stems in a case directory."""

    T2 = "t2"
    ADC = "adc"
    DWI = "dwi"
    HIGH_B = "hbv"
    PROTON_DENSITY = "pd"
    DCE = "dce"

    @property
    def sequence(self) -> "MrSequence":
        diffusion_roles = (Role.ADC, Role.DWI, Role.HIGH_B)
        return MrSequence.DIFFUSION if self in diffusion_roles else MrSequence(self.value)


class MrSequence(StrEnum):
    """Input that a model can require. Diffusion combines the ADC, DWI and high-b roles."""

    T2 = "t2"
    DIFFUSION = "diffusion"
    PROTON_DENSITY = "pd"
    DCE = "dce"
    KTRANS = "ktrans"
    """Fitted to the DCE, or supplied as a map in a case directory. It has no corresponding role."""


@dataclass(frozen=True)
class SequenceTiming:
    """Parameters of the MR signal equation."""

    tr_ms: float
    te_ms: float
    flip_deg: float


@dataclass(frozen=True, eq=False)
class DceSeries:
    frames: Array
    """Signal, with axes (time, z, y, x)."""
    grid: Grid
    times_s: Array
    """Frame times in ascending order, with 0 at the first frame."""

    def get_frame(self, index: int) -> Volume:
        return Volume(self.frames[index], self.grid)


@dataclass(frozen=True, eq=False)
class SliceGap:
    """A missing slice that the loader interpolated. It is an error only if it intersects the gland."""

    role: Role
    position_lps: Array
    normal_lps: Array
    thickness_mm: float


@dataclass(frozen=True, eq=False)
class Scan:
    t2: Volume
    adc: Volume | None = None
    """ADC in 1e-6 mm2/s; 0 where the scanner masked noise."""
    dwi: Mapping[float, Volume] = field(default_factory=dict)
    """Acquired trace images by b-value, in s/mm2."""
    high_b: Volume | None = None
    """High-b image calculated by the scanner."""
    high_b_value: float | None = None
    proton_density: Volume | None = None
    dce: DceSeries | None = None
    ktrans: Volume | None = None
    """Ktrans in arbitrary units; 0 where undefined."""
    timings: Mapping[Role, SequenceTiming] = field(default_factory=dict)
    field_strength_t: float | None = None
    gaps: tuple[SliceGap, ...] = ()
    unusable_reasons: Mapping[MrSequence, str] = field(default_factory=dict)
    """Reason that a sequence is absent or unreadable, as a message for an administrator."""
    warnings: tuple[str, ...] = ()

    @property
    def sequences(self) -> frozenset[MrSequence]:
        has_dwi_image = bool(self.dwi) or self.high_b is not None
        availability = {
            MrSequence.T2: True,
            MrSequence.DIFFUSION: len(self.dwi) >= 2 or (self.adc is not None and has_dwi_image),
            MrSequence.PROTON_DENSITY: self.proton_density is not None,
            MrSequence.DCE: self.dce is not None,
            MrSequence.KTRANS: self.ktrans is not None,
        }
        return frozenset(sequence for sequence, is_available in availability.items() if is_available)

    def drop_sequence(self, sequence: MrSequence, reason: str) -> "Scan":
        scan = replace(self, unusable_reasons={**self.unusable_reasons, sequence: reason})
        if sequence is MrSequence.DIFFUSION:
            return replace(scan, adc=None, dwi={}, high_b=None)
        if sequence is MrSequence.PROTON_DENSITY:
            return replace(scan, proton_density=None)
        if sequence is MrSequence.KTRANS:
            return replace(scan, ktrans=None)
        return replace(scan, dce=None)
