"""Fitting of an `Atlas`, whose templates each average patients with similar gland volumes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prostate_cad.detection.segmentation import patches
from prostate_cad.detection.segmentation.atlas import (
    SPACING_MM,
    TEMPLATE_SHAPE,
    Atlas,
    Template,
    compute_contrast_channels,
)
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.errors import UserError
from prostate_cad.imaging.registration.deformable import RegistrationStage, refine_mapping, warp_channels
from prostate_cad.imaging.separable_filters import blur_voxels
from prostate_cad.imaging.volume import Array, get_bounding_box
from prostate_cad.training.progress import ProgressCallback, ignore_progress
from prostate_cad.training.segmentation.examples import (
    TrainingExample,
    get_zone_masks,
    has_full_fov,
    load_canonical_pair,
)

MIN_PATIENTS = 5
"""Minimum patients averaged per template voxel, so that no single image is recoverable."""
_MAX_PATIENTS = 160
_MAX_TEMPLATES = 12
_REGISTRATION_STAGES = (
    RegistrationStage(None, 8, 3.0),
    RegistrationStage(24.0, 8, 4.0),
    RegistrationStage(12.0, 8, 3.0),
)


@dataclass(frozen=True, eq=False)
class _AtlasSample:
    patient_key: str
    is_full_fov: bool
    channels: Array
    """Same layout as `Template.channels`."""


def fit_atlas(examples: Sequence[TrainingExample], on_progress: ProgressCallback = ignore_progress) -> Atlas:
    """Fit an atlas to one study per patient, evenly subsampling `examples` to `_MAX_PATIENTS`."""
    example_count = min(len(examples), _MAX_PATIENTS)
    sample_by_patient = {}
    for index in range(example_count):
        sample = _build_centred_sample(examples[index * len(examples) // example_count])
        sample_by_patient[sample.patient_key] = sample
        on_progress("Loading examples", index + 1, example_count)
    if len(sample_by_patient) < MIN_PATIENTS:
        raise UserError(
            f"An atlas requires zone labels of at least {MIN_PATIENTS} patients; got {len(sample_by_patient)}."
        )
    groups = _group_by_gland_size(list(sample_by_patient.values()))
    templates = []
    for group in groups:
        templates.append(_build_template(group))
        on_progress("Building atlas templates", len(templates), len(groups))
    return Atlas(tuple(templates))


def _build_centred_sample(example: TrainingExample) -> _AtlasSample:
    t2, zones = load_canonical_pair(example)
    grid = t2.grid.with_spacing(SPACING_MM, TEMPLATE_SHAPE, zones.grid.crop(get_bounding_box(zones)).centre_lps)
    zone_fractions = [patches.regrid_volume(mask, grid).voxels for mask in get_zone_masks(zones)]
    channels = np.stack([*compute_contrast_channels(patches.normalize_magnitude(t2), grid), *zone_fractions])
    return _AtlasSample(hash_patient_id(example.patient), has_full_fov(t2.grid), channels)


def _group_by_gland_size(samples: list[_AtlasSample]) -> list[list[_AtlasSample]]:
    """Group by gland volume. Full-FOV T2s, which alone include the pelvis, are grouped separately if enough exist."""
    samples = sorted(samples, key=lambda sample: sample.channels[2:].sum())
    strata = [[sample for sample in samples if sample.is_full_fov is is_full_fov] for is_full_fov in (True, False)]
    if min(map(len, strata)) < MIN_PATIENTS:
        strata = [samples]
    groups, remaining_count = [], _MAX_TEMPLATES
    for stratum_index, stratum in enumerate(strata):
        group_count = min(len(stratum) // MIN_PATIENTS, remaining_count // (len(strata) - stratum_index))
        remaining_count -= group_count
        for indices in np.array_split(np.arange(len(stratum)), group_count):
            groups.append([stratum[index] for index in indices])
    return groups


def _build_template(group: list[_AtlasSample]) -> Template:
    """Register each sample's zones to the group's mean zones, and average the warped channels."""
    mean_zones = np.mean([sample.channels[2:] for sample in group], axis=0)
    gland_mask = mean_zones.sum(axis=0) > 0.5
    peripheral_mask = gland_mask & (mean_zones[0] > mean_zones[1])
    fixed_masks = _blur_zone_masks(np.stack([peripheral_mask, gland_mask & ~peripheral_mask]).astype(np.float32))
    warped_channels = []
    for sample in group:
        moving_masks, mapping = _blur_zone_masks(sample.channels[2:]), np.indices(TEMPLATE_SHAPE, np.float32)
        for stage in _REGISTRATION_STAGES:
            mapping = refine_mapping(
                lambda warped_masks: fixed_masks - warped_masks, moving_masks, mapping, SPACING_MM, stage
            )
        warped_channels.append(warp_channels(sample.channels, mapping))
    channels = np.array(warped_channels)
    fov_masks = channels[:, 1] > 0.5
    coverage_mask = fov_masks.sum(axis=0) >= MIN_PATIENTS
    mean_image = (channels[:, 0] * fov_masks).sum(axis=0) / np.maximum(fov_masks.sum(axis=0), 1)
    template_channels = np.stack(
        [np.where(coverage_mask, mean_image, 0.5), coverage_mask, *channels[:, 2:].mean(axis=0)]
    )
    return Template(template_channels.astype(np.float32), frozenset(sample.patient_key for sample in group))


def _blur_zone_masks(zones: Array) -> Array:
    """Return the gland and transition zone masks, blurred to widen the capture range."""
    return blur_voxels(np.stack([zones.sum(axis=0), zones[1]]), 2.0 / SPACING_MM)
