"""Features for a voxel's position within the gland (Litjens 2014, II-D2)."""

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Volume, get_bounding_box


def compute_relative_positions(gland: Volume) -> dict[str, Array]:
    """Compute equation 3 on a canonical grid: 0 at the apical, anterior and right ends, 1 at the opposite."""
    indices = np.indices(gland.grid.shape, np.float32)
    return {
        f"position_{axis}": (index - axis_slice.start) / max(axis_slice.stop - 1 - axis_slice.start, 1)
        for axis, index, axis_slice in zip("zyx", indices, get_bounding_box(gland), strict=True)
    }


def compute_relative_distance(gland: Volume) -> Array:
    """Compute equations 1 and 2: 0 on the gland's boundary voxels, 1 at the maximum distance from them."""
    gland_mask = gland.voxels > 0
    distance_mm = ndimage.distance_transform_edt(ndimage.binary_erosion(gland_mask), gland.grid.spacing_mm)
    return np.asarray(distance_mm / (distance_mm.max() or 1), np.float32)
