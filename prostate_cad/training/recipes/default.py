"""Training of the default recipe: logistic regression with priors from radiological knowledge."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from prostate_cad.detection.model.bundle import get_default_bundle_directory, read_reference
from prostate_cad.detection.recipes import default
from prostate_cad.detection.recipes.recipe import FeatureMaps, ReferenceData
from prostate_cad.imaging.volume import Array
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.label_maps import read_label_maps
from prostate_cad.training.learners import Samples
from prostate_cad.training.monotonic_logistic import GaussianPrior, fit_monotonic_logistic
from prostate_cad.training.population import fit_adc_slope, fit_location_prior, fit_transition_zone_slope
from prostate_cad.training.recipes.config import TrainingConfig
from prostate_cad.training.voxel_labels import compute_voxel_labels

# In PI-RADS, diffusion is dominant, and T2 and enhancement are secondary. Features that are already log odds are
# correlated with the others, so their prior mean is 0.5. The keys are feature names stored in bundles.
VOXEL_PRIORS = {
    "bright_high_b": GaussianPrior(2.5, 1.5),
    "focal_high_b": GaussianPrior(2.5, 1.5),
    "high_b_asymmetry": GaussianPrior(2.0, 1.0),
    "low_adc": GaussianPrior(0.5, 0.25),
    "dark_t2": GaussianPrior(1.0, 1.0),
    "lesion_place": GaussianPrior(0.5, 0.25),
    "within_outline": GaussianPrior(2.0, 0.5),
    "enhancement": GaussianPrior(1.0, 0.5),
}
# Three second-stage model specifications; cross-validation selects one.
CAPPED_PRIORS = {
    "capped_peak": GaussianPrior(0.5, 0.2),
    "capped_brightness": GaussianPrior(5.0, 2.0),
    "low_adc_quartile": GaussianPrior(0.25, 0.15),
    # The feature's fitted slope is 1.2 on the marked findings of 52 patients without diffusion images.
    "enhancement_quartile": GaussianPrior(1.0, 0.5),
    # The fitted slope for PI-RADS 5 versus 4 is 1.5 in PI-CAI, but brightness also increases with size.
    "large": GaussianPrior(0.5, 0.25),
    # The mean is the ratio of the slope among PI-CAI patients with a finding to the slope among all patients.
    "small_transition_zone": GaussianPrior(0.7, 0.15),
}
WEAK_PRIORS = {
    **{name: GaussianPrior(prior.mean, 4 * prior.std) for name, prior in CAPPED_PRIORS.items()},
    "peak": GaussianPrior(0.0, 0.8),
    "brightness": GaussianPrior(0.0, 8.0),
}
"""Priors with 4x the standard deviation, for large training sets."""
BRIGHTNESS_ONLY_PRIORS = {"brightness": GaussianPrior(5.0, 3.0)}
"""The untrained baseline, calibrated to a likelihood."""
_MAX_CANCER_VOXELS = 200
_MAX_NORMAL_VOXELS = 1500
# Neighbouring voxels are correlated, so each patient's voxels have a fixed total weight, in independent observations.
_CANCER_TOTAL_WEIGHT = 3.0
_NORMAL_TOTAL_WEIGHT = 60.0


def fit_reference(
    cases: Sequence[LabelledCase], data_directory: Path, excluded_patients: frozenset[str]
) -> ReferenceData:
    """Fit the entries for which `data_directory` has data, and take the others from the default bundle."""
    reference = {}
    if label_maps := read_label_maps(data_directory, excluded_patients):
        reference[default.LESION_PRIOR_KEY] = fit_location_prior(label_maps)
        reference[default.TZ_VOLUME_SLOPE_KEY] = np.array(fit_transition_zone_slope(label_maps))
    if (slope := fit_adc_slope(data_directory, excluded_patients)) is not None:
        reference[default.ADC_SLOPE_KEY] = np.array(slope)
    return reference if len(reference) == 3 else {**read_reference(get_default_bundle_directory()), **reference}


def sample_voxels(features: FeatureMaps, case: LabelledCase, rng: np.random.Generator) -> Samples:
    cancer_mask, normal_mask = (mask[features.search_mask] for mask in compute_voxel_labels(case, features.zones.grid))
    # Keep the cancer voxels with at least median high-b signal: masks are defined on the T2, and the DWI is distorted.
    brightness = features.table["bright_high_b"]
    if cancer_mask.any():
        cancer_mask &= brightness >= np.median(brightness[cancer_mask])

    def sample_class(mask: Array, max_count: int, total_weight: float, label: bool) -> Samples:
        row_indices = rng.permutation(np.flatnonzero(mask))[:max_count]
        return Samples(
            {name: values[row_indices] for name, values in features.table.items()},
            np.full(len(row_indices), label),
            np.full(len(row_indices), total_weight / max(len(row_indices), 1)),
        )

    cancer_samples = sample_class(cancer_mask, _MAX_CANCER_VOXELS, _CANCER_TOTAL_WEIGHT, True)
    normal_samples = sample_class(normal_mask, _MAX_NORMAL_VOXELS, _NORMAL_TOTAL_WEIGHT, False)
    return Samples.concatenate([cancer_samples, normal_samples])


TRAINING_CONFIG = TrainingConfig(
    default.RECIPE,
    fit_reference,
    sample_voxels,
    fit_voxel_classifier=partial(fit_monotonic_logistic, feature_priors=VOXEL_PRIORS),
    fit_region_classifier=partial(fit_monotonic_logistic, feature_priors=CAPPED_PRIORS),
    alternative_region_learners=tuple(
        partial(fit_monotonic_logistic, feature_priors=priors) for priors in (WEAK_PRIORS, BRIGHTNESS_ONLY_PRIORS)
    ),
)
