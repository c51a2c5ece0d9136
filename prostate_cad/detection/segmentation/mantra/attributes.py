"""MANTRA's attribute images, which are independent of the intensity scale and the coil profile."""

from dataclasses import dataclass

import numba
import numpy as np
from scipy import ndimage

from prostate_cad.imaging.volume import Array, Volume

FINE_SPACING_MM = np.array([3.0, 1.0, 1.0])
COARSE_SPACING_MM = np.array([3.0, 2.0, 2.0])
CONTRAST_SIGMA_MM = 12.0
TEXTURE_SIGMA_MM = 1.5
CONTEXT_SIGMA_MM = np.array([2.0, 2.5, 2.5])
EDGE_DIRECTION_COUNT = 8


@dataclass(frozen=True, eq=False)
class AttributeImage:
    values: Array
    """Attribute values, with axes (z, y, x, attribute)."""
    spacing_mm: Array

    @property
    def extent_mm(self) -> Array:
        return np.asarray((np.array(self.values.shape[:3]) - 1) * self.spacing_mm)

    def sample_points(self, points_mm: Array) -> Array:
        """Interpolate all attributes at `points_mm`, with edge padding. The last axis is the attribute."""
        indices = (points_mm / self.spacing_mm).reshape(-1, 3)
        return np.asarray(_interpolate_trilinear(self.values, indices)).reshape(*points_mm.shape[:-1], -1)

    def contains(self, points_mm: Array) -> Array:
        half_extent_mm = (self.extent_mm + self.spacing_mm) / 2
        return np.asarray((np.abs(points_mm - self.extent_mm / 2) <= half_extent_mm).all(axis=-1))


def compute_boundary_attributes(t2: Volume) -> AttributeImage:
    """Compute intensity, local standard deviation and edge strength, for the texture models."""
    image = _normalize_contrast(t2)
    sigma = (0, TEXTURE_SIGMA_MM, TEXTURE_SIGMA_MM)
    local_mean = ndimage.gaussian_filter(image, sigma)
    local_std = np.sqrt(ndimage.gaussian_filter((image - local_mean) ** 2, sigma))
    edge_strength = ndimage.gaussian_gradient_magnitude(image, 1.0, axes=(1, 2))
    # The factor gives the three attributes a similar range at the gland boundary.
    return AttributeImage(np.stack([image, 5 * local_std, 5 * edge_strength], axis=-1), FINE_SPACING_MM)


def compute_context_attributes(boundary_attributes: AttributeImage) -> AttributeImage:
    """Compute the box finder's smoothed intensity, texture and directional edges, each about 0 in typical tissue."""
    image = boundary_attributes.values[..., 0]
    gradient_z, gradient_y, gradient_x = np.gradient(ndimage.gaussian_filter(image, (0, 0.7, 0.7)))
    angles = np.arange(EDGE_DIRECTION_COUNT) * 2 * np.pi / EDGE_DIRECTION_COUNT
    magnitude = np.hypot(gradient_y, gradient_x) + 1e-6
    cosines = [np.maximum(gradient_y * np.sin(angle) + gradient_x * np.cos(angle), 0) / magnitude for angle in angles]
    directional_edges = [2 * np.sqrt(magnitude) * cosine**4 - 0.2 for cosine in cosines]
    channels = [image / 2, boundary_attributes.values[..., 1] / 5 - 0.3, np.abs(gradient_z) - 0.4, *directional_edges]
    strides = (COARSE_SPACING_MM / FINE_SPACING_MM).astype(int)
    blurred_channels = ndimage.gaussian_filter(
        np.stack(channels, axis=-1, dtype=np.float32), (*CONTEXT_SIGMA_MM / FINE_SPACING_MM, 0)
    )
    return AttributeImage(blurred_channels[:: strides[0], :: strides[1], :: strides[2]].copy(), COARSE_SPACING_MM)


def _normalize_contrast(t2: Volume) -> Array:
    """Resample `t2` to `FINE_SPACING_MM` and convert it to local z-scores."""
    spacing_mm = t2.grid.spacing_mm
    sigma_mm = np.sqrt(np.maximum(FINE_SPACING_MM**2 - spacing_mm**2, 0)) / 2
    smoothed_voxels = ndimage.gaussian_filter(
        np.nan_to_num(t2.voxels.astype(np.float32), posinf=0, neginf=0), sigma_mm / spacing_mm
    )
    shape = ((np.array(t2.grid.shape) - 1) * spacing_mm / FINE_SPACING_MM + 1.499).astype(int)
    image = ndimage.affine_transform(
        smoothed_voxels, FINE_SPACING_MM / spacing_mm, output_shape=tuple(shape), order=1, mode="nearest"
    )
    sigma = CONTRAST_SIGMA_MM / FINE_SPACING_MM
    centred_image = image - ndimage.gaussian_filter(image, sigma, truncate=2.5)
    variance = ndimage.gaussian_filter(centred_image**2, sigma, truncate=2.5)
    # The floor prevents the noise in air from being amplified to tissue contrast.
    return np.asarray(centred_image / np.sqrt(variance + 0.01 * variance.mean() + 1e-12), np.float32)


@numba.njit(cache=True, fastmath=True)  # type: ignore[untyped-decorator]
def _interpolate_trilinear(values: Array, indices: Array) -> Array:
    """Interpolate all attributes in one pass, which is several times faster than SciPy."""
    depth, height, width, attribute_count = values.shape
    samples = np.zeros((len(indices), attribute_count), np.float32)
    for point_index in range(len(indices)):
        z = min(max(indices[point_index, 0], 0.0), depth - 1.0)
        y = min(max(indices[point_index, 1], 0.0), height - 1.0)
        x = min(max(indices[point_index, 2], 0.0), width - 1.0)
        for k in range(int(z), min(int(z) + 2, depth)):
            for j in range(int(y), min(int(y) + 2, height)):
                for i in range(int(x), min(int(x) + 2, width)):
                    weight = np.float32((1 - abs(z - k)) * (1 - abs(y - j)) * (1 - abs(x - i)))
                    for attribute_index in range(attribute_count):
                        samples[point_index, attribute_index] += weight * values[k, j, i, attribute_index]
    return samples
