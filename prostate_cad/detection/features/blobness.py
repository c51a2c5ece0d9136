"""The dot-enhancement filter of Li 2003, over the scales of Litjens 2014 (II-D5)."""

import numpy as np

from prostate_cad.detection.features.gaussian import FULL_BOX, SCALES_MM, ScaleSpace
from prostate_cad.imaging.volume import Array, Box, Volume


def compute_blobness(image: Volume, box: Box = FULL_BOX, *, is_dark: bool = False) -> Array:
    """Return the maximum response over scales; 0 for lines, planes and blobs of the opposite polarity."""
    # Subtract the mean, so that rounding errors of large intensities do not appear as curvature.
    voxels = image.voxels - np.float32(image.voxels.mean())
    image = image.with_voxels(-voxels if is_dark else voxels)
    responses = [_compute_dot_response(ScaleSpace(image, sigma_mm, box)) for sigma_mm in SCALES_MM]
    return np.asarray(np.max(responses, axis=0))


def _compute_dot_response(scale_space: ScaleSpace) -> Array:
    """Return the smallest curvature squared over the largest, where the Hessian is negative definite."""
    zz, yy, xx, zy, zx, yx = (scale_space.compute_derivative(axes) for axes in ["zz", "yy", "xx", "zy", "zx", "yx"])
    # Sylvester's criterion selects the few voxels that need an eigendecomposition.
    minor = zz * yy - zy**2
    determinant = xx * minor - zz * yx**2 - yy * zx**2 + 2 * zy * zx * yx
    concave_mask = (zz < 0) & (minor > 0) & (determinant < 0)
    hessians = np.column_stack([component[concave_mask] for component in (zz, zy, zx, zy, yy, yx, zx, yx, xx)])
    max_curvature, _, min_curvature = -np.linalg.eigvalsh(hessians.reshape(-1, 3, 3)).T
    response = np.zeros(concave_mask.shape, np.float32)
    response[concave_mask] = min_curvature**2 / max_curvature
    return response
