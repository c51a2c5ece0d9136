"""The grid on which features are computed, independent of the acquisition resolution."""

import numpy as np

from prostate_cad.imaging.volume import Volume, get_bounding_box
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE

_PIXEL_SPACING_MM = 1.0
_MIN_SLICE_SPACING_MM = 2.5


def to_working_grid(zones: Volume, margin_mm: float) -> Volume:
    """Crop `zones` to the gland plus `margin_mm` and resample to 1 mm pixels. Thin slices become 3 mm apart."""
    cropped_zones = zones.crop(get_bounding_box(zones, margin_mm))
    slice_mm = cropped_zones.grid.spacing_mm[0]
    spacing_mm = (slice_mm if slice_mm >= _MIN_SLICE_SPACING_MM else 3.0, *[_PIXEL_SPACING_MM] * 2)
    grid = cropped_zones.grid.with_spacing(spacing_mm)
    gland_fraction, peripheral_fraction = (
        cropped_zones.with_voxels(mask).resample(grid).voxels
        for mask in (cropped_zones.voxels > 0, cropped_zones.voxels == PERIPHERAL_ZONE)
    )
    labels = np.where(2 * peripheral_fraction >= gland_fraction, PERIPHERAL_ZONE, TRANSITION_ZONE)
    return Volume(np.where(gland_fraction >= 0.5, labels, 0).astype(np.uint8), grid)
