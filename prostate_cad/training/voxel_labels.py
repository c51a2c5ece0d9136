"""Ground-truth voxel labels derived from a case's lesion mask or marks."""

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Grid
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.metrics.lesions import MARK_HIT_RADIUS_MM, MASK_HIT_RADIUS_MM, compute_distances_mm

_MARK_RADIUS_MM = 5.0


def compute_voxel_labels(case: LabelledCase, grid: Grid) -> tuple[Array, Array]:
    """Return the cancer mask and the normal-tissue mask on `grid`. Voxels near a lesion are in neither."""
    empty_mask = np.zeros(grid.shape, bool)
    if not case.significant:
        return empty_mask, ~empty_mask
    lesions = case.lesions
    cancer_mask = empty_mask if lesions is None else lesions.resample(grid).voxels >= 0.5
    if cancer_mask.any():
        return cancer_mask, ndimage.distance_transform_edt(~cancer_mask, grid.spacing_mm) > MASK_HIT_RADIUS_MM
    marks_lps = np.array([mark.position_lps for mark in case.marks if mark.is_significant])
    if not len(marks_lps):
        return empty_mask, empty_mask
    distances_mm = compute_distances_mm(grid.to_position_lps(np.argwhere(~empty_mask)), marks_lps).reshape(grid.shape)
    # The margin is wider because a mark does not specify the lesion's extent.
    return distances_mm <= _MARK_RADIUS_MM, distances_mm > 2 * MARK_HIT_RADIUS_MM
