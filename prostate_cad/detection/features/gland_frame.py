"""Gland-relative coordinates, which are comparable between patients."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Volume

POSITION_BIN_COUNTS = (12, 16, 8)
"""Bin counts from apex to base, anterior to posterior, and midline to lateral."""
_POSITION_RADIUS_STD = 2.4  # In standard deviations; a solid ellipsoid has a radius of 2.24.


@dataclass(frozen=True, eq=False)
class GlandFrame:
    """The centroid and standard deviation of a gland on a canonical grid, in voxels."""

    centre_zyx: Array
    std_zyx: Array

    @classmethod
    def from_zones(cls, zones: Volume) -> "GlandFrame":
        indices = np.argwhere(zones.voxels)
        return cls(indices.mean(axis=0), np.maximum(indices.std(axis=0), 0.5))

    def to_bin_indices(self, index_zyx: Array) -> Array:
        """Return fractional indices into a table of shape `POSITION_BIN_COUNTS`, symmetric about the midline."""
        relative_zyx = (index_zyx - self.centre_zyx) / (self.std_zyx * _POSITION_RADIUS_STD)
        fractions = np.column_stack([(relative_zyx[:, :2] + 1) / 2, np.abs(relative_zyx[:, 2])])
        return np.asarray(np.clip(fractions * POSITION_BIN_COUNTS - 0.5, 0, np.array(POSITION_BIN_COUNTS) - 1))

    def sample_table(self, table: Array, mask: Array) -> Array:
        """Return a map of `table` interpolated at the voxels of `mask`, with 0 elsewhere."""
        values = np.zeros(mask.shape, np.float32)
        values[mask] = ndimage.map_coordinates(table, self.to_bin_indices(np.argwhere(mask)).T, order=1)
        return values

    def mirror_voxels(self, voxels: Array) -> Array:
        """Reflect `voxels` about the gland's midline."""
        columns = np.arange(voxels.shape[2])
        mirrored_columns = np.clip(2 * self.centre_zyx[2] - columns, 0, columns[-1])
        lower_columns = mirrored_columns.astype(int)
        upper_weight = (mirrored_columns - lower_columns).astype(np.float32)
        upper_columns = np.minimum(lower_columns + 1, columns[-1])
        return np.asarray(voxels[..., lower_columns] * (1 - upper_weight) + voxels[..., upper_columns] * upper_weight)
