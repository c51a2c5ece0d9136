"""Training examples for the gland segmenters."""

from typing import Protocol

import numpy as np

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Grid, Volume
from prostate_cad.imaging.zones import PERIPHERAL_ZONE

_MIN_FULL_FOV_MM = 120.0


class TrainingExample(Protocol):
    @property
    def patient(self) -> str: ...

    @property
    def t2(self) -> Volume: ...

    @property
    def zones(self) -> Volume: ...


def has_full_fov(grid: Grid) -> bool:
    """Return whether the canonical T2 `grid` covers the pelvis around the gland (is not a crop)."""
    return bool(np.min((grid.spacing_mm * grid.shape)[1:]) >= _MIN_FULL_FOV_MM)


def load_canonical_pair(example: TrainingExample) -> tuple[Volume, Volume]:
    """Return the canonical T2 and the zones resampled on its grid."""
    t2 = example.t2.to_canonical()
    zones = example.zones.resample(t2.grid, nearest=True)
    if not zones.voxels.any():
        raise UserError(f"The zone labels of {example.patient} contain no gland voxels inside the T2.")
    return t2, zones


def get_zone_masks(zones: Volume) -> tuple[Volume, Volume]:
    """Return the masks of the peripheral zone and of the rest of the gland."""
    labels = zones.voxels
    return zones.with_voxels(labels == PERIPHERAL_ZONE), zones.with_voxels(labels > PERIPHERAL_ZONE)
