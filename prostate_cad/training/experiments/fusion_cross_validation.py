"""Repeated voxel-level cross-validation of the fusion classifiers: Viswanath 2009, section 3.2."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.recipes.recipe import FeatureMaps
from prostate_cad.imaging.volume import Array
from prostate_cad.training.cases import LabelledCase, assign_folds
from prostate_cad.training.experiments.fusion import run_classifiers
from prostate_cad.training.learners import SEED, Samples, fit_bagged_trees
from prostate_cad.training.metrics import VoxelHistogram
from prostate_cad.training.progress import ProgressCallback, ignore_progress, track_progress
from prostate_cad.training.recipes.viswanath import MIN_LEAF_SAMPLES, sample_rows

FOLD_COUNT = 3
RUN_COUNT = 25
# Each run fits twelve ensembles, so each has fewer trees and training voxels than the ensemble in a bundle.
TREE_COUNT = 25
MAX_FULLY_SAMPLED_STUDIES = 12
"""Larger training sets are subsampled to the voxel count of this many studies."""
NORMAL_SAMPLING_FACTOR = 10
"""Normal test voxels are sampled with probability 1 / factor, and their counts are multiplied by the factor."""
_SCORE_LEVELS = np.linspace(0, 1, 201)


@dataclass(frozen=True, eq=False)
class GlandVoxels:
    case: LabelledCase
    table: FeatureTable
    cancer_mask: Array

    @classmethod
    def from_features(cls, case: LabelledCase, features: FeatureMaps) -> "GlandVoxels":
        """Label every voxel outside the lesion mask as normal, as the paper does."""
        lesions = case.lesions
        assert lesions is not None
        cancer_mask = lesions.resample(features.zones.grid).voxels >= 0.5
        return cls(case, features.table, cancer_mask[features.search_mask])


FusionResults = dict[str, list[list[VoxelHistogram]]]
"""Held-out scores by classifier, run and study."""


def cross_validate_fusion(
    studies: Sequence[GlandVoxels],
    functional_features: tuple[str, ...],
    run_count: int = RUN_COUNT,
    on_progress: ProgressCallback = ignore_progress,
) -> FusionResults:
    results: FusionResults = defaultdict(list)
    for run_index in track_progress(range(run_count), "Cross-validation runs", on_progress):
        for name, histograms in _run_cross_validation(studies, functional_features, run_index).items():
            results[name].append(histograms)
    return dict(results)


def _run_cross_validation(
    studies: Sequence[GlandVoxels], functional_features: tuple[str, ...], run_index: int
) -> dict[str, list[VoxelHistogram]]:
    has_cancer_by_case = {study.case.name: bool(study.cancer_mask.any()) for study in studies}
    fold_by_patient = assign_folds(
        [study.case for study in studies],
        FOLD_COUNT,
        seed=run_index,
        get_stratum=lambda case: has_cancer_by_case[case.name],
    )
    rng = np.random.default_rng([SEED, run_index])
    fit_trees = partial(fit_bagged_trees, tree_count=TREE_COUNT, min_leaf_samples=MIN_LEAF_SAMPLES)
    histograms: dict[str, dict[GlandVoxels, VoxelHistogram]] = defaultdict(dict)
    for fold_index in range(FOLD_COUNT):
        training_studies = [study for study in studies if fold_by_patient[study.case.patient] != fold_index]
        test_studies = [study for study in studies if fold_by_patient[study.case.patient] == fold_index]
        sample_fraction = min(MAX_FULLY_SAMPLED_STUDIES / len(training_studies), 1.0)
        training_samples = [
            sample_rows(study.table, study.cancer_mask, ~study.cancer_mask, rng, sample_fraction)
            for study in training_studies
        ]
        test_samples = [_sample_test_voxels(study, rng) for study in test_studies]
        test_table = Samples.concatenate(test_samples).table
        scores = run_classifiers(Samples.concatenate(training_samples), test_table, functional_features, fit_trees)
        split_indices = np.cumsum([len(study_samples.labels) for study_samples in test_samples])[:-1]
        for name, fold_scores in scores.items():
            for study, study_samples, study_scores in zip(
                test_studies, test_samples, np.split(fold_scores, split_indices), strict=True
            ):
                histograms[name][study] = _build_histogram(study.case.patient, study_samples.labels, study_scores)
    return {name: [histogram_by_study[study] for study in studies] for name, histogram_by_study in histograms.items()}


def _sample_test_voxels(study: GlandVoxels, rng: np.random.Generator) -> Samples:
    sample_mask = study.cancer_mask | (rng.integers(NORMAL_SAMPLING_FACTOR, size=len(study.cancer_mask)) == 0)
    table = {name: values[sample_mask] for name, values in study.table.items()}
    return Samples(table, study.cancer_mask[sample_mask], np.ones(sample_mask.sum()))


def _build_histogram(patient: str, cancer_mask: Array, scores: Array) -> VoxelHistogram:
    """Bin `scores` on fixed levels, so that histograms of different runs can be summed."""
    level_indices = np.rint(scores * (len(_SCORE_LEVELS) - 1)).astype(int)
    positive_counts, negative_counts = (
        np.bincount(level_indices[class_mask], minlength=len(_SCORE_LEVELS))
        for class_mask in (cancer_mask, ~cancer_mask)
    )
    return VoxelHistogram(patient, _SCORE_LEVELS, positive_counts, negative_counts * NORMAL_SAMPLING_FACTOR)


def sum_histograms(runs: Sequence[Sequence[VoxelHistogram]]) -> list[VoxelHistogram]:
    return [
        VoxelHistogram(
            study_histograms[0].patient,
            _SCORE_LEVELS,
            np.sum([histogram.positive_counts for histogram in study_histograms], axis=0),
            np.sum([histogram.negative_counts for histogram in study_histograms], axis=0),
        )
        for study_histograms in zip(*runs, strict=True)
    ]
