"""The texture models: for each landmark, principal components of the patches around it.

The border score of a position is the mutual information between its patch and the reconstruction of
that patch by the landmark's model.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prostate_cad.detection.segmentation.mantra.attributes import AttributeImage
from prostate_cad.detection.segmentation.mantra.shape import RAY_DIRECTIONS
from prostate_cad.imaging.volume import Array

STEP_MM = 1.25
PATCH_HALF_STEPS = 5
PATCH_LINE_OFFSETS_MM = np.array([(0, 0), (3, 0), (-3, 0), (0, 3), (0, -3)])
"""Tangential offsets of the five lines of a patch, which are parallel to the normal."""
MAX_COEFFICIENT_STD = 0.5
"""Coefficient limit in standard deviations. With a larger limit, non-border patches are reconstructed equally well."""
_VARIANCE_FLOOR = 1e-3


@dataclass(frozen=True, eq=False)
class TextureModel:
    means: Array
    """Mean patches, with axes (landmark, sample, attribute)."""
    modes: Array
    """Unit vectors, with axes (landmark, mode, sample x attribute)."""
    deviations: Array
    """Standard deviations, with axes (landmark, mode). The field name is a key in the model file."""

    def reconstruct_patches(self, patches: Array) -> Array:
        """Reconstruct `patches`, which has axes (landmark, position, sample, attribute)."""
        means = self.means[:, None]
        coefficients = (patches - means).reshape(*patches.shape[:2], -1) @ self.modes.swapaxes(1, 2)
        limit = MAX_COEFFICIENT_STD * self.deviations[:, None]
        variation = np.clip(coefficients, -limit, limit) @ self.modes
        return np.asarray(means + variation.reshape(patches.shape))

    def score_borders(self, patches: Array) -> Array:
        reconstructions = self.reconstruct_patches(patches)
        # Mutual information is invariant to sign, but an inverted patch must not match.
        positive_correlation_mask = (patches * reconstructions).sum(axis=(2, 3)) > 0
        return np.asarray(compute_combined_mi(patches, reconstructions) * positive_correlation_mask)


def sample_patches(image: AttributeImage, landmarks_mm: Array, normals: Array, step_count: int) -> Array:
    """Return zero-mean patches from `step_count` steps inside each landmark to as many outside."""
    reference_axes = np.where(np.abs(RAY_DIRECTIONS[:, :1]) < 0.8, (1, 0, 0), (0, 0, 1))
    tangents = np.cross(normals, reference_axes)
    tangents /= np.maximum(np.linalg.norm(tangents, axis=1, keepdims=True), 1e-6)
    tangent_offsets_mm = PATCH_LINE_OFFSETS_MM @ np.stack([tangents, np.cross(normals, tangents)], axis=1)
    radius_steps = PATCH_HALF_STEPS + step_count
    normal_offsets_mm = STEP_MM * np.arange(-radius_steps, radius_steps + 1)[:, None] * normals[:, None]
    lines = image.sample_points(
        landmarks_mm[:, None, None] + normal_offsets_mm[:, :, None] + tangent_offsets_mm[:, None]
    )
    windows = np.moveaxis(sliding_window_view(lines, 2 * PATCH_HALF_STEPS + 1, axis=1), -1, 2)
    patches = windows.reshape(len(lines), 2 * step_count + 1, -1, lines.shape[-1])
    return np.asarray(patches - patches.mean(axis=2, keepdims=True))


def compute_combined_mi(first_patch: Array, second_patch: Array) -> Array:
    """Return the combined mutual information in nats of two patches with last axes (sample, attribute).

    A patch has too few samples for a six-dimensional histogram, so the samples are modelled as Gaussian.
    """
    attribute_count = first_patch.shape[-1]
    joint_samples = np.concatenate([first_patch, second_patch], axis=-1, dtype=float)
    joint_samples -= joint_samples.mean(axis=-2, keepdims=True)
    scatter = joint_samples.swapaxes(-1, -2) @ joint_samples + _VARIANCE_FLOOR * np.eye(joint_samples.shape[-1])
    first_log_det, second_log_det, joint_log_det = (
        np.linalg.slogdet(scatter[..., block, block])[1]
        for block in (slice(attribute_count), slice(attribute_count, None), slice(None))
    )
    return np.asarray((first_log_det + second_log_det - joint_log_det) / 2)
