"""The six in-plane texture features of Viswanath 2009, section 2.6.1, with edge padding."""

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array

GREY_LEVEL_COUNT = 128
SOBEL_KIRSCH_KERNEL = np.array([[1, 2, 1], [0, 0, 0], [-1, -2, -1]])
_WINDOW_OFFSETS = [(y, x) for y in range(3) for x in range(3)]
_NEIGHBOUR_PAIRS = [
    (first_index, second_index)
    for first_index, (y, x) in enumerate(_WINDOW_OFFSETS)
    for second_index, (second_y, second_x) in enumerate(_WINDOW_OFFSETS[:first_index])
    if abs(y - second_y) <= 1 and abs(x - second_x) <= 1
]
"""The 20 pairs of adjacent pixels in a 3 x 3 window, over all four directions."""


def compute_texture_features(intensities: Array) -> dict[str, Array]:
    """Compute the features of `intensities`, which has axes (z, y, x) and a nominal range of 0 to 1."""
    levels = np.clip(intensities * GREY_LEVEL_COUNT, 0, GREY_LEVEL_COUNT - 1).astype(np.uint8)
    return {
        "t2_deviation": _stack_window_shifts(intensities).std(axis=0),
        "t2_sobel_kirsch": ndimage.convolve(intensities, SOBEL_KIRSCH_KERNEL[None], mode="nearest"),
        **{f"haralick_{name}": values for name, values in compute_haralick_features(levels).items()},
    }


def compute_haralick_features(levels: Array) -> dict[str, Array]:
    """Compute features of each window's symmetric co-occurrence matrix, pooled over four directions.

    A sum over the matrix equals a mean over the pixel pairs, so the matrix is never built.
    """
    features_by_slice = [_compute_slice_haralick(slice_levels[None].astype(np.int16)) for slice_levels in levels]
    return {name: np.concatenate([features[name] for features in features_by_slice]) for name in features_by_slice[0]}


def _compute_slice_haralick(levels: Array) -> dict[str, Array]:
    first_levels, second_levels = _stack_window_shifts(levels)[np.transpose(_NEIGHBOUR_PAIRS)]
    cells = np.minimum(first_levels, second_levels) * GREY_LEVEL_COUNT + np.maximum(first_levels, second_levels)
    cell_counts = np.zeros(cells.shape, np.uint8)
    for cell in cells:
        cell_counts += cells == cell
    # A pair increments two cells, or one cell twice if it is on the diagonal.
    probabilities = (cell_counts << (first_levels == second_levels)) / np.float32(2 * len(_NEIGHBOUR_PAIRS))
    contrast = (first_levels - second_levels).astype(np.float32) ** 2
    sums = (first_levels + second_levels).astype(np.float32)
    # The variance of the sums and the mean contrast are 2 * (variance + covariance) and 2 * (variance - covariance).
    sum_variance, mean_contrast = sums.var(axis=0), contrast.mean(axis=0)
    constant_mask = sum_variance + mean_contrast == 0
    return {
        "average": sums.mean(axis=0) / 2,
        "entropy": -np.log(probabilities).mean(axis=0),
        "correlation": (sum_variance - mean_contrast + constant_mask) / (sum_variance + mean_contrast + constant_mask),
        "inverse_moment": (1 / (1 + contrast)).mean(axis=0),
    }


def _stack_window_shifts(image: Array) -> Array:
    """Return nine copies of `image`, one shifted by each offset of the window."""
    padded_image = np.pad(image, ((0, 0), (1, 1), (1, 1)), mode="edge")
    _, height, width = image.shape
    return np.stack([padded_image[:, y : y + height, x : x + width] for y, x in _WINDOW_OFFSETS])
