"""Statistical, local-contrast, symmetry and shape features of regions (Litjens 2014, II-G)."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box

LIKELIHOOD_FEATURE = "likelihood"
RIM_WIDTH_MM = 3.0
PERCENTILE_BY_MAP = {"adc": 25, "ktrans": 75, "kep": 75, "tau": 25, "late_wash": 25, LIKELIHOOD_FEATURE: 75}
"""Percentile per map, from the tail of its distribution that indicates cancer."""
RATIO_OFFSETS = {
    "b800": 0.01, "adc": 10.0, "ktrans": 0.05, "kep": 0.05, "tau": 1.0, "late_wash": 2.0,
    LIKELIHOOD_FEATURE: 0.01,
}  # fmt: skip
"""Offsets added before computing the ratio features of these maps, because some means can be <= 0."""


def compute_candidate_features(maps: Mapping[str, Array], gland: Volume, masks: Sequence[Array]) -> FeatureTable:
    """Return one row per mask. The grid must be canonical, and `maps` must include the likelihood."""
    feature_matrix = np.stack([values.ravel() for values in maps.values()], axis=1)
    gland_columns = get_bounding_box(gland)[2]
    rows = [
        _compute_statistics(list(maps), feature_matrix[mask.ravel()])
        | _compute_ratios("contrast", maps, mask, _build_rim_mask(mask, gland.grid))
        | _compute_ratios("symmetry", maps, mask, _mirror_mask(mask, gland_columns))
        | _compute_shape_features(gland.with_voxels(mask))
        for mask in masks
    ]
    return {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}


def _compute_statistics(feature_names: list[str], values: Array) -> dict[str, float]:
    row: dict[str, float] = {}
    for name, column, mean, std in zip(feature_names, values.T, values.mean(0), values.std(0), strict=True):
        row |= {f"{name}_mean": mean, f"{name}_std": std}
        if percentile := PERCENTILE_BY_MAP.get(name):
            row[f"{name}_p{percentile}"] = np.percentile(column, percentile)
    return row


def _compute_ratios(suffix: str, maps: Mapping[str, Array], mask: Array, reference_mask: Array) -> dict[str, float]:
    reference_mask = reference_mask if reference_mask.any() else mask
    return {
        f"{name}_{suffix}": (maps[name][mask].mean() + offset) / (maps[name][reference_mask].mean() + offset)
        for name, offset in RATIO_OFFSETS.items()
        if name in maps
    }


def _build_rim_mask(mask: Array, grid: Grid) -> Array:
    """Return the voxels outside `mask` that are within `RIM_WIDTH_MM` of it in the same slice."""
    box = get_bounding_box(Volume(mask, grid), (0, RIM_WIDTH_MM, RIM_WIDTH_MM))
    sampling_mm = (2 * RIM_WIDTH_MM, *grid.spacing_mm[1:])
    rim_mask = np.zeros_like(mask)
    rim_mask[box] = ndimage.distance_transform_edt(~mask[box], sampling_mm) <= RIM_WIDTH_MM + 1e-3
    return np.asarray(rim_mask & ~mask)


def _mirror_mask(mask: Array, gland_columns: slice) -> Array:
    """Reflect `mask` from left to right about the centre of `gland_columns`."""
    mirrored_columns = gland_columns.start + gland_columns.stop - 1 - np.arange(mask.shape[2])
    in_bounds_mask = (mirrored_columns >= 0) & (mirrored_columns < mask.shape[2])
    return np.asarray(mask[..., mirrored_columns.clip(0, mask.shape[2] - 1)] & in_bounds_mask)


def _compute_shape_features(mask: Volume) -> dict[str, float]:
    box_size_mm = mask.grid.spacing_mm * [axis_slice.stop - axis_slice.start for axis_slice in get_bounding_box(mask)]
    volume_mm3 = 1000 * np.count_nonzero(mask.voxels) * mask.grid.voxel_ml
    return {
        "volume_ml": volume_mm3 / 1000,
        # The paper's definition: 1 for a sphere, greater for any other shape.
        "sphericity": np.pi / 6 * box_size_mm.max() ** 3 / volume_mm3,
        "compactness": volume_mm3 / box_size_mm.prod(),
    }
