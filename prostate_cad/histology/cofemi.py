"""COFEMI: mutual information between two 2-D images, each combined with a texture attribute.

Viswanath 2009, section 2.5, cites the method without parameters, so none here is from the paper.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.registration.mutual_information import (
    build_joint_histogram,
    compute_mutual_information,
    compute_pointwise_mi,
    quantize_values,
)
from prostate_cad.imaging.volume import Array

INTENSITY_BIN_COUNT = 6
ATTRIBUTE_BIN_COUNT = 3
"""The bin counts are small, because one gland slice has too few pixels to populate a larger joint histogram."""
_STD_SIGMA_PIXELS = 2.0
_CONTRAST_SIGMA_PIXELS = 6.0


def _compute_local_contrast(image: Array) -> Array:
    return np.asarray(image - ndimage.gaussian_filter(image, _CONTRAST_SIGMA_PIXELS))


def _compute_local_std(image: Array) -> Array:
    high_pass = image - ndimage.gaussian_filter(image, _STD_SIGMA_PIXELS)
    return np.asarray(np.sqrt(ndimage.gaussian_filter(high_pass**2, _STD_SIGMA_PIXELS)))


ATTRIBUTE_FILTERS: tuple[Callable[[Array], Array], ...] = (
    _compute_local_contrast,
    _compute_local_std,
    lambda image: ndimage.gaussian_gradient_magnitude(image, 1.0),
    lambda image: ndimage.gaussian_laplace(image, 1.5),
)
"""Rotation-invariant texture filters."""


@dataclass(frozen=True, eq=False)
class CombinedMutualInformation:
    """Mutual information between fixed-image samples and the interpolated moving image."""

    fixed_bins: Array
    """Flat histogram cell index of each sample, over the fixed image's attributes."""
    moving_bins: Array
    """Fractional bin indices, with axes (attribute, y, x)."""
    bin_counts: tuple[int, ...]

    @classmethod
    def from_images(
        cls, fixed_samples: list[Array], moving_images: list[Array], tissue_mask: Array
    ) -> "CombinedMutualInformation":
        """Build the metric from lists that each contain the intensity, then at most one attribute."""
        has_attribute = len(moving_images) > 1
        bin_counts = (INTENSITY_BIN_COUNT, ATTRIBUTE_BIN_COUNT) if has_attribute else (2 * INTENSITY_BIN_COUNT,)
        fractional_bins = [
            np.interp(image, np.quantile(image[tissue_mask], np.linspace(0, 1, 33)), np.linspace(0, n - 1, 33))
            for image, n in zip(moving_images, bin_counts, strict=True)
        ]
        return cls(_compute_cell_indices(fixed_samples, bin_counts), np.stack(fractional_bins), bin_counts)

    def evaluate(self, points_yx: Array) -> tuple[float, Array]:
        """Return the mutual information in nats and its gradient with respect to `points_yx`."""
        values, gradients = interpolate_bilinear(self.moving_bins, points_yx)
        point_count = len(points_yx)
        cells = np.zeros((1, point_count), int)
        # Row 0 is each cell's weight; row 1 + a is the weight's derivative with respect to attribute a.
        weights = np.ones((1 + len(self.bin_counts), 1, point_count))
        for attribute, (attribute_values, bin_count) in enumerate(zip(values, self.bin_counts, strict=True)):
            neighbour_bins, parzen_weights, parzen_derivatives = _compute_parzen_weights(attribute_values)
            factors = np.stack(
                [parzen_derivatives if row == attribute + 1 else parzen_weights for row in range(len(weights))]
            )
            cells = (cells[:, None] * (bin_count + 2) + neighbour_bins).reshape(-1, point_count)
            weights = (weights[:, :, None] * factors[:, None]).reshape(len(weights), -1, point_count)
        histogram = build_joint_histogram(self.fixed_bins, cells, weights[0])
        attribute_gradients = (compute_pointwise_mi(histogram)[self.fixed_bins, cells] * weights[1:]).sum(axis=1)
        point_gradients = np.einsum("an,and->nd", attribute_gradients, gradients) / point_count
        return float(compute_mutual_information(histogram)), point_gradients


def build_cofemi_metric(
    fixed: Array, sample_mask: Array, moving: Array, tissue_mask: Array, points_yx: Array
) -> CombinedMutualInformation:
    """Build the metric from the attribute pair with the highest combined MI at `points_yx`."""
    bin_counts = (INTENSITY_BIN_COUNT, ATTRIBUTE_BIN_COUNT)
    fixed_channel_sets = [
        [fixed[sample_mask], attribute_filter(fixed)[sample_mask]] for attribute_filter in ATTRIBUTE_FILTERS
    ]
    moving_channel_sets = [[moving, attribute_filter(moving)] for attribute_filter in ATTRIBUTE_FILTERS]
    fixed_cells = [_compute_cell_indices(channels, bin_counts) for channels in fixed_channel_sets]
    moving_cells = [
        _compute_cell_indices(list(interpolate_bilinear(np.stack(channels), points_yx)[0]), bin_counts)
        for channels in moving_channel_sets
    ]
    fixed_index, moving_index = max(
        product(range(len(ATTRIBUTE_FILTERS)), repeat=2),
        key=lambda pair: float(
            compute_mutual_information(build_joint_histogram(fixed_cells[pair[0]], moving_cells[pair[1]]))
        ),
    )
    return CombinedMutualInformation.from_images(
        fixed_channel_sets[fixed_index], moving_channel_sets[moving_index], tissue_mask
    )


def build_intensity_metric(
    fixed: Array, sample_mask: Array, moving: Array, tissue_mask: Array, points_yx: Array
) -> CombinedMutualInformation:
    """Build an intensity-only mutual information metric, the baseline for COFEMI."""
    return CombinedMutualInformation.from_images([fixed[sample_mask]], [moving], tissue_mask)


def interpolate_bilinear(images: Array, points_yx: Array) -> tuple[Array, Array]:
    """Return values by (image, point) and their analytic y and x gradients, clamped at edges."""
    max_index_yx = np.array(images.shape[1:]) - 1
    clamped_yx = np.clip(points_yx, 0, max_index_yx - 1e-6)
    corner_yx = clamped_yx.astype(int)
    fraction_y, fraction_x = (clamped_yx - corner_yx).T
    corner_index, width = corner_yx[:, 0] * images.shape[2] + corner_yx[:, 1], images.shape[2]
    flat_images = images.reshape(len(images), -1)
    a, b, c, d = (flat_images.take(corner_index + offset, axis=1) for offset in (0, 1, width, width + 1))
    upper_values, lower_values = a + (b - a) * fraction_x, c + (d - c) * fraction_x
    gradients = np.stack([lower_values - upper_values, (b - a) * (1 - fraction_y) + (d - c) * fraction_y], axis=-1)
    return upper_values + (lower_values - upper_values) * fraction_y, gradients * (clamped_yx == points_yx)


def _compute_cell_indices(attributes: list[Array], bin_counts: tuple[int, ...]) -> Array:
    bin_indices = tuple(quantize_values(values, n) for values, n in zip(attributes, bin_counts, strict=True))
    return np.asarray(np.ravel_multi_index(bin_indices, bin_counts))


def _compute_parzen_weights(values: Array) -> tuple[Array, Array, Array]:
    """Return three bin indices (offset by 1), B-spline weights and derivatives for each value."""
    nearest_bins = np.rint(values)
    offsets = values - nearest_bins
    parzen_weights = np.stack([(0.5 - offsets) ** 2 / 2, 0.75 - offsets**2, (0.5 + offsets) ** 2 / 2])
    parzen_derivatives = np.stack([offsets - 0.5, -2 * offsets, offsets + 0.5])
    return nearest_bins.astype(int) + np.arange(3)[:, None], parzen_weights, parzen_derivatives
