"""Scoring of detectors on held-out labelled cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from prostate_cad.detection.postprocessing import select_candidates
from prostate_cad.detection.recipes.recipe import Detector
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.feature_store import FeatureStore, StudyFeatures, Variant
from prostate_cad.training.metrics import Outcome, VoxelScores, match
from prostate_cad.training.progress import map_with_progress, track_progress
from prostate_cad.training.recipes.config import TrainingConfig
from prostate_cad.training.two_stage import build_proposals, fit_detector, split_studies
from prostate_cad.training.voxel_labels import compute_voxel_labels

_NORMAL_VOXEL_STRIDE = 11


@dataclass(frozen=True, eq=False)
class StudyEvaluation:
    case: LabelledCase
    first_stage_outcome: Outcome
    final_outcome: Outcome
    reported_outcome: Outcome
    """The outcome restricted to the candidates that `select_candidates` returns."""
    voxel_scores: VoxelScores


def evaluate_study(config: TrainingConfig, detector: Detector, study: StudyFeatures) -> StudyEvaluation:
    features = study.load_maps()
    likelihood = features.predict_likelihood(detector.voxel_classifier)
    proposals = build_proposals(config.recipe, study, features, likelihood)
    scores = proposals.predict_scores(detector.region_classifier)
    reported_indices = select_candidates(scores.tolist(), detector.threshold)
    cancer_scores, normal_scores = (
        likelihood.voxels[mask & features.search_mask] for mask in compute_voxel_labels(study.case, likelihood.grid)
    )
    voxel_scores = np.concatenate([cancer_scores, normal_scores[::_NORMAL_VOXEL_STRIDE]])
    peaks_lps, centres_lps = proposals.peaks_lps[reported_indices], proposals.centres_lps[reported_indices]
    return StudyEvaluation(
        study.case,
        proposals.compute_outcome(proposals.peak_likelihoods, config.hit_rule),
        proposals.compute_outcome(scores, config.hit_rule),
        match(study.ground_truth, scores[reported_indices], peaks_lps, centres_lps, rule=config.hit_rule),
        VoxelScores(study.case.patient, np.arange(len(voxel_scores)) < len(cancer_scores), voxel_scores),
    )


def cross_validate_detector(
    store: FeatureStore, variant: Variant, studies: Sequence[StudyFeatures], fold_count: int | None
) -> list[StudyEvaluation]:
    """Evaluate `studies` by cross-validation, refitting both stages and the threshold in every fold."""
    results_by_study: dict[StudyFeatures, StudyEvaluation] = {}
    folds = list(split_studies(studies, fold_count))
    for train_studies, test_studies in track_progress(folds, "Cross-validation", store.on_progress):
        detector, _ = fit_detector(store.config, variant, train_studies)
        results = map_with_progress(partial(evaluate_study, store.config, detector), test_studies)
        results_by_study |= zip(test_studies, results, strict=True)
    return [results_by_study[study] for study in studies]
