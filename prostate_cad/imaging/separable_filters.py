"""Separable linear filters, computed as one matrix product per axis."""

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.imaging.volume import Array


def apply_along_axes(voxels: Array, matrices: list[Array]) -> Array:
    """Apply one matrix along each of the last three axes."""
    matrix_z, matrix_y, matrix_x = (matrix.astype(np.float32) for matrix in matrices)
    planes = matrix_y @ (np.ascontiguousarray(voxels, np.float32) @ matrix_x.T)
    result = matrix_z @ planes.reshape(*planes.shape[:-2], -1)
    return np.asarray(result.reshape(*result.shape[:-1], *planes.shape[-2:]))


def blur_voxels(voxels: Array, sigma_voxels: ArrayLike) -> Array:
    """Blur the last three axes with a Gaussian, at a cost independent of `sigma_voxels`."""
    matrices = []
    for size, sigma in zip(voxels.shape[-3:], np.broadcast_to(sigma_voxels, 3), strict=True):
        offsets = (np.arange(size)[:, None] - np.arange(size)) / max(sigma, 1e-3)
        weights = np.exp(-(offsets**2) / 2) * (np.abs(offsets) < 4)
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    return apply_along_axes(voxels, matrices)
