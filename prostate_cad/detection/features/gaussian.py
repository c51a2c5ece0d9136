"""Gaussian derivatives, and the Gaussian texture bank of Litjens 2014 (II-D4)."""

import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Box, Volume

SCALES_MM = tuple(np.geomspace(2.0, 8.0, 5).tolist())
FULL_BOX: Box = (slice(None),) * 3
_DIFFERENCE_KERNELS = ([1.0], [-0.5, 0.0, 0.5], [1.0, -2.0, 1.0])


class ScaleSpace:
    """An image smoothed at one scale, with edge padding.

    Each filter is a small matrix, so the cost is independent of the kernel width and only `box` is
    computed. Derivatives are finite differences of the smoothed image: a sampled derivative kernel
    does not sum to zero across thick slices, and would respond to a constant.
    """

    def __init__(self, image: Volume, sigma_mm: float, box: Box = FULL_BOX, *, is_in_plane: bool = False) -> None:
        self._voxels = image.voxels.astype(np.float32, copy=False)
        sigmas = sigma_mm / image.grid.spacing_mm * (not is_in_plane, 1, 1)
        self._filters = [
            [matrix[axis_slice] for matrix in _build_filter_matrices(size, sigma)]
            for size, sigma, axis_slice in zip(image.grid.shape, sigmas, box, strict=True)
        ]

    def compute_derivative(self, axes: str) -> Array:
        """Return the derivative along `axes`, such as "xy", multiplied by sigma ** order for scale normalization."""
        z, y, x = (self._filters[axis_index][axes.count(axis)] for axis_index, axis in enumerate("zyx"))
        return np.tensordot(z, y @ self._voxels @ x.T, 1)


def _build_filter_matrices(size: int, sigma: float) -> list[Array]:
    """Return the Gaussian filter matrices for derivative orders 0, 1 and 2."""
    padded_identity = np.pad(np.eye(size), ((1, 1), (0, 0)), mode="edge")
    smoothing_matrix = ndimage.gaussian_filter(padded_identity, (sigma, 0), mode="nearest")
    return [
        (sigma**order * ndimage.correlate1d(smoothing_matrix, weights, axis=0)[1:-1]).astype(np.float32)
        for order, weights in enumerate(_DIFFERENCE_KERNELS)
    ]


def compute_texture_bank(t2: Volume, box: Box = FULL_BOX) -> dict[str, Array]:
    """Return the 30 in-plane derivatives up to second order."""
    features = {}
    for sigma_mm in SCALES_MM:
        scale_space = ScaleSpace(t2, sigma_mm, box, is_in_plane=True)
        for axes in ("", "x", "y", "xx", "xy", "yy"):
            features[f"t2_L{axes}_{sigma_mm:.1f}mm"] = scale_space.compute_derivative(axes)
    return features
