"""Input of the gland networks: a T2 patch, resampled to their spacing and locally normalized."""

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.imaging.separable_filters import apply_along_axes, blur_voxels
from prostate_cad.imaging.volume import Array, Grid, Volume

LOCALIZATION_PIXEL_MM = 2.5
SEGMENTATION_PIXEL_MM = 1.0
SLICE_SPACING_MM = 3.2
"""Slices are split or merged by the integer factor whose result is nearest to this spacing."""
WIDTH_MULTIPLE = 16
"""The networks downsample each slice by 2 four times."""
SEGMENTATION_MARGIN_MM = np.array([8.0, 10.0, 10.0])

# Large enough to preserve the contrast between zones, small enough to follow the coil profile.
_LOCAL_MEAN_SIGMA_MM = (15.0, 20.0, 20.0)
_MAX_INTENSITY_RATIO = 4.0


def regrid_volume(volume: Volume, grid: Grid) -> Volume:
    """Resample `volume` to `grid` (same axes), averaging where `grid` is coarser, with 0 outside `volume`."""
    origin_zyx = volume.grid.to_index_zyx(grid.origin_lps)
    steps = grid.spacing_mm / volume.grid.spacing_mm
    matrices, box = [], []
    for start, step, source_size, target_size in zip(origin_zyx, steps, volume.grid.shape, grid.shape, strict=True):
        sample_positions = start + step * np.arange(target_size)[:, None]
        weights = np.maximum(1 - np.abs(sample_positions - np.arange(source_size)) / max(step, 1), 0)
        weights *= (np.abs(sample_positions - (source_size - 1) / 2) < source_size / 2 + 1e-3) & (weights > 1e-4)
        source_indices = np.flatnonzero(weights.any(axis=0))
        box.append(slice(source_indices[0], source_indices[-1] + 1) if source_indices.size else slice(1))
        matrices.append(weights[:, box[-1]] / np.maximum(weights.sum(axis=1, keepdims=True), 1e-6))
    return Volume(apply_along_axes(volume.voxels[tuple(box)], matrices), grid)


def normalize_magnitude(t2: Volume) -> Volume:
    """Return `t2` with finite, non-negative values and a mean of 1, independent of the stored scale."""
    voxels = t2.voxels.astype(np.float32)
    voxels[~np.isfinite(voxels)] = 0
    if voxels.min() < 0:
        voxels = np.maximum(voxels - min(float(np.percentile(voxels[:, ::3, ::3], 1)), 0), 0)
    voxels /= voxels.mean(dtype=np.float64) or 1
    return t2.with_voxels(voxels)


def get_slice_step_mm(grid: Grid) -> float:
    ratio = float(grid.spacing_mm[0]) / SLICE_SPACING_MM
    factor = int(np.sqrt(max(ratio, 1 / ratio) ** 2 + 0.25) + 0.5)
    return float(grid.spacing_mm[0]) * (1 / factor if ratio > 1 else factor)


def compute_patch_shape(extent_mm: ArrayLike, spacing_mm: ArrayLike, multiple: int = WIDTH_MULTIPLE) -> tuple[int, ...]:
    """Return the smallest shape that covers `extent_mm` and whose in-plane sizes are divisible by `multiple`."""
    multiples = np.array([1, multiple, multiple])
    block_counts = np.ceil(np.asarray(extent_mm) / np.asarray(spacing_mm) / multiples - 1e-3)
    return tuple(int(size) for size in np.maximum(block_counts, 1) * multiples)


def build_patch_grid(
    grid: Grid, centre_lps: Array, extent_mm: ArrayLike, pixel_mm: float, multiple: int = WIDTH_MULTIPLE
) -> Grid:
    """Return a patch grid whose slices coincide with those of `grid`, to avoid interpolation blur."""
    spacing_mm = (get_slice_step_mm(grid), pixel_mm, pixel_mm)
    patch_grid = grid.with_spacing(spacing_mm, compute_patch_shape(extent_mm, spacing_mm, multiple), centre_lps)
    first_slice_index = grid.to_index_zyx(patch_grid.origin_lps)[0]
    shift_lps = (np.floor(first_slice_index + 0.501) - first_slice_index) * grid.steps_lps[0]
    return Grid(patch_grid.shape, patch_grid.origin_lps + shift_lps, patch_grid.steps_lps)


def compute_local_contrast(patch: Array, pixel_mm: float) -> Array:
    """Return two channels: the log ratio of intensity to its local mean, and the valid mask.

    Neither depends on the intensity scale, or on voxels outside `patch`.
    """
    valid_mask = (patch > 0).astype(np.float32)
    sigma_voxels = np.divide(_LOCAL_MEAN_SIGMA_MM, (SLICE_SPACING_MM, pixel_mm, pixel_mm))
    signal, weight = blur_voxels(np.stack([patch, valid_mask]), sigma_voxels)
    # The floor prevents the noise in air from being amplified to tissue contrast.
    noise_floor = 0.05 * patch.sum() / max(valid_mask.sum(), 1) + 1e-12
    ratio = patch / (signal / np.maximum(weight, 1e-6) + noise_floor)
    log_contrast = 2.5 * np.log((np.minimum(ratio, _MAX_INTENSITY_RATIO) + 0.5) / 1.4)
    return np.stack([log_contrast * valid_mask, valid_mask]).astype(np.float32)
