"""Ground-truth lesions of a case, derived from its mask and marks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box
from prostate_cad.training.cases import LabelledCase, Mark

MASK_HIT_RADIUS_MM = 5.0
MARK_HIT_RADIUS_MM = 10.0  # Litjens 2014, II-J-2.


@dataclass(frozen=True, eq=False)
class Lesion:
    mark_lps: Array
    voxels_lps: Array | None = None
    """Voxel centres, one per row. None for a lesion with only a mark."""


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The ground truth of one study, small enough to keep in memory for every case."""

    name: str
    patient: str
    is_significant: bool
    lesions: tuple[Lesion, ...] = ()
    """The significant lesions. Empty for a study with a grade but no mask or mark."""
    low_grade_lesions: tuple[Lesion, ...] = ()


def compute_distances_mm(positions_lps: Array, points_lps: Array) -> Array:
    """Return the distance from each of `positions_lps` to the nearest of `points_lps`."""
    return np.asarray(KDTree(points_lps.reshape(-1, 3)).query(positions_lps.reshape(-1, 3))[0])


def reference_of(case: LabelledCase) -> GroundTruth:
    """Return one lesion per connected mask component or, without a mask, per significant mark. Public API."""
    if case.significant is None:
        raise UserError(f"{case.name} has no grade, lesion mask or mark, so it cannot be scored.")
    mask = case.lesions
    if mask is not None and mask.voxels.any():
        lesions = [
            Lesion(_select_lesion_mark(voxels_lps, case.marks), voxels_lps) for voxels_lps in _find_components_lps(mask)
        ]
    elif case.significant:
        lesions = [Lesion(np.array(mark.position_lps)) for mark in case.marks if mark.is_significant]
    else:
        lesions = []
    low_grade_lesions = [
        Lesion(np.array(mark.position_lps))
        for mark in case.marks
        # In an ISUP 1 patient, any ungraded finding may be the cancer.
        if (case.isup if mark.isup is None else mark.isup) == 1
    ]
    return GroundTruth(case.name, case.patient, case.significant, tuple(lesions), tuple(low_grade_lesions))


def _find_components_lps(mask: Volume) -> list[Array]:
    mask = mask.crop(get_bounding_box(mask))
    component_labels, component_count = ndimage.label(mask.voxels, structure=np.ones((3, 3, 3)))
    return [mask.grid.to_position_lps(np.argwhere(component_labels == index + 1)) for index in range(component_count)]


def _select_lesion_mark(voxels_lps: Array, marks: Sequence[Mark]) -> Array:
    """Return the most central of the `marks` on a segmented lesion, or the centroid if no mark is on the lesion."""
    centroid_lps = voxels_lps.mean(axis=0)
    marks_lps = np.reshape([mark.position_lps for mark in marks], (-1, 3))
    nearby_marks_lps = marks_lps[compute_distances_mm(marks_lps, voxels_lps) <= MASK_HIT_RADIUS_MM]
    return np.asarray(
        nearby_marks_lps[compute_distances_mm(nearby_marks_lps, centroid_lps).argmin()]
        if len(nearby_marks_lps)
        else centroid_lps
    )
