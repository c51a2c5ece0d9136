"""Augmentation of T2 patches, simulating variation in scanners and anatomy."""

import numpy as np
from numpy.random import Generator

from prostate_cad.detection.segmentation.patches import SLICE_SPACING_MM
from prostate_cad.imaging.separable_filters import apply_along_axes, blur_voxels
from prostate_cad.imaging.volume import Array


def generate_smooth_noise(rng: Generator, shape: tuple[int, ...], pixel_mm: float, scale_mm: float) -> Array:
    """Generate a random field with unit variance and a correlation length of about `scale_mm`."""
    matrices = []
    for size, spacing_mm in zip(shape, (SLICE_SPACING_MM, pixel_mm, pixel_mm), strict=True):
        positions = np.arange(size)[:, None] * min(spacing_mm / scale_mm, 1) + rng.random()
        offsets = positions - np.arange(int(positions.max()) + 2)
        weights = np.exp(-1.5 * offsets**2) * (np.abs(offsets) < 3)
        matrices.append(weights / np.linalg.norm(weights, axis=1, keepdims=True))
    knots = rng.standard_normal([matrix.shape[1] for matrix in matrices], np.float32)
    return apply_along_axes(knots, matrices)


def augment_intensity(rng: Generator, patch: Array, zones: Array, pixel_mm: float) -> Array:
    """Randomize contrast, coil profile, sharpness and noise. `zones` contains each zone's voxel fractions."""
    shape = patch.shape
    image = (patch / (patch.mean() + 1e-6) + 1e-3) ** float(np.exp(rng.normal(0, 0.2)))
    log_gain = rng.uniform(0, 0.35) * generate_smooth_noise(rng, shape, pixel_mm, rng.uniform(40, 100))
    if rng.random() < 0.4:
        log_gain += np.tensordot(rng.normal(0, 0.17, 2), zones, 1)
    if rng.random() < 0.25:
        # Tumours and inflammation darken parts of the gland, up to its capsule.
        lesion_noise = generate_smooth_noise(rng, shape, pixel_mm, rng.uniform(8, 20))
        log_gain -= rng.uniform(0.3, 0.9) * np.clip(2 * lesion_noise - 1.5, 0, 1) * zones.sum(axis=0)
    if rng.random() < 0.08 and zones.any():
        log_gain += _simulate_endorectal_gain(rng, zones.sum(axis=(0, 1)), pixel_mm)
    if rng.random() < 0.15:
        log_gain += rng.normal(0, 0.07, (shape[0], 1, 1))
    image = image * np.exp(log_gain, dtype=np.float32)
    if rng.random() < 0.3:
        sigma = rng.uniform(0.3, 1.1) / pixel_mm
        image = blur_voxels(image, (rng.uniform(0, 0.6), sigma, sigma))
    elif rng.random() < 0.3:
        image = image + rng.uniform(0, 1) * (image - blur_voxels(image, (0, 1, 1)))
    noise = rng.standard_normal(shape, np.float32) * float(image.mean() * rng.exponential(0.05))
    return np.asarray(np.abs(image + noise / pixel_mm) + 1e-4, np.float32)


def _simulate_endorectal_gain(rng: Generator, gland_projection: Array, pixel_mm: float) -> Array:
    """Return the log sensitivity of a coil immediately posterior to the gland."""
    rows, columns = np.nonzero(gland_projection)
    y, x = np.indices(gland_projection.shape)
    distance_mm = np.hypot((y - rows.max()) * pixel_mm - 10, (x - columns.mean()) * pixel_mm)
    return np.asarray(-rng.uniform(0.4, 1) * np.log1p((distance_mm / rng.uniform(15, 25)) ** 2))


def synthesize_background(rng: Generator, shape: tuple[int, ...], pixel_mm: float) -> Array:
    """Synthesize an image without a prostate: noise, or blobs and shells of random intensity."""

    def generate_noise(min_scale_mm: float, max_scale_mm: float) -> Array:
        scale_mm = np.exp(rng.uniform(np.log(min_scale_mm), np.log(max_scale_mm)))
        return generate_smooth_noise(rng, shape, pixel_mm, scale_mm)

    if rng.random() < 0.2:
        return np.asarray(np.abs(generate_noise(1, 15) + rng.uniform(0, 4)))
    image = np.full(shape, rng.uniform(0.1, 1), np.float32)
    for _ in range(rng.integers(3)):
        image[generate_noise(6, 50) > rng.uniform(0, 1.5)] = rng.uniform(0.05, 1.3)
    for _ in range(rng.integers(1, 6)):
        squared_distance = _generate_ellipsoid(rng, shape, pixel_mm, rng.uniform(8, 50), max_offset=0.4)
        image[squared_distance < 1] = rng.uniform(0.05, 1.3)
        image[squared_distance < rng.uniform(-0.5, 0.9)] = rng.uniform(0.05, 1.5)
    if rng.random() < 0.4:
        # Simulate a limb or a head: folded tissue surrounded by air.
        fold_mask = np.abs(generate_noise(4, 16)) < rng.uniform(0.1, 0.7)
        body_squared_distance = _generate_ellipsoid(rng, shape, pixel_mm, rng.uniform(25, 90), max_offset=0.15)
        image = (image + 0.3) * np.where(fold_mask, np.exp(rng.uniform(-0.8, 1)), 1)
        image[body_squared_distance > 1] = rng.uniform(0, 0.1)
    textured_image = image * np.exp(rng.uniform(0, 0.3) * generate_noise(1, 8))
    return blur_voxels(textured_image, (0, 0.5 / pixel_mm, 0.5 / pixel_mm))


def _generate_ellipsoid(
    rng: Generator, shape: tuple[int, ...], pixel_mm: float, radius_mm: float, max_offset: float
) -> Array:
    """Return the squared distance from a random ellipsoid's centre, scaled to 1 on its surface."""
    centre_zyx = (0.5 + rng.uniform(-max_offset, max_offset, 3)) * shape
    radii_zyx = radius_mm * rng.uniform(0.65, 1.4, 3) / (SLICE_SPACING_MM, pixel_mm, pixel_mm)
    indices = np.indices(shape, sparse=True)
    return np.asarray(sum(((i - c) / r) ** 2 for i, c, r in zip(indices, centre_zyx, radii_zyx, strict=True)))


def add_synthetic_gland(rng: Generator, background: Array, zones: Array, pixel_mm: float) -> Array:
    """Add a gland with a real shape and synthetic texture, so that the network is trained on shape as well."""
    peripheral_zone, transition_zone = zones
    texture = generate_smooth_noise(rng, background.shape, pixel_mm, rng.uniform(1.5, 7))
    base_intensity = background.mean() * rng.uniform(0.6, 1.5)
    gland_image = base_intensity * (
        transition_zone * np.exp(rng.uniform(0, 0.35) * texture)
        + peripheral_zone * rng.uniform(1.2, 2.4) * np.exp(rng.uniform(0, 0.15) * texture)
    )
    gland_fraction = peripheral_zone + transition_zone
    blurred_gland = blur_voxels(gland_fraction, (0, 1 / pixel_mm, 1 / pixel_mm))
    capsule_gain = 1 - rng.uniform(0, 0.6) * 4 * blurred_gland * (1 - blurred_gland)
    return np.asarray((gland_image + background * (1 - gland_fraction)) * capsule_gain)
