"""Checks that a T2 contains a prostate, and covers enough of the gland."""

import numpy as np

from prostate_cad.detection.segmentation.network import GlandSegmentation
from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Volume

_MIN_CONFIDENCE = 0.7
_WARN_CONFIDENCE = 0.88
_MIN_AGREEMENT = 0.75
_WARN_AGREEMENT = 0.9
_MIN_NETWORK_DICE = 0.5
_MIN_VOLUME_ML = 6.0
_TYPICAL_VOLUME_RANGE_ML = (12.0, 250.0)
_MAX_OUTSIDE_FRACTION = 0.12
"""The 20% limit for missing gland volume, minus 1.5 standard deviations of the `outside_fraction` estimate."""
_WARN_OUTSIDE_FRACTION = 0.05
_MIN_EDGE_CONTACT_MM2 = 30.0
_MAX_SLICE_SPACING_MM = 5.1
_MAX_PIXEL_SPACING_MM = 1.3
_EDGE_NAMES = (("lowest slice", "highest slice"), ("front edge", "back edge"), ("right edge", "left edge"))


def check_anatomy(segmentation: GlandSegmentation, t2: Volume) -> tuple[str, ...]:
    """Return warnings about the gland in the canonical `t2`. Raise `NotAnalysableError` if it is unusable."""
    gland_mask = segmentation.zones.voxels > 0
    volume_ml = np.count_nonzero(gland_mask) * t2.grid.voxel_ml
    if segmentation.confidence >= _MIN_CONFIDENCE and segmentation.outside_fraction >= _MAX_OUTSIDE_FRACTION:
        raise NotAnalysableError(
            f"About {segmentation.outside_fraction:.0%} of the gland lies outside the T2's field of view. "
            "Check that every slice was sent."
        )
    if segmentation.confidence < _MIN_CONFIDENCE or volume_ml < _MIN_VOLUME_ML:
        raise NotAnalysableError(
            "No prostate was found in the T2. It may show other anatomy, have most of the gland "
            "outside its field of view, or have incorrect orientation metadata."
        )
    if segmentation.agreement < _MIN_AGREEMENT:
        raise NotAnalysableError(
            "The prostate could not be segmented reliably in the T2: the ensemble agreement is "
            f"{segmentation.agreement:.2f}, and at least {_MIN_AGREEMENT} is required."
        )

    warnings = []  # These texts are part of the stored result.
    is_truncated = segmentation.outside_fraction >= _WARN_OUTSIDE_FRACTION
    if (edges := _find_touched_edges(segmentation.zones)) or is_truncated:
        fraction_text = f"about {segmentation.outside_fraction:.0%}" if is_truncated else "a little"
        warnings.append(
            f"The gland touches the T2's {' and '.join(edges) or 'edge'}: {fraction_text} of it may lie "
            "outside the field of view."
        )
    if segmentation.confidence < _WARN_CONFIDENCE or segmentation.agreement < _WARN_AGREEMENT:
        warnings.append("The gland looks unusual, and its outline is uncertain. Check the outline.")
    if not _TYPICAL_VOLUME_RANGE_ML[0] <= volume_ml <= _TYPICAL_VOLUME_RANGE_ML[1]:
        warnings.append(f"A gland of {volume_ml:.0f} mL is unusual. Check the outline.")
    slice_mm, *pixel_mm = t2.grid.spacing_mm
    if slice_mm > _MAX_SLICE_SPACING_MM or max(pixel_mm) > _MAX_PIXEL_SPACING_MM:
        warnings.append(f"The T2 is coarse, with pixels of {max(pixel_mm):.1f} mm and slices {slice_mm:.1f} mm apart.")
    return tuple(warnings)


def check_gland_overlap(zones: Volume, segmentation: GlandSegmentation, method: str) -> None:
    """Raise `NotAnalysableError` if `zones` and the network's `segmentation` overlap too little.

    The atlas and MANTRA always output a gland, even if the image contains none.
    """
    if (dice := compute_dice(zones.voxels > 0, segmentation.zones.voxels > 0)) < _MIN_NETWORK_DICE:
        raise NotAnalysableError(
            f"The {method} method's segmentation does not match the gland network's: "
            f"the Dice is {dice:.2f}, and at least {_MIN_NETWORK_DICE} is required."
        )


def _find_touched_edges(zones: Volume) -> list[str]:
    face_areas_mm2 = 1000 * zones.grid.voxel_ml / zones.grid.spacing_mm
    return [
        name
        for axis, names in enumerate(_EDGE_NAMES)
        for end_index, name in zip((0, -1), names, strict=True)
        if np.count_nonzero(zones.voxels.take(end_index, axis)) * face_areas_mm2[axis] >= _MIN_EDGE_CONTACT_MM2
    ]
