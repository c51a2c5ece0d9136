"""Detector output. The fields of `Gland` and `Candidate` are those of the JSON result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Volume

Point = tuple[float, float, float]
Side = Literal["left", "right", "midline"]
Zone = Literal["peripheral", "transition"]


@dataclass(frozen=True)
class Gland:
    volume_ml: float
    peripheral_zone_ml: float
    transition_zone_ml: float
    """Volume of the gland excluding the peripheral zone."""
    width_mm: float
    """Left-right extent."""
    depth_mm: float
    """Anterior-posterior extent."""
    length_mm: float
    """Extent from base to apex."""
    position_mm: Point
    """Centre in LPS coordinates."""


@dataclass(frozen=True)
class Candidate:
    rank: int
    likelihood: float
    position_mm: Point
    """Centre in LPS coordinates."""
    volume_ml: float
    long_axis_mm: float
    """Longest in-plane diameter."""
    long_axis_ends_mm: tuple[Point, Point]
    side: Side
    """Patient side, relative to the gland's midline."""
    zone: Zone
    sector: str
    """The PI-RADS v2.1 sector, such as `left mid PZpl`."""
    slice: int
    """T2 slice of the centre, numbered from 1 at the inferior end."""
    adc_mean: float | None
    """In 1e-6 mm2/s. Null without diffusion images."""
    ktrans_per_min: float | None = None
    kep_per_min: float | None = None
    ve: float | None = None


@dataclass(frozen=True, eq=False)
class ResultMaps:
    """Images of a result. `t2`, `zones`, `candidates` and `likelihood` share the native T2 grid."""

    t2: Volume
    zones: Volume
    """1 in the peripheral zone and 2 in the rest of the gland."""
    candidates: Volume
    """Label image of candidate ranks."""
    likelihood: Volume
    adc: Volume | None
    """On its native grid, positioned by motion correction, as is `high_b`."""
    high_b: Volume | None


@dataclass(frozen=True, eq=False)
class Findings:
    likelihood: float
    prevalence: float
    sequences: frozenset[MrSequence]
    """Sequences that were usable."""
    gland: Gland
    candidates: tuple[Candidate, ...]
    warnings: tuple[str, ...]
    methods: Mapping[str, str]
    """Methods selected for this study, such as the model and the arterial input function."""
    maps: ResultMaps
