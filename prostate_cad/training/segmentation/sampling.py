"""Sampling of training patches. Cases are cached on disk, so memory use is independent of their count."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from prostate_cad.detection.segmentation import patches
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.imaging.volume import Array, get_bounding_box
from prostate_cad.training.segmentation import augmentation, examples

_CACHED_PIXEL_RATIO = 0.75
"""Cached pixels are finer than the network's, so two interpolations blur as much as the single one at inference."""
_LOCALIZATION_SHAPE = (16, 64, 64)
_SYNTHETIC_GLAND_RATE = 0.06
_SYNTHETIC_NEGATIVE_RATE = {patches.LOCALIZATION_PIXEL_MM: 0.12, patches.SEGMENTATION_PIXEL_MM: 0.05}
_MISORIENTATION_RATE = {patches.LOCALIZATION_PIXEL_MM: 0.15, patches.SEGMENTATION_PIXEL_MM: 0.07}
"""The probability of a misoriented patch. A rotated pelvis is the only available negative with real MR texture."""
_TRUNCATION_RATE = 0.25
_MIN_VISIBLE_FRACTION = 0.25
"""Below this fraction of the gland in the field of view, the remainder cannot be inferred."""


@dataclass(frozen=True, eq=False)
class CachedCase:
    patient_key: str
    stem: Path
    """Common prefix of the cache files; the last path component is a digest of the T2 and the zones."""
    is_full_fov: bool
    slice_mm: float
    size_mm: Array
    gland_offset_mm: Array
    """Offset from the image centre to the centre of the gland's bounding box."""
    gland_extent_mm: Array

    def get_path(self, pixel_mm: float) -> Path:
        return self.stem.with_name(f"{self.stem.name}-{pixel_mm}.npy")


def cache_example(example: examples.TrainingExample, directory: Path) -> CachedCase:
    """Write the T2 and each zone's voxel fractions to `directory`, at each network's resolution."""
    t2, zones = examples.load_canonical_pair(example)
    t2 = patches.normalize_magnitude(t2)
    digest = hashlib.sha256(t2.voxels.tobytes() + zones.voxels.tobytes()).hexdigest()[:16]
    gland_grid = zones.grid.crop(get_bounding_box(zones))
    slice_mm = max(patches.get_slice_step_mm(t2.grid), float(t2.grid.spacing_mm[0]))
    case = CachedCase(
        hash_patient_id(example.patient),
        directory / digest,
        examples.has_full_fov(t2.grid),
        slice_mm,
        t2.grid.spacing_mm * t2.grid.shape,
        t2.grid.axes_lps @ (gland_grid.centre_lps - t2.grid.centre_lps),
        gland_grid.spacing_mm * gland_grid.shape,
    )
    channels = (t2, *examples.get_zone_masks(zones))
    for pixel_mm in (patches.LOCALIZATION_PIXEL_MM, patches.SEGMENTATION_PIXEL_MM):
        cached_pixel_mm = pixel_mm * _CACHED_PIXEL_RATIO
        shape = np.maximum(np.rint(case.size_mm / (slice_mm, cached_pixel_mm, cached_pixel_mm)), 1).astype(int)
        grid = t2.grid.with_spacing(case.size_mm / shape, tuple(shape.tolist()))
        image, *zone_fractions = (patches.regrid_volume(channel, grid).voxels for channel in channels)
        # Square-root encoding fits a T2 into one byte without visible quantization.
        image = np.sqrt(np.minimum(image / np.percentile(image, 99.9), 1))
        np.save(case.get_path(pixel_mm), np.rint(255 * np.stack([image, *zone_fractions])).astype(np.uint8))
    return case


@dataclass(frozen=True, eq=False)
class _PatchTransform:
    """Orientation and scale of a patch within a case."""

    case: CachedCase
    steps_mm: Array
    """Columns: the displacement in the case per patch voxel along z, y and x."""
    is_slice_aligned: bool
    is_misoriented: bool

    @property
    def gland_extent_voxels(self) -> Array:
        return np.asarray(self.case.gland_extent_mm / np.linalg.norm(self.steps_mm, axis=0))


def _sample_transform(rng: Generator, case: CachedCase, pixel_mm: float) -> _PatchTransform:
    is_slice_aligned = rng.random() < 0.6 and case.slice_mm < 4.6
    zoom = np.exp(np.clip(rng.normal(0, 0.13), -0.3, 0.3) + rng.normal(0, 0.06, 3))
    steps_mm = np.array([rng.uniform(2.5, 4.2), pixel_mm, pixel_mm]) * zoom
    angles_deg = rng.normal(0, (7, 4, 10))
    if is_slice_aligned:
        steps_mm[0], angles_deg[1:] = case.slice_mm, 0
    steps_mm[2] *= rng.choice((-1, 1))
    is_misoriented = rng.random() < _MISORIENTATION_RATE[pixel_mm]
    if is_misoriented:
        angles_deg = np.array([rng.uniform(70, 290), 0, 0])
    rotation = Rotation.from_rotvec(angles_deg, degrees=True).as_matrix()
    return _PatchTransform(case, rotation * steps_mm, is_slice_aligned, is_misoriented)


def _resample_patch(
    rng: Generator, transform: _PatchTransform, shape: tuple[int, ...], shift_mm: Array, pixel_mm: float
) -> tuple[Array, Array]:
    """Return the cached channels resampled on a slightly warped patch, and its field-of-view mask."""
    case = transform.case
    centre_mm = case.gland_offset_mm + shift_mm
    if transform.is_slice_aligned:
        start_slice_index = (centre_mm[0] + case.size_mm[0] / 2) / case.slice_mm - shape[0] / 2
        centre_mm[0] += (round(start_slice_index) - start_slice_index) * case.slice_mm
    offsets = np.indices(shape, np.float32).reshape(3, -1) - (np.array(shape, np.float32)[:, None] - 1) / 2
    positions = transform.steps_mm.astype(np.float32) @ offsets + centre_mm.astype(np.float32)[:, None]
    warp_mm = rng.uniform(0, 2.2)
    for axis in (1, 2):
        positions[axis] += warp_mm * augmentation.generate_smooth_noise(rng, shape, pixel_mm, 25).ravel()
    positions /= case.size_mm.astype(np.float32)[:, None] / 2
    cached_channels = torch.from_numpy(np.load(case.get_path(pixel_mm))).float()
    grid = torch.from_numpy(np.stack(list(positions[::-1]), axis=-1)).view(1, *shape, 3)
    channels = functional.grid_sample(cached_channels[None], grid, padding_mode="border", align_corners=False)
    return channels[0].numpy() / 255, np.reshape((np.abs(positions) <= 1).all(axis=0), shape)


def _truncate_fov(rng: Generator, fov_mask: Array) -> Array:
    """Return a copy of `fov_mask` with one to three random sides cropped."""
    fov_mask = fov_mask.copy()
    for axis in rng.choice(3, rng.integers(1, 4), p=(0.5, 0.25, 0.25)):
        planes = np.moveaxis(fov_mask, axis, 0)[:: rng.choice((-1, 1))]
        planes[: round(rng.uniform(0.1, 0.52) * len(planes))] = False
    return fov_mask


def _sample_patch(
    rng: Generator, transform: _PatchTransform, shape: tuple[int, ...], shift_mm: Array, pixel_mm: float
) -> tuple[Array, Array]:
    channels, fov_mask = _resample_patch(rng, transform, shape, shift_mm, pixel_mm)
    image, zones = channels[0] ** 2, channels[1:]
    # Where the gland touches the image edge, the labels beyond that edge are undefined.
    label_mask = fov_mask | (zones.sum(axis=0) < 0.01)
    category_draw = rng.random()
    if category_draw < _SYNTHETIC_GLAND_RATE + _SYNTHETIC_NEGATIVE_RATE[pixel_mm]:
        image = augmentation.synthesize_background(rng, shape, pixel_mm)
        if category_draw < _SYNTHETIC_GLAND_RATE:
            image = augmentation.add_synthetic_gland(rng, image, zones, pixel_mm)
        else:
            zones = np.zeros_like(zones)
        fov_mask = label_mask
    # Labels are not truncated, which trains the network to estimate the gland outside the FOV.
    if rng.random() < _TRUNCATION_RATE:
        fov_mask = _truncate_fov(rng, fov_mask)
    is_gland_visible = (zones * fov_mask).sum() > _MIN_VISIBLE_FRACTION * max(zones.sum(), 1)
    if not is_gland_visible:
        label_mask = fov_mask
    if transform.is_misoriented and zones.any():
        label_mask = label_mask & (zones.sum(axis=0) < 0.01)
    image = augmentation.augment_intensity(rng, image, zones, pixel_mm) * fov_mask
    class_fractions = np.stack([1 - zones.sum(axis=0), *zones]) * label_mask
    target = np.stack(
        [*class_fractions, np.full(shape, is_gland_visible and not transform.is_misoriented)], dtype=np.float32
    )
    return patches.compute_local_contrast(image, pixel_mm), target


def _sample_transforms(
    rng: Generator, cases: list[CachedCase], sample_count: int, full_fov_weight: float, pixel_mm: float
) -> list[_PatchTransform]:
    weights = np.array([full_fov_weight if case.is_full_fov else 1 for case in cases])
    case_indices = rng.choice(len(cases), sample_count, p=weights / weights.sum())
    return [_sample_transform(rng, cases[index], pixel_mm) for index in case_indices]


def _collate_batch(samples: list[tuple[Array, Array]]) -> tuple[Tensor, Tensor]:
    inputs, targets = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(inputs)), torch.from_numpy(np.stack(targets))


def sample_localization_batch(rng: Generator, cases: list[CachedCase]) -> tuple[Tensor, Tensor]:
    """Sample wide patches with the gland at any position. Targets are class fractions, 0 if undefined."""
    pixel_mm = patches.LOCALIZATION_PIXEL_MM
    return _collate_batch(
        [
            _sample_patch(rng, transform, _LOCALIZATION_SHAPE, rng.normal(0, (8, 28, 28)), pixel_mm)
            for transform in _sample_transforms(rng, cases, 3, 5.0, pixel_mm)
        ]
    )


def sample_segmentation_batch(rng: Generator, cases: list[CachedCase]) -> tuple[Tensor, Tensor]:
    """Sample patches cropped to the gland or, with probability 0.15 in a full-FOV T2, at a random position."""
    pixel_mm = patches.SEGMENTATION_PIXEL_MM
    spacing_mm = np.array([patches.SLICE_SPACING_MM, pixel_mm, pixel_mm])
    transforms = _sample_transforms(rng, cases, 2, 2.5, pixel_mm)
    extent_mm = np.mean([transform.gland_extent_voxels for transform in transforms], axis=0) * spacing_mm
    shape = patches.compute_patch_shape(extent_mm + 2 * patches.SEGMENTATION_MARGIN_MM, spacing_mm)
    samples = []
    for transform in transforms:
        is_off_target = transform.case.is_full_fov and rng.random() < 0.15
        shift_mm = rng.uniform(-1, 1, 3) * (15, 75, 75) if is_off_target else rng.normal(0, 4, 3)
        samples.append(_sample_patch(rng, transform, shape, shift_mm, pixel_mm))
    return _collate_batch(samples)
