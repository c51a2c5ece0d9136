"""Affine and B-spline registration of two arrays by gradient ascent on a similarity measure.

A mapping assigns to each voxel of the fixed array a fractional (z, y, x) index in the moving array.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np

from prostate_cad.imaging.registration.mutual_information import compute_pointwise_mi, quantize_values
from prostate_cad.imaging.separable_filters import apply_along_axes, blur_voxels
from prostate_cad.imaging.volume import Array

SimilarityGradient = Callable[[Array], Array]
"""Function that maps the warped moving channels to the similarity's gradient with respect to each voxel value."""

_BIN_COUNT = 16
# Histograms are smoothed across blocks of this width, giving a neighbourhood of about 50 mm.
_BLOCK_MM = 22.0
_BLOCK_SIGMA = 0.7
_BIN_SIGMA = 1.0
_MOMENTUM = 0.6


@dataclass(frozen=True)
class RegistrationStage:
    knot_spacing_mm: float | None
    """Distance between B-spline control points; None for an affine stage."""
    iteration_count: int
    initial_step_mm: float


@numba.njit(cache=True, fastmath=True, nogil=True)  # type: ignore[untyped-decorator]
def _interpolate_channels(channels: Array, mapping: Array, result: Array) -> None:
    channel_count, depth, height, width = channels.shape
    for index in range(mapping.shape[1]):
        z = min(max(mapping[0, index], 0.0), depth - 1.001)
        y = min(max(mapping[1, index], 0.0), height - 1.001)
        x = min(max(mapping[2, index], 0.0), width - 1.001)
        k, j, i = int(z), int(y), int(x)
        z, y, x = z - k, y - j, x - i
        for channel in range(channel_count):
            value = 0.0
            for plane, plane_weight in ((k, 1 - z), (k + 1, z)):
                upper_row = channels[channel, plane, j, i] * (1 - x)
                upper_row += channels[channel, plane, j, i + 1] * x
                lower_row = channels[channel, plane, j + 1, i] * (1 - x)
                lower_row += channels[channel, plane, j + 1, i + 1] * x
                value += plane_weight * (upper_row + (lower_row - upper_row) * y)
            result[channel, index] = value


def warp_channels(channels: Array, mapping: Array) -> Array:
    """Interpolate each channel linearly at `mapping`, clamping indices to the array bounds."""
    result = np.empty((len(channels), mapping[0].size), np.float32)
    points = np.ascontiguousarray(mapping, np.float32).reshape(3, -1)
    _interpolate_channels(np.ascontiguousarray(channels, np.float32), points, result)
    return result.reshape(-1, *mapping.shape[1:])


def invert_mapping(mapping: Array, points: Array) -> Array:
    """Return the fixed indices that `mapping` maps to `points`, by damped fixed-point iteration."""
    displacement = mapping - np.indices(mapping.shape[1:], np.float32)
    estimate = points - displacement.mean(axis=(1, 2, 3), keepdims=True)
    for _ in range(8):
        estimate += 0.8 * (points - warp_channels(displacement, estimate) - estimate)
    return np.asarray(estimate)


def build_local_mi_gradient(fixed: Array, weight: Array, spacing_mm: Array) -> SimilarityGradient:
    """Return the gradient function of mutual information in overlapping neighbourhoods.

    The moving array has two channels: its values from 0 to 1, and its field-of-view mask.
    """
    sample_indices = np.flatnonzero(weight > 0.05)
    weights = weight.ravel()[sample_indices]
    block_counts = tuple(np.ceil(spacing_mm * fixed.shape / _BLOCK_MM).astype(int).tolist())
    positions = (np.transpose(np.unravel_index(sample_indices, fixed.shape)) + 0.5) / fixed.shape
    block_indices = np.ravel_multi_index(tuple((positions * block_counts).astype(int).T), block_counts)
    row_offsets = (block_indices * _BIN_COUNT + quantize_values(fixed.ravel()[sample_indices], _BIN_COUNT)) * _BIN_COUNT
    cell_count = int(np.prod(block_counts)) * _BIN_COUNT**2

    def compute_gradient(warped_channels: Array) -> Array:
        values, coverage = warped_channels.reshape(2, -1)[:, sample_indices]
        fractional_bins = np.clip(values, 0, 0.999) * (_BIN_COUNT - 1)
        lower_bins = fractional_bins.astype(np.intp)
        cells, upper_fraction = row_offsets + lower_bins, fractional_bins - lower_bins
        sample_weights = weights * (coverage > 0.99)
        histogram = np.bincount(cells, sample_weights * (1 - upper_fraction), cell_count)
        histogram += np.bincount(cells + 1, sample_weights * upper_fraction, cell_count)
        histogram = blur_voxels(histogram.reshape(-1, _BIN_COUNT, _BIN_COUNT), (0, _BIN_SIGMA, _BIN_SIGMA))
        histogram = blur_voxels(histogram.reshape(-1, _BIN_COUNT**2).T.reshape(-1, *block_counts), _BLOCK_SIGMA)
        histogram = histogram.reshape(_BIN_COUNT**2, -1).T.reshape(-1, _BIN_COUNT, _BIN_COUNT)
        pmi_differences = np.diff(compute_pointwise_mi(histogram + 1e-2).ravel())
        intensity_gradients = np.zeros((1, fixed.size), np.float32)
        intensity_gradients[0, sample_indices] = sample_weights * pmi_differences[cells]
        return intensity_gradients.reshape(1, *fixed.shape)

    return compute_gradient


def refine_mapping(
    compute_gradient: SimilarityGradient, moving: Array, mapping: Array, spacing_mm: Array, stage: RegistrationStage
) -> Array:
    """Refine `mapping` by gradient ascent with decaying steps. Both arrays have `spacing_mm`."""
    bases = [
        _build_basis(size, spacing, stage.knot_spacing_mm)
        for size, spacing in zip(mapping.shape[1:], spacing_mm, strict=True)
    ]
    spacing = spacing_mm.astype(np.float32)[:, None, None, None]
    velocity = np.float32(0)
    for iteration in range(stage.iteration_count):
        warped_channels = warp_channels(moving, mapping)
        intensity_gradients = compute_gradient(warped_channels)
        image_gradients = np.gradient(warped_channels[: len(intensity_gradients)], axis=(1, 2, 3))
        displacement_gradient = (
            np.stack([(intensity_gradients * image_gradient).sum(axis=0) for image_gradient in image_gradients])
            / spacing
        )
        coefficients = apply_along_axes(displacement_gradient, [basis.T for basis in bases])
        if stage.knot_spacing_mm is None:
            # Products of two coordinates are not affine.
            coefficients *= np.indices((2, 2, 2)).sum(axis=0) < 2
        velocity = _MOMENTUM * velocity + coefficients / (np.abs(coefficients).max() + 1e-12)
        step_mm = stage.initial_step_mm * (1 - iteration / stage.iteration_count) * (1 - _MOMENTUM)
        mapping = mapping + apply_along_axes(step_mm * velocity / spacing, bases)
    return mapping


def _build_basis(size: int, spacing_mm: float, knot_spacing_mm: float | None) -> Array:
    """Return the 1-D displacement basis, with one column per basis function."""
    if knot_spacing_mm is None:
        return np.stack([np.ones(size), np.linspace(-1.5, 1.5, size)], axis=1)
    positions = (np.arange(size) - (size - 1) / 2) * spacing_mm / knot_spacing_mm
    max_knot_index = np.ceil(positions[-1]) + 1
    distance = np.abs(positions[:, None] - np.arange(-max_knot_index, max_knot_index + 1))
    return np.asarray(np.maximum(2 - distance, 0) ** 3 / 6 - np.maximum(1 - distance, 0) ** 3 / 1.5)
