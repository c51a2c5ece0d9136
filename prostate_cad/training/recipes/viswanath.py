"""Training of the Viswanath recipe: bagged trees on voxels, and a calibration of their votes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.intensity import fit_standard_landmarks
from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.recipes import viswanath
from prostate_cad.detection.recipes.recipe import FeatureMaps, ReferenceData
from prostate_cad.detection.segmentation.mantra import Mantra
from prostate_cad.errors import NotAnalysableError, UnreadableFileError, UserError
from prostate_cad.imaging.volume import Array
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.learners import Samples, fit_bagged_trees
from prostate_cad.training.monotonic_logistic import GaussianPrior, fit_monotonic_logistic
from prostate_cad.training.recipes.config import TrainingConfig
from prostate_cad.training.voxel_labels import compute_voxel_labels

# The paper trains on every pixel. These limits prevent one large tumour from dominating the training set.
MAX_CANCER_VOXELS = 150
MAX_NORMAL_VOXELS = 200
MIN_LEAF_SAMPLES = 10
"""A substitute for C4.5's pruning."""

_MAX_LANDMARK_CASES = 40


def fit_reference(
    cases: Sequence[LabelledCase], data_directory: Path, excluded_patients: frozenset[str]
) -> ReferenceData:
    landmarks_by_case = (landmarks for landmarks in map(_compute_t2_landmarks, cases) if landmarks is not None)
    landmark_sets = list(islice(landmarks_by_case, _MAX_LANDMARK_CASES))
    if not landmark_sets:
        raise UserError(f"No case has a T2 from which to fit the standard intensity scale ({len(cases)} checked).")
    return {viswanath.T2_LANDMARKS_KEY: fit_standard_landmarks(np.stack(landmark_sets))}


@cache
def _compute_t2_landmarks(case: LabelledCase) -> Array | None:
    """Return the T2 intensity landmarks, or None for an unusable case, which `FeatureStore` reports."""
    with suppress(NotAnalysableError, UnreadableFileError):
        t2, zones = case.t2.to_canonical(), case.zones
        if zones is None:
            zones = Mantra.load(get_default_bundle_directory() / Mantra.FILE_NAME).segment(t2)
        zones = zones.resample(t2.grid, nearest=True)
        if zones.voxels.any():
            return viswanath.correct_t2_bias(t2, zones)[1]
    return None


def sample_voxels(features: FeatureMaps, case: LabelledCase, rng: np.random.Generator) -> Samples:
    cancer_mask, normal_mask = (mask[features.search_mask] for mask in compute_voxel_labels(case, features.zones.grid))
    return sample_rows(features.table, cancer_mask, normal_mask, rng)


def sample_rows(
    table: FeatureTable, cancer_mask: Array, normal_mask: Array, rng: np.random.Generator, fraction: float = 1.0
) -> Samples:
    """Sample one study's training voxels, up to `fraction` of each class's limit."""
    row_indices = np.concatenate(
        [
            rng.permutation(np.flatnonzero(mask))[: math.ceil(max_count * fraction)]
            for mask, max_count in ((cancer_mask, MAX_CANCER_VOXELS), (normal_mask, MAX_NORMAL_VOXELS))
        ]
    )
    return Samples.from_rows(table, row_indices, cancer_mask[row_indices])


TRAINING_CONFIG = TrainingConfig(
    viswanath.RECIPE,
    fit_reference,
    sample_voxels,
    fit_voxel_classifier=partial(fit_bagged_trees, min_leaf_samples=MIN_LEAF_SAMPLES),
    fit_region_classifier=partial(
        fit_monotonic_logistic, feature_priors={viswanath.PEAK_VOTES_FEATURE: GaussianPrior(5.0, 5.0)}
    ),
)
