"""Training of one variant's voxel classifier (first stage) and region classifier (second stage)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.detection.classifiers import Classifier, FeatureTable
from prostate_cad.detection.recipes.recipe import Detector, FeatureMaps, Recipe, propose_regions, score_regions
from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.training.cases import split_by_patient
from prostate_cad.training.feature_store import StudyFeatures, Variant
from prostate_cad.training.learners import Samples
from prostate_cad.training.metrics import HitRule, Outcome, compute_froc, match
from prostate_cad.training.model_selection import compute_log_loss, select_model
from prostate_cad.training.progress import ProgressCallback, ignore_progress, map_with_progress, track_progress
from prostate_cad.training.recipes.config import TrainingConfig

INNER_FOLD_COUNT = 5
MIN_PATIENTS = 3
"""The minimum patient count per class (cancer and normal), because every fold needs both classes."""
FALSE_POSITIVES_PER_NORMAL = 2.0
"""The FROC operating point that determines the reporting threshold."""
_MAX_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Proposals:
    """The regions that the first stage proposes in one study, as input to the second stage."""

    study: StudyFeatures
    table: FeatureTable
    peak_likelihoods: Array
    peaks_lps: Array
    centres_lps: Array

    def compute_outcome(self, scores: ArrayLike, rule: HitRule) -> Outcome:
        return match(self.study.ground_truth, scores, self.peaks_lps, self.centres_lps, rule=rule)

    def predict_scores(self, classifier: Classifier) -> Array:
        return score_regions(classifier, self.table)


def build_proposals(recipe: Recipe, study: StudyFeatures, features: FeatureMaps, likelihood: Volume) -> Proposals:
    regions, region_features = propose_regions(recipe, features, likelihood)
    peaks_zyx = np.array([region.peak_zyx for region in regions], int).reshape(-1, 3)
    return Proposals(
        study,
        region_features,
        likelihood.voxels[tuple(peaks_zyx.T)],
        likelihood.grid.to_position_lps(peaks_zyx),
        np.reshape([region.centre_lps for region in regions], (-1, 3)),
    )


def split_studies(
    studies: Sequence[StudyFeatures], fold_count: int | None
) -> Iterator[tuple[list[StudyFeatures], list[StudyFeatures]]]:
    """Yield each fold's training and test studies. A `fold_count` of None means leave-one-patient-out."""
    studies_by_name = {study.case.name: study for study in studies}
    for fold in split_by_patient([study.case for study in studies], fold_count):
        train_studies = [studies_by_name[case.name] for case in fold.train_cases]
        yield train_studies, [studies_by_name[case.name] for case in fold.test_cases]


def has_min_patient_count(studies: Sequence[StudyFeatures], min_count: int = MIN_PATIENTS) -> bool:
    cancer_patients = {study.case.patient for study in studies if study.samples.labels.any()}
    normal_patients = {study.case.patient for study in studies if not study.ground_truth.is_significant}
    return min(len(cancer_patients), len(normal_patients)) >= min_count


def fit_voxel_model(config: TrainingConfig, studies: Sequence[StudyFeatures]) -> Classifier:
    samples = Samples.concatenate([study.samples for study in studies])
    if samples.labels.all() or not samples.labels.any():
        raise UserError(
            f"Too few cases: a fold of {len(studies)} studies has no cancer voxels or no normal voxels. Add cases, "
            "and check that masks and marks lie in the gland."
        )
    return config.fit_voxel_classifier(samples)


def build_out_of_fold_proposals(
    config: TrainingConfig,
    studies: Sequence[StudyFeatures],
    fold_count: int | None = INNER_FOLD_COUNT,
    on_progress: ProgressCallback = ignore_progress,
) -> list[Proposals]:
    """Return proposals from held-out folds, so that second-stage inputs are distributed as at inference."""

    def build_study_proposals(classifier: Classifier, study: StudyFeatures) -> Proposals:
        features = study.load_maps()
        return build_proposals(config.recipe, study, features, features.predict_likelihood(classifier))

    proposals = []
    folds = list(split_studies(studies, fold_count))
    for train_studies, test_studies in track_progress(folds, "First stage", on_progress):
        classifier = fit_voxel_model(config, train_studies)
        proposals += map_with_progress(partial(build_study_proposals, classifier), test_studies)
    return proposals


def build_region_samples(config: TrainingConfig, proposals: Proposals) -> Samples:
    ground_truth = proposals.study.ground_truth
    outcome = proposals.compute_outcome(proposals.peak_likelihoods, config.hit_rule)
    # If a cancer is graded but not located, any region may be a true positive.
    is_fully_located = bool(ground_truth.lesions) or not ground_truth.is_significant
    can_supply_negatives = is_fully_located and config.can_supply_negatives(proposals.study.case)
    is_selected = outcome.is_hit | (outcome.is_false_positive & can_supply_negatives)
    return Samples.from_rows(proposals.table, is_selected, outcome.is_hit[is_selected])


def fit_region_model(config: TrainingConfig, proposals: Sequence[Proposals]) -> Classifier:
    """Fit the second stage. If a small fold has no positive regions, the model predicts low scores."""
    samples = Samples.concatenate([build_region_samples(config, study_proposals) for study_proposals in proposals])
    if not len(samples.labels):
        raise UserError(f"Too few cases: the first stage proposes no training region in {len(proposals)} studies.")
    return config.fit_region_classifier(samples)


def fit_detector(
    config: TrainingConfig,
    variant: Variant,
    studies: Sequence[StudyFeatures],
    on_progress: ProgressCallback = ignore_progress,
) -> tuple[Detector, list[Proposals]]:
    """Return the fitted detector and the proposals on which its second stage was trained."""
    proposals = build_out_of_fold_proposals(config, studies, on_progress=on_progress)
    learners = (config.fit_region_classifier, *config.alternative_region_learners)
    results = [
        _cross_validate_region_model(replace(config, fit_region_classifier=learner), proposals) for learner in learners
    ]
    selected_result = results[select_model([result.losses for result in results])]
    threshold = compute_froc(selected_result.outcomes).get_threshold(FALSE_POSITIVES_PER_NORMAL)
    detector = Detector(
        variant,
        fit_voxel_model(config, studies),
        fit_region_model(selected_result.config, proposals),
        threshold=round(min(threshold, _MAX_THRESHOLD), 4),
        prevalence=round(float(np.mean([study.ground_truth.is_significant for study in studies])), 3),
    )
    return detector, proposals


@dataclass(frozen=True, eq=False)
class _CrossValidationResult:
    config: TrainingConfig
    losses: list[float]  # One per held-out study, like `outcomes`.
    outcomes: list[Outcome]


def _cross_validate_region_model(config: TrainingConfig, proposals: Sequence[Proposals]) -> _CrossValidationResult:
    proposals_by_study = {study_proposals.study: study_proposals for study_proposals in proposals}
    result = _CrossValidationResult(config, [], [])
    for train_studies, test_studies in split_studies(list(proposals_by_study), INNER_FOLD_COUNT):
        classifier = fit_region_model(config, [proposals_by_study[study] for study in train_studies])
        for study_proposals in map(proposals_by_study.__getitem__, test_studies):
            result.losses.append(compute_log_loss(classifier, build_region_samples(config, study_proposals)))
            result.outcomes.append(
                study_proposals.compute_outcome(study_proposals.predict_scores(classifier), config.hit_rule)
            )
    return result
