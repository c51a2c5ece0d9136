"""The statistical shape model: principal components of landmarks on the gland's surface.

The landmarks are the intersections of that surface with fixed rays from the centre of the gland's box.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from prostate_cad.detection.segmentation.mantra.box import fit_box
from prostate_cad.imaging.volume import Array, Grid, Volume
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE

LANDMARKS_PER_SIDE = 100
PRIOR_RADIUS_HALF_WIDTHS = 1.5
"""Radius of the peripheral-zone prior, in half-widths from the box centre."""
PRIOR_BINS_PER_AXIS = 25


def _build_ray_directions() -> Array:
    """Return a Fibonacci spiral on the left hemisphere, followed by its mirror image."""
    x = (np.arange(LANDMARKS_PER_SIDE) + 0.8) / (LANDMARKS_PER_SIDE + 0.3)
    angles = np.arange(LANDMARKS_PER_SIDE) * np.pi * (3 - np.sqrt(5))
    left_directions = np.column_stack([np.sqrt(1 - x**2) * np.sin(angles), np.sqrt(1 - x**2) * np.cos(angles), x])
    return np.vstack([left_directions, left_directions * (1, 1, -1)])


RAY_DIRECTIONS = _build_ray_directions()
TRIANGLES = ConvexHull(RAY_DIRECTIONS).simplices


@dataclass(frozen=True, eq=False)
class ShapeModel:
    mean_mm: Array
    """Mean landmark positions, relative to the gland centre."""
    modes_mm: Array
    """Principal components scaled to one standard deviation, with axes (mode, landmark, axis)."""
    mean_half_widths_mm: Array
    peripheral_prior: Array
    """Probability of the peripheral zone at each position in the box, given that the position is in the gland."""

    def scale_to_box(self, box: Array) -> Array:
        return np.asarray(box[0] + self.mean_mm * box[1] / self.mean_half_widths_mm)

    def fit_to_targets(self, targets_mm: Array, directions: Array, stds_mm: Array) -> Array:
        """Return the MAP landmarks, given `targets_mm` observed along `directions` with standard deviations `stds_mm`.

        The first two axes of all three arguments are (observation, landmark).
        """
        translation_modes = np.broadcast_to(100 * np.eye(3)[:, None], (3, *self.mean_mm.shape))
        modes = np.concatenate([translation_modes, self.modes_mm])
        design_matrix = (np.einsum("mla,sla->msl", modes, directions) / stds_mm).reshape(len(modes), -1)
        residuals = (((targets_mm - self.mean_mm) * directions).sum(axis=-1) / stds_mm).ravel()
        coefficients = np.linalg.solve(design_matrix @ design_matrix.T + np.eye(len(modes)), design_matrix @ residuals)
        return np.asarray(self.mean_mm + np.tensordot(coefficients, modes, 1))

    def label_zones(self, landmarks_mm: Array, grid: Grid) -> Volume:
        gland_mask = _rasterize_surface(landmarks_mm, grid)
        labels = np.zeros(grid.shape, np.uint8)
        if gland_mask.any():
            points = np.argwhere(gland_mask) * grid.spacing_mm
            indices = to_prior_indices(points, fit_box(points))
            prior = ndimage.map_coordinates(self.peripheral_prior, indices.T, order=1)
            labels[gland_mask] = np.where(prior > 0.5, PERIPHERAL_ZONE, TRANSITION_ZONE)
        return Volume(labels, grid)


def to_prior_indices(points_mm: Array, box: Array) -> Array:
    normalized_offsets = (points_mm - box[0]) / np.maximum(box[1], 1) / PRIOR_RADIUS_HALF_WIDTHS
    return np.asarray(np.clip((normalized_offsets + 1) / 2, 0, 1) * (PRIOR_BINS_PER_AXIS - 1))


def extract_landmarks(gland: Volume, box: Array) -> Array:
    """Return the landmarks at the integral of `gland` along each ray, which is robust to concavities."""
    step = 0.04
    rays = RAY_DIRECTIONS * box[1]
    points = box[0] + np.arange(step / 2, 1.8, step)[:, None, None] * rays
    indices_zyx = np.moveaxis(points / gland.grid.spacing_mm, -1, 0)
    mask_samples = ndimage.map_coordinates(
        gland.voxels.astype(np.uint8), indices_zyx, output=np.float32, order=1, mode="grid-constant"
    )
    return np.asarray(box[0] + step * mask_samples.sum(axis=0)[:, None] * rays)


def compute_normals(landmarks_mm: Array) -> Array:
    """Return the outward unit normal of each landmark: the area-weighted mean over its triangles."""
    first_vertices, second_vertices, third_vertices = np.moveaxis(landmarks_mm[TRIANGLES], 1, 0)
    orientation_signs = np.sign(np.linalg.det(RAY_DIRECTIONS[TRIANGLES]))[:, None]
    normals = np.zeros_like(landmarks_mm)
    triangle_normals = orientation_signs * np.cross(second_vertices - first_vertices, third_vertices - first_vertices)
    np.add.at(normals, TRIANGLES, triangle_normals[:, None])
    return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


def _rasterize_surface(landmarks_mm: Array, grid: Grid) -> Array:
    """Return the mask of the voxels inside a smooth surface through `landmarks_mm`."""
    centre, std = landmarks_mm.mean(axis=0), landmarks_mm.std(axis=0)
    corners = np.stack([landmarks_mm.min(axis=0) - 1, landmarks_mm.max(axis=0) + 1])
    min_index, max_index = np.clip(np.ceil(corners / grid.spacing_mm), 0, grid.shape).astype(int)
    bounding_slices = tuple(map(slice, min_index, max_index))
    voxel_offsets = (np.moveaxis(np.mgrid[bounding_slices], 0, -1) * grid.spacing_mm - centre) / std
    landmark_offsets = (landmarks_mm - centre) / std
    radii = np.linalg.norm(landmark_offsets, axis=1)
    # The radius is tabulated by polar angle and azimuth, so that each voxel needs one lookup.
    polar_angle, azimuth = np.radians(np.mgrid[0:181:2, -180:181:2])
    rays = np.stack(
        [np.cos(polar_angle), np.sin(polar_angle) * np.sin(azimuth), np.sin(polar_angle) * np.cos(azimuth)], axis=-1
    )
    kernel_weights = np.exp(60 * (rays @ (landmark_offsets.T / radii) - 1))
    radius_table = kernel_weights @ radii / kernel_weights.sum(axis=-1)
    z, y, x = np.moveaxis(voxel_offsets, -1, 0)
    rows = np.rint(np.degrees(np.arctan2(np.hypot(y, x), z)) / 2).astype(int)
    columns = np.rint(np.degrees(np.arctan2(y, x)) / 2 + 90).astype(int)
    gland_mask = np.zeros(grid.shape, bool)
    gland_mask[bounding_slices] = np.linalg.norm(voxel_offsets, axis=-1) <= radius_table[rows, columns]
    return gland_mask
