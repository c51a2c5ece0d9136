"""Affine T2-to-DCE registration by mutual information: step 3 of Viswanath 2009, section 2.5."""

import numpy as np
from scipy import ndimage, optimize

from prostate_cad.imaging.registration.mutual_information import (
    build_joint_histogram,
    compute_mutual_information,
    quantize_values,
)
from prostate_cad.imaging.volume import Array, Grid, Volume

GLAND_MARGIN_MM = 12.0
BIN_COUNT = 8
SAMPLE_COUNT = 8_000
_HIGH_PASS_SIGMA_MM = 4.0
# T2 and DCE have low mutual information, so an unregularized transform would fit noise.
STRETCH_COST_NATS = 3.0
"""Cost per squared unit of stretch or shear."""
ROTATION_COST_NATS = 0.3
SHIFT_COST_NATS_PER_MM2 = 0.001


def align_to_t2(frame: Volume, t2: Volume, gland: Volume) -> Grid:
    """Return the grid of the DCE `frame` registered to `t2`, sampling in and near `gland`.

    Resampling `t2` on that grid aligns it with the frame's voxels. The initial alignment must be
    accurate to within a few millimetres.
    """
    indices = _sample_indices(gland.resample(frame.grid, nearest=True))
    positions = frame.grid.to_position_lps(indices)
    is_in_t2 = t2.grid.contains(positions)
    frame_bins = quantize_values(
        ndimage.map_coordinates(_apply_high_pass(frame), indices[is_in_t2].T, order=1), BIN_COUNT
    )
    centre = positions[is_in_t2].mean(axis=0)
    offsets = positions[is_in_t2] - centre
    radius_mm = offsets.std()
    t2_bins = _compute_t2_bins(t2, frame.grid, positions[is_in_t2])

    def compute_cost(parameters_mm: Array) -> float:
        strain = parameters_mm[3:].reshape(3, 3) / radius_mm
        moved_indices = t2.grid.to_index_zyx(centre + parameters_mm[:3] + offsets + offsets @ strain)
        sample_bins = ndimage.map_coordinates(t2_bins, moved_indices.T, order=1, mode="nearest")
        # Splitting each sample between two bins makes the MI continuous in the parameters.
        lower_bins, upper_weights = np.divmod(sample_bins, 1)
        bins = lower_bins.astype(int) + np.arange(2)[:, None]
        histogram = build_joint_histogram(frame_bins, bins, np.stack([1 - upper_weights, upper_weights]))
        return _compute_motion_cost(parameters_mm[:3], strain) - float(compute_mutual_information(histogram))

    parameters_mm = optimize.minimize(
        compute_cost, np.zeros(12), method="L-BFGS-B", options={"eps": 0.02, "maxiter": 20, "ftol": 1e-5}
    ).x
    matrix = np.eye(3) + parameters_mm[3:].reshape(3, 3) / radius_mm
    origin = centre + parameters_mm[:3] + (frame.grid.origin_lps - centre) @ matrix
    return Grid(frame.grid.shape, origin, frame.grid.steps_lps @ matrix)


def _compute_motion_cost(shift_mm: Array, strain: Array) -> float:
    stretch, rotation = (strain + strain.T) / 2, (strain - strain.T) / 2
    return float(
        SHIFT_COST_NATS_PER_MM2 * (shift_mm**2).sum()
        + STRETCH_COST_NATS * (stretch**2).sum()
        + ROTATION_COST_NATS * (rotation**2).sum()
    )


def _sample_indices(gland: Volume) -> Array:
    """Sample indices near `gland`, jittered so that whole-voxel shifts are not favoured."""
    distance_mm = ndimage.distance_transform_edt(gland.voxels == 0, gland.grid.spacing_mm)
    rng = np.random.default_rng(0)
    indices = rng.choice(np.argwhere(distance_mm <= GLAND_MARGIN_MM), SAMPLE_COUNT)
    jittered_indices = indices + rng.uniform(-0.5, 0.5, indices.shape)
    return np.asarray(np.clip(jittered_indices, 0, np.array(gland.grid.shape) - 1))


def _compute_t2_bins(t2: Volume, coarse_grid: Grid, positions_lps: Array) -> Array:
    """Return `t2` at the resolution of `coarse_grid`, as fractional bin indices."""
    filtered_t2 = _apply_high_pass(smooth_for_grid(t2, coarse_grid))
    values = ndimage.map_coordinates(filtered_t2, t2.grid.to_index_zyx(positions_lps).T, order=0, mode="nearest")
    edges = np.quantile(values, np.linspace(0, 1, BIN_COUNT))
    return np.asarray(np.interp(filtered_t2, edges, np.arange(BIN_COUNT)))


def _apply_high_pass(image: Volume) -> Array:
    """Subtract the local mean, so that shading common to both images does not bias the fit."""
    local_mean = ndimage.gaussian_filter(image.voxels, _HIGH_PASS_SIGMA_MM / image.grid.spacing_mm, truncate=2)
    return np.asarray(image.voxels - local_mean)


def smooth_for_grid(image: Volume, coarse_grid: Grid) -> Volume:
    """Blur `image` so that resampling on `coarse_grid`, with parallel axes, does not alias."""
    ratio = coarse_grid.spacing_mm / image.grid.spacing_mm
    sigma = np.sqrt(np.maximum(ratio**2 - 1, 0) / 12)  # The variance of a box one voxel wide.
    return image.with_voxels(ndimage.gaussian_filter(image.voxels, sigma, output=np.float32))
