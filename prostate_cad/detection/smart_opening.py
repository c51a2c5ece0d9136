"""Candidate regions by SmartOpening of the likelihood map (Litjens 2014, II-F).

SmartOpening grows a region from a seed, applies the smallest erosion that disconnects the region from
structures that leave the seed's neighbourhood, and dilates the result.
"""

from bisect import bisect_left

import numpy as np
from scipy import ndimage

from prostate_cad.detection.regions import Region, VoxelIndex, find_local_maxima, get_component
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box

MERGE_OVERLAP_FRACTION = 0.5
# The paper does not specify these values. Its lesions are up to 20 mm in diameter (II-D4).
PEAK_FRACTION = 0.5
MAX_RADIUS_MM = 15.0
MAX_REGIONS = 30


def find_opened_regions(likelihood: Volume) -> list[Region]:
    """Return the regions of the highest local maxima, merged where they overlap, by descending peak."""
    masks = [apply_smart_opening(likelihood, seed) for seed in find_local_maxima(likelihood)[:MAX_REGIONS]]
    regions = []
    for mask in merge_overlapping_masks(masks, likelihood.voxels):
        indices = np.argwhere(mask)
        peak = tuple(indices[likelihood.voxels[mask].argmax()].tolist())
        regions.append(Region(mask, peak, likelihood.grid.to_position_lps(indices.mean(axis=0))))
    return sorted(regions, key=lambda region: -likelihood.voxels[region.peak_zyx])


def apply_smart_opening(likelihood: Volume, seed: VoxelIndex) -> Array:
    spacing_mm = likelihood.grid.spacing_mm
    offsets = np.ogrid[
        tuple(slice(-index, size - index) for index, size in zip(seed, likelihood.grid.shape, strict=True))
    ]
    distance_mm = np.sqrt(sum((offset * step) ** 2 for offset, step in zip(offsets, spacing_mm, strict=True)))
    threshold_mask = likelihood.voxels >= PEAK_FRACTION * likelihood.voxels[seed]
    region_mask = get_component(threshold_mask & (distance_mm <= MAX_RADIUS_MM + 2 * spacing_mm.max()), seed)
    box = get_bounding_box(likelihood.with_voxels(region_mask))
    seed_in_box = tuple(index - axis_slice.start for index, axis_slice in zip(seed, box, strict=True))
    region_mask[box] = _open_region(region_mask[box], seed_in_box, distance_mm[box] > MAX_RADIUS_MM, spacing_mm)
    return region_mask


def _open_region(region_mask: Array, seed: VoxelIndex, outside_mask: Array, spacing_mm: Array) -> Array:
    if not (region_mask & outside_mask).any():
        return region_mask
    depth_mm = ndimage.distance_transform_edt(np.pad(region_mask, 1), spacing_mm)[1:-1, 1:-1, 1:-1]
    core_index = _find_local_maximum(np.where(outside_mask, 0, depth_mm), seed)
    levels_mm = np.unique(depth_mm[region_mask & (depth_mm <= depth_mm[core_index])])

    def is_disconnected(level_mm: float) -> bool:
        return not (get_component(depth_mm >= level_mm, core_index) & outside_mask).any()

    level_mm = levels_mm[min(bisect_left(levels_mm, True, key=is_disconnected), len(levels_mm) - 1)]
    eroded_mask = get_component((depth_mm >= level_mm) & ~outside_mask, core_index)
    dilated_mask = ndimage.distance_transform_edt(~eroded_mask, spacing_mm) <= level_mm + 1e-3
    return get_component(dilated_mask & region_mask, core_index)


def _find_local_maximum(values: Array, current_index: VoxelIndex) -> VoxelIndex:
    """Return the local maximum of `values` reached by steepest ascent from `current_index`."""
    while True:
        neighbourhood = tuple(slice(max(index - 1, 0), index + 2) for index in current_index)
        local_index = np.unravel_index(values[neighbourhood].argmax(), values[neighbourhood].shape)
        next_index = tuple(
            int(axis_slice.start + index) for axis_slice, index in zip(neighbourhood, local_index, strict=True)
        )
        if values[next_index] <= values[current_index]:
            return current_index
        current_index = next_index


def merge_overlapping_masks(masks: list[Array], likelihood: Array) -> list[Array]:
    """Merge `masks` until no pair overlaps by more than `MERGE_OVERLAP_FRACTION` of the smaller one.

    Each union is thresholded again at `PEAK_FRACTION` of its peak, so that a low-likelihood
    periphery cannot shift the centroid away from the lesion.
    """
    merged_regions: list[Array] = []
    pending_regions = [np.flatnonzero(mask) for mask in reversed(masks)]
    while pending_regions:
        region_indices = pending_regions.pop()
        region_mask = np.zeros(likelihood.size, bool)
        region_mask[region_indices] = True
        for merged_position, merged_indices in enumerate(merged_regions):
            if np.count_nonzero(region_mask[merged_indices]) > MERGE_OVERLAP_FRACTION * min(
                len(region_indices), len(merged_indices)
            ):
                union_indices = np.union1d(region_indices, merged_regions.pop(merged_position))
                values = likelihood.ravel()[union_indices]
                pending_regions.append(union_indices[values >= PEAK_FRACTION * values.max()])
                break
        else:
            merged_regions.append(region_indices)
    flat_indices = np.arange(likelihood.size).reshape(likelihood.shape)
    return [np.isin(flat_indices, region_indices, kind="table") for region_indices in merged_regions]
