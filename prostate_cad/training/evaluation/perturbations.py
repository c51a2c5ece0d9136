"""T2 perturbations for testing a segmenter, independent of the training augmentation so that they share no bug."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from prostate_cad.detection.segmentation.patches import regrid_volume
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box

Perturbation = Callable[[Volume, Volume], tuple[Volume, Volume]]
"""A transform of a canonical T2 and the zones on its grid."""


def _make_voxel_perturbation(transform: Callable[[Array, Volume], Array]) -> Perturbation:
    return lambda t2, zones: (t2.with_voxels(transform(t2.voxels.astype(np.float32), zones)), zones)


def _add_rician_noise(voxels: Array, zones: Volume) -> Array:
    sigma = voxels[zones.voxels > 0].mean() / 5
    real_noise, imaginary_noise = np.random.default_rng(0).normal(0, sigma, (2, *voxels.shape))
    return np.asarray(np.hypot(voxels + real_noise, imaginary_noise))


def _apply_bias_field(voxels: Array, zones: Volume) -> Array:
    y, x = np.indices(voxels.shape[1:])
    _, row_spacing_mm, column_spacing_mm = zones.grid.spacing_mm
    return np.asarray(voxels * 2 ** ((0.8 * y * row_spacing_mm + 0.6 * x * column_spacing_mm) / 40))


def _make_spacing_perturbation(spacing_mm: tuple[float, float, float]) -> Perturbation:
    def apply_perturbation(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
        grid = t2.grid.with_spacing(spacing_mm)
        return regrid_volume(t2, grid), zones.resample(grid, nearest=True)

    return apply_perturbation


def _rotate_grid(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
    rotation = Rotation.from_rotvec((15, 0, 10), degrees=True).as_matrix()
    rotated_grid = Grid(t2.grid.shape, t2.grid.origin_lps, t2.grid.steps_lps @ rotation)
    grid = rotated_grid.with_spacing(rotated_grid.spacing_mm, rotated_grid.shape, t2.grid.centre_lps)
    return t2.resample(grid), zones.resample(grid, nearest=True)


def _make_scale_perturbation(gland_ml: float) -> Perturbation:
    def apply_perturbation(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
        scale_factor = (gland_ml / (np.count_nonzero(zones.voxels) * zones.grid.voxel_ml)) ** (1 / 3)
        grid = Grid(t2.grid.shape, t2.grid.origin_lps, t2.grid.steps_lps * scale_factor)
        return Volume(t2.voxels, grid), Volume(zones.voxels, grid)

    return apply_perturbation


def _add_asymmetric_padding(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
    _, row_count, column_count = t2.grid.shape
    padding = ((0, 0), (0, row_count // 2), (column_count, 0))
    voxels = np.pad(t2.voxels, padding)
    grid = Grid(voxels.shape, t2.grid.origin_lps, t2.grid.steps_lps)
    return Volume(voxels, grid), Volume(np.pad(zones.voxels, padding), grid)


def _crop_to_gland(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
    box = get_bounding_box(zones, (3, 8, 8))
    return t2.crop(box), zones.crop(box)


VALID_PERTURBATIONS: dict[str, Perturbation] = {  # To be tolerated. The keys are stable in `report.json`.
    "Noise of a fifth of the gland's signal": _make_voxel_perturbation(_add_rician_noise),
    "Brightness doubling every 40 mm": _make_voxel_perturbation(_apply_bias_field),
    "Gamma 0.5": _make_voxel_perturbation(lambda voxels, _: np.abs(voxels) ** 0.5),
    "Gamma 1.7": _make_voxel_perturbation(lambda voxels, _: np.abs(voxels) ** 1.7),
    "Pixels of 1.2 mm, slices of 5 mm": _make_spacing_perturbation((5, 1.2, 1.2)),
    "Voxels of 1 mm": _make_spacing_perturbation((1, 1, 1)),
    "Slices tilted by 15 and turned by 10 degrees": _rotate_grid,
    "Scaled to a gland of 15 mL": _make_scale_perturbation(15),
    "Scaled to a gland of 200 mL": _make_scale_perturbation(200),
    "Off centre in three times the area": _add_asymmetric_padding,
    "Cropped to 8 mm around the gland": _crop_to_gland,
}


def _make_crop_perturbation(rows_percent: slice, columns_percent: slice) -> Perturbation:
    """Return a perturbation that crops to the given ranges, in percent of the image size."""

    def apply_perturbation(t2: Volume, zones: Volume) -> tuple[Volume, Volume]:
        box = tuple(
            slice(size * range_percent.start // 100, size * range_percent.stop // 100)
            for size, range_percent in zip(t2.grid.shape, (slice(0, 100), rows_percent, columns_percent), strict=True)
        )
        return t2.crop(box), zones.crop(box)

    return apply_perturbation


def _generate_smooth_noise(voxels: Array, _: Volume) -> Array:
    noise = np.random.default_rng(int(voxels.sum())).normal(size=voxels.shape)
    return np.asarray(np.abs(ndimage.gaussian_filter(noise, (0.5, 4, 4))))


INVALID_PERTURBATIONS: dict[str, Perturbation] = {  # To be rejected. The keys are stable in `report.json`.
    "Only the hip": _make_crop_perturbation(slice(0, 100), slice(0, 30)),
    "Only the front of the pelvis": _make_crop_perturbation(slice(0, 28), slice(0, 100)),
    "Only the back of the pelvis": _make_crop_perturbation(slice(72, 100), slice(0, 100)),
    "Smooth noise": _make_voxel_perturbation(_generate_smooth_noise),
    "Turned by 180 degrees against its header": _make_voxel_perturbation(lambda voxels, _: voxels[:, ::-1, ::-1]),
}


def truncate_gland(t2: Volume, zones: Volume, axis: int, direction: int, fraction: float) -> tuple[Volume, float]:
    """Crop `t2` to remove about `fraction` of the gland; return the crop and the fraction actually removed."""
    slice_areas = np.moveaxis(zones.voxels > 0, axis, 0).sum(axis=(1, 2))[::direction]
    removed_fractions = np.cumsum(slice_areas) / slice_areas.sum()
    slice_count = int(np.abs(removed_fractions - fraction).argmin()) + 1
    box = [slice(None)] * 3
    box[axis] = slice(slice_count, None) if direction > 0 else slice(-slice_count)
    return t2.crop(tuple(box)), float(removed_fractions[slice_count - 1])
