"""Conversion of the zone probabilities in a patch to labels on the T2 grid."""

import numpy as np
from scipy import ndimage

from prostate_cad.detection.segmentation.patches import regrid_volume
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE


def find_largest_regions(probability: Array, threshold: float, max_count: int) -> list[Array]:
    """Return masks of the connected components above `threshold`, by descending summed probability."""
    labels, _ = ndimage.label(probability > threshold)
    foreground_mask = labels > 0
    weights = np.bincount(labels[foreground_mask], probability[foreground_mask])[1:]
    return [labels == index + 1 for index in np.argsort(-weights)[:max_count]]


def build_zone_labels(probabilities: Array, gland: Volume, grid: Grid) -> Volume:
    """Return zone labels on `grid`. Interpolating probabilities instead of labels keeps the boundary smooth.

    `probabilities` has two channels: the peripheral zone and the rest of the gland. Voxels that are
    not in or adjacent to `gland` are discarded.
    """
    box = get_bounding_box(gland, gland.grid.spacing_mm * 2)
    cropped_gland = gland.crop(box)
    peripheral_probability, transition_probability = probabilities[0][box], probabilities[1][box]
    # Fill holes: a cyst or tumour with atypical intensity is still part of the gland.
    filled_mask = np.stack([ndimage.binary_fill_holes(slice_mask) for slice_mask in cropped_gland.voxels])
    gland_probability = (peripheral_probability + transition_probability) * ndimage.binary_dilation(filled_mask)
    gland_probability[filled_mask & ~cropped_gland.voxels] = 1
    corner_indices = grid.to_index_zyx(
        cropped_gland.grid.to_position_lps(np.outer((0, 1), np.subtract(cropped_gland.grid.shape, 1)))
    )
    target_box = tuple(
        slice(max(int(np.floor(min_index)), 0), max(int(np.ceil(max_index)) + 1, 0))
        for min_index, max_index in corner_indices.T
    )
    labels = np.zeros(grid.shape, np.uint8)
    if labels[target_box].size:
        fine_gland_probability, fine_zone_difference = (
            regrid_volume(cropped_gland.with_voxels(values), grid.crop(target_box)).voxels
            for values in (gland_probability, peripheral_probability - transition_probability)
        )
        zones = np.where(fine_zone_difference > 0, np.uint8(PERIPHERAL_ZONE), np.uint8(TRANSITION_ZONE))
        labels[target_box] = zones * (fine_gland_probability > 0.5)
    return Volume(labels, grid)
