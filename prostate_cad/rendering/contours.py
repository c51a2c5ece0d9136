"""Contours of a mask within one slice."""

import numpy as np
from skimage.measure import find_contours

from prostate_cad.imaging.volume import Array


def find_contours_yx(mask: Array) -> list[Array]:
    """Return closed polygons midway between inside and outside pixels, with no repeated point."""
    y_indices, x_indices = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not y_indices.size:
        return []
    # Zero padding closes contours that touch the image edge.
    patch = np.pad(mask[y_indices[0] : y_indices[-1] + 1, x_indices[0] : x_indices[-1] + 1], 1)
    corner = np.array([y_indices[0], x_indices[0]]) - 1
    return [points[:-1] + corner for points in find_contours(patch, 0.5, fully_connected="high")]


def smooth_contour(contour: Array) -> Array:
    """Smooth the staircase artefacts of `contour`, for display only."""
    for _ in range(min(4, len(contour) // 12)):
        contour = (np.roll(contour, 1, axis=0) + 2 * contour + np.roll(contour, -1, axis=0)) / 4
    return contour
