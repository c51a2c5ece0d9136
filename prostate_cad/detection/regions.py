"""Extraction of candidate regions from a likelihood map."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Grid, Volume

# Litjens 2014, section II-F: approximately the size of a lesion.
MAXIMA_WINDOW_MM = 10.0
MAXIMA_SEPARATION_MM = 10.0

VoxelIndex = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Region:
    mask: Array
    """Boolean mask on the grid of the likelihood map."""
    peak_zyx: VoxelIndex
    centre_lps: Array


def find_local_maxima(likelihood: Volume) -> list[VoxelIndex]:
    """Return the positive local maxima in descending order, suppressing lower ones within `MAXIMA_SEPARATION_MM`."""
    voxels, grid = likelihood.voxels, likelihood.grid
    # Prefilter by the 6-neighbourhood, so that few voxels need the full window.
    neighbourhood = ndimage.generate_binary_structure(3, 1)
    peak_indices = np.argwhere((voxels > 0) & (voxels == ndimage.maximum_filter(voxels, None, neighbourhood)))
    peak_indices = peak_indices[np.argsort(-voxels[tuple(peak_indices.T)], kind="stable")]
    sphere_offsets = _build_sphere_offsets(grid, MAXIMA_WINDOW_MM / 2)
    eligible_mask = np.ones(len(peak_indices), bool)
    positions = grid.to_position_lps(peak_indices)
    maxima = []
    for index, peak in enumerate(peak_indices):
        if not eligible_mask[index]:
            continue
        window_indices = np.clip(peak + sphere_offsets, 0, np.array(grid.shape) - 1)
        if voxels[tuple(window_indices.T)].max() <= voxels[tuple(peak)]:
            maxima.append(tuple(peak.tolist()))
            eligible_mask &= np.linalg.norm(positions - positions[index], axis=1) >= MAXIMA_SEPARATION_MM
    return maxima


def _build_sphere_offsets(grid: Grid, radius_mm: float) -> Array:
    radius_voxels = (radius_mm / grid.spacing_mm + 1e-3).astype(int)
    offsets = np.argwhere(np.ones(2 * radius_voxels + 1)) - radius_voxels
    return np.asarray(offsets[np.linalg.norm(offsets * grid.spacing_mm, axis=1) <= radius_mm + 1e-3])


def grow_regions(likelihood: Volume, peak_fraction: float, max_region_count: int = 20) -> list[Region]:
    """Return, for each local maximum, the connected voxels at or above `peak_fraction` of its value.

    If that region overlaps the region of a higher maximum, retry with the threshold halfway to the
    peak value. If the region still overlaps, the maximum belongs to the same lesion and is skipped.
    """
    voxels = likelihood.voxels
    regions: list[Region] = []
    assigned_mask = np.zeros(voxels.shape, bool)
    for peak in find_local_maxima(likelihood):
        if assigned_mask[peak]:
            continue
        for fraction in (peak_fraction, (1 + peak_fraction) / 2):
            mask = get_component(voxels >= fraction * voxels[peak], peak)
            if not (mask & assigned_mask).any():
                regions.append(Region(mask, peak, _compute_weighted_centre(likelihood, mask, peak)))
                assigned_mask |= mask
                break
        if len(regions) == max_region_count:
            break
    return regions


def get_component(mask: Array, index: VoxelIndex) -> Array:
    """Return the connected component of `mask` that contains `index`."""
    components, _ = ndimage.label(mask)
    return np.asarray(components == components[index])


def _compute_weighted_centre(likelihood: Volume, mask: Array, peak: VoxelIndex) -> Array:
    """Return the centroid weighted towards `peak`; the plain centroid of a concave region can be outside it."""
    positions = likelihood.grid.to_position_lps(np.argwhere(mask))
    distance_mm = np.linalg.norm(positions - likelihood.grid.to_position_lps(peak), axis=1)
    weights = likelihood.voxels[mask] * np.exp(-0.5 * (distance_mm / MAXIMA_WINDOW_MM) ** 2)
    return np.asarray(np.average(positions, axis=0, weights=weights))
