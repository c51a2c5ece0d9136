"""Multi-atlas segmentation, as in section II-C of Litjens 2014.

Each atlas is registered to the T2 by localized mutual information, and SIMPLE fuses their labels.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from scipy import ndimage

from prostate_cad.concurrency.parallel import map_in_threads
from prostate_cad.detection.segmentation import patches
from prostate_cad.detection.segmentation.labels import build_zone_labels, find_largest_regions
from prostate_cad.detection.segmentation.segmenter import compute_dice, select_held_out_models
from prostate_cad.imaging.registration.correlation import compute_ncc
from prostate_cad.imaging.registration.deformable import (
    RegistrationStage,
    build_local_mi_gradient,
    invert_mapping,
    refine_mapping,
    warp_channels,
)
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box

SPACING_MM = np.array([3.0, 1.5, 1.5])
TEMPLATE_SHAPE = (31, 73, 73)

_RIM_WIDTH_MM = 10.0
_MAX_CENTRE_OFFSET_MM = 9.0
_INITIAL_SCALES = (0.9, 1.0, 1.15, 1.3)
_WARP_STAGES = (RegistrationStage(None, 20, 1.5), RegistrationStage(24.0, 12, 2.5), RegistrationStage(12.0, 8, 2.0))
_SIMPLE_ALPHA = 1.0
_SIMPLE_ITERATION_COUNT = 3
_MIN_ATLAS_COUNT = 4
_INITIAL_ATLAS_COUNT = 3
"""Number of most similar atlases that initialize SIMPLE. Using all would outvote those of matching gland size."""


@dataclass(frozen=True, eq=False)
class Template:
    """One atlas: the average of several patients, centred on the gland."""

    channels: Array
    """Four channels in [0, 1]: intensity, valid mask, peripheral zone, and the rest of the gland."""
    patient_keys: frozenset[str]


@dataclass(frozen=True, eq=False)
class Atlas:
    FILE_NAME: ClassVar[str] = "gland_atlas.npz"

    templates: tuple[Template, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            entries = zip(arrays["layers"], arrays["patients"], strict=True)
            return cls(
                tuple(Template(channels / np.float32(255), frozenset(keys.split())) for channels, keys in entries)
            )

    def save(self, path: Path) -> None:
        channels = np.rint([255 * template.channels for template in self.templates]).astype(np.uint8)
        patient_keys = [" ".join(sorted(template.patient_keys)) for template in self.templates]
        np.savez_compressed(path, layers=channels, patients=patient_keys)

    def exclude_patient(self, patient_id: str) -> Self:
        return type(self)(select_held_out_models(patient_id, self.templates, "atlas"))

    def segment(self, t2: Volume) -> Volume:
        t2 = patches.normalize_magnitude(t2)
        centres_lps = _locate_templates(self.templates, t2)
        grid = t2.grid.with_spacing(SPACING_MM, TEMPLATE_SHAPE, np.mean(centres_lps, axis=0))
        target = compute_contrast_channels(t2, grid)
        pairs = zip(self.templates, map(grid.to_index_zyx, centres_lps), strict=True)
        warped_templates = list(map_in_threads(lambda pair: _register_template(pair[0], target, pair[1]), pairs))
        votes = [channels[2:] for channels in _sort_by_similarity(warped_templates, target)]
        masks = [(zones.sum(axis=0) > 0.5) & (target[1] > 0) for zones in votes]
        weights = compute_simple_weights(masks, _INITIAL_ATLAS_COUNT)
        probabilities = np.tensordot(weights, votes, 1)
        for gland_mask in find_largest_regions(probabilities.sum(axis=0), 0.5, max_count=1):
            return build_zone_labels(probabilities, Volume(gland_mask, grid), t2.grid)
        return t2.with_voxels(np.zeros(t2.grid.shape, np.uint8))


def compute_contrast_channels(t2: Volume, grid: Grid) -> Array:
    """Return two channels in [0, 1]: the local contrast (0.5 is the local mean) and the valid mask."""
    contrast, valid_mask = patches.compute_local_contrast(
        patches.regrid_volume(t2, grid).voxels, float(grid.spacing_mm[2])
    )
    return np.stack([np.clip(0.5 + contrast / 5, 0, 1), valid_mask])


def compute_simple_weights(masks: list[Array], initial_count: int) -> Array:
    """Run SIMPLE: weight each mask by its Dice with the consensus, drop the low scores, and repeat."""
    weights = (np.arange(len(masks)) < initial_count) / min(initial_count, len(masks))
    mask_stack = np.array(masks, np.float32)
    for _ in range(_SIMPLE_ITERATION_COUNT):
        consensus = np.tensordot(weights, mask_stack, 1) >= 0.5
        dice_scores = np.array([compute_dice(mask, consensus) for mask in masks]) + 1e-6
        selected_dice_scores = dice_scores[weights > 0]
        threshold = min(
            selected_dice_scores.mean() - _SIMPLE_ALPHA * selected_dice_scores.std(),
            np.sort(dice_scores)[-_MIN_ATLAS_COUNT:][0],
        )
        weights = np.where(dice_scores >= threshold, dice_scores, 0)
        weights /= weights.sum()
    return weights


def _locate_templates(templates: tuple[Template, ...], t2: Volume) -> list[Array]:
    """Return each template's best-matching centre, near the maximum of the summed scores."""
    subsampling = (slice(None), slice(None, None, 2), slice(None, None, 2))
    search_grid = t2.grid.with_spacing(SPACING_MM * (1, 2, 2))
    margin = np.subtract(templates[0].channels[0][subsampling].shape, 1)
    padded_grid = search_grid.with_spacing(search_grid.spacing_mm, tuple((search_grid.shape + margin).tolist()))
    padded_contrast = compute_contrast_channels(t2, padded_grid)[:1] - 0.5
    scores = [
        compute_ncc(template.channels[0][subsampling][None] - 0.5, template.channels[1][subsampling], padded_contrast)
        for template in templates
    ]
    indices = np.indices(search_grid.shape).reshape(3, -1).T
    offsets_mm = (indices - indices[np.sum(scores, axis=0).argmax()]) * search_grid.spacing_mm
    in_radius_mask = np.linalg.norm(offsets_mm, axis=1) <= _MAX_CENTRE_OFFSET_MM + 0.1
    return [
        search_grid.to_position_lps(indices[in_radius_mask][score.ravel()[in_radius_mask].argmax()]) for score in scores
    ]


def _register_template(template: Template, target: Array, centre_zyx: Array) -> Array:
    """Return the channels of `template` warped to the grid of `target`.

    The template is the fixed image, so that only its gland and a rim around it are compared.
    """
    gland_mask = template.channels[2:].sum(axis=0) > 0.5
    box = get_bounding_box(Volume(gland_mask, Grid.create_axial(TEMPLATE_SHAPE, SPACING_MM)), _RIM_WIDTH_MM)
    channels = template.channels[(slice(None), *box)]
    weight = _build_rim_weight(gland_mask[box], _RIM_WIDTH_MM) * (channels[1] > 0.5)
    compute_gradient = build_local_mi_gradient(channels[0], weight, SPACING_MM)
    offsets = np.moveaxis(np.indices(TEMPLATE_SHAPE)[(slice(None), *box)], 0, -1) - np.array(TEMPLATE_SHAPE) // 2
    initial_mappings = [
        np.moveaxis(centre_zyx + scale * offsets, -1, 0).astype(np.float32) for scale in _INITIAL_SCALES
    ]
    mapping = max(
        initial_mappings,
        key=lambda initial_mapping: _compute_similarity(channels[0], weight, warp_channels(target, initial_mapping)),
    )
    for stage in _WARP_STAGES:
        mapping = refine_mapping(compute_gradient, target, mapping, SPACING_MM, stage)
    box_origin = np.array([axis_slice.start for axis_slice in box], np.float32)[:, None, None, None]
    return warp_channels(
        template.channels, invert_mapping(mapping, np.indices(TEMPLATE_SHAPE, np.float32)) + box_origin
    )


def _sort_by_similarity(warped_templates: list[Array], target: Array) -> list[Array]:
    """Sort by descending similarity over the union of the glands; a small atlas can match part of a large gland."""
    union_mask = np.max([channels[2:].sum(axis=0) for channels in warped_templates], axis=0) > 0.5
    weight = _build_rim_weight(union_mask, _RIM_WIDTH_MM / 2) * target[1]
    return sorted(warped_templates, key=lambda channels: -_compute_similarity(channels[0], weight, target))


def _build_rim_weight(gland_mask: Array, rim_mm: float) -> Array:
    """Return a weight that is 1 up to `rim_mm / 2` outside the gland, and decreases to 0 at `rim_mm`."""
    return np.asarray(np.clip(2 - 2 * ndimage.distance_transform_edt(~gland_mask, SPACING_MM) / rim_mm, 0, 1))


def _compute_similarity(fixed_image: Array, weight: Array, warped_target: Array) -> float:
    """Return the weighted correlation of an atlas with the target. Missing target voxels lower it."""
    covariance = np.cov(fixed_image.ravel(), warped_target[0].ravel(), aweights=weight.ravel() + 1e-9)
    return float(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + 1e-12))
