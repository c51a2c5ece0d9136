"""Leave-one-patient-out cross-validation of all three classifiers at both stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from prostate_cad.detection.classifiers import Classifier
from prostate_cad.detection.regions import find_local_maxima
from prostate_cad.imaging.volume import Array
from prostate_cad.training import two_stage
from prostate_cad.training.cases import assign_folds
from prostate_cad.training.feature_store import FeatureStore, StudyFeatures
from prostate_cad.training.learners import Learner, Samples, fit_gentle_boost, fit_linear_discriminant
from prostate_cad.training.metrics import VoxelScores
from prostate_cad.training.progress import track_progress
from prostate_cad.training.recipes.config import TrainingConfig
from prostate_cad.training.recipes.litjens import is_normal

FOREST_LABEL = "Random forest"
"""The paper's classifier at both stages. Its likelihood maps generate the candidates."""
_ALTERNATIVE_LEARNERS: Mapping[str, Learner] = {
    "GentleBoost": fit_gentle_boost,
    "Linear discriminant": fit_linear_discriminant,
}
FOLD_COUNT = 4


@dataclass(frozen=True, eq=False)
class HeldOutResult:
    """Predictions for one study by classifiers trained without any data from its patient."""

    proposals: two_stage.Proposals
    maxima_lps: Array
    maxima_likelihoods: Array
    region_likelihoods: Array
    voxel_scores: Mapping[str, VoxelScores]
    """Scores by classifier name. This field and `candidate_scores` use the same sampling as training."""
    candidate_scores: Mapping[str, VoxelScores]

    @property
    def study(self) -> StudyFeatures:
        return self.proposals.study


@dataclass(frozen=True, eq=False)
class Experiment:
    results: Sequence[HeldOutResult]
    fold_by_patient: Mapping[str, int]
    training_proposals: Sequence[Sequence[two_stage.Proposals]]
    """For each fold, the training proposals for its patients' second-stage classifiers."""


def run_leave_one_patient_out(store: FeatureStore, studies: Sequence[StudyFeatures]) -> Experiment:
    fold_by_patient = assign_folds(
        [study.case for study in studies], FOLD_COUNT, get_stratum=lambda case: (case.significant, is_normal(case))
    )
    cohort_key = [study.maps_path.name for study in studies]

    proposals_by_fold: list[list[two_stage.Proposals]] = [[] for _ in range(FOLD_COUNT)]
    fold_pairs = list(combinations_with_replacement(range(FOLD_COUNT), 2))
    for fold_pair in track_progress(fold_pairs, "Out-of-fold likelihoods", store.on_progress):
        compute_proposals = partial(_build_fold_pair_proposals, store.config, studies, fold_by_patient, fold_pair)
        for proposals in store.get_or_compute_entry(
            "out-of-fold-proposals", (cohort_key, fold_pair), compute_proposals
        ):
            proposals_by_fold[sum(fold_pair) - fold_by_patient[proposals.study.case.patient]].append(proposals)

    results = []
    for training_studies, test_studies in track_progress(
        list(two_stage.split_studies(studies, None)), "Patients", store.on_progress
    ):
        patient = test_studies[0].case.patient
        training_proposals = [
            proposals
            for proposals in proposals_by_fold[fold_by_patient[patient]]
            if proposals.study.case.patient != patient
        ]
        compute_results = partial(_evaluate_patient, store.config, training_studies, training_proposals, test_studies)
        results += store.get_or_compute_entry("held-out", (cohort_key, patient), compute_results)
    return Experiment(results, fold_by_patient, proposals_by_fold)


def score_samples(patient: str, samples: Samples, classifier: Classifier) -> VoxelScores:
    scores = classifier.predict(samples.table) if len(samples.labels) else np.zeros(0)
    return VoxelScores(patient, samples.labels, scores)


def _build_fold_pair_proposals(
    config: TrainingConfig,
    studies: Sequence[StudyFeatures],
    fold_by_patient: Mapping[str, int],
    fold_pair: Sequence[int],
) -> list[two_stage.Proposals]:
    """Build proposals for both folds of `fold_pair` with a voxel classifier trained on neither.

    Each fold's proposals then train the second stage for the other fold's patients. Reusing the
    leave-one-out maps would be cheaper, but their classifiers were trained on the test patient.
    """
    held_out_studies = [study for study in studies if fold_by_patient[study.case.patient] in fold_pair]
    classifier = two_stage.fit_voxel_model(config, [study for study in studies if study not in held_out_studies])
    proposals = []
    for study in held_out_studies:
        if study.ground_truth.lesions or is_normal(study.case):
            features = study.load_maps()
            likelihood = features.predict_likelihood(classifier)
            proposals.append(two_stage.build_proposals(config.recipe, study, features, likelihood))
    return proposals


def _evaluate_patient(
    config: TrainingConfig,
    training_studies: Sequence[StudyFeatures],
    training_proposals: Sequence[two_stage.Proposals],
    test_studies: Sequence[StudyFeatures],
) -> list[HeldOutResult]:
    voxel_classifiers = {FOREST_LABEL: two_stage.fit_voxel_model(config, training_studies)}
    region_classifiers = {FOREST_LABEL: two_stage.fit_region_model(config, training_proposals)}
    for name, fit_classifier in _ALTERNATIVE_LEARNERS.items():
        learner_config = replace(config, fit_voxel_classifier=fit_classifier, fit_region_classifier=fit_classifier)
        voxel_classifiers[name] = two_stage.fit_voxel_model(learner_config, training_studies)
        region_classifiers[name] = two_stage.fit_region_model(learner_config, training_proposals)
    results = []
    for study in test_studies:
        features = study.load_maps()
        likelihood = features.predict_likelihood(voxel_classifiers[FOREST_LABEL])
        maxima_zyx = np.array(find_local_maxima(likelihood), int).reshape(-1, 3)
        proposals = two_stage.build_proposals(config.recipe, study, features, likelihood)
        patient, candidate_samples = study.case.patient, two_stage.build_region_samples(config, proposals)
        results.append(
            HeldOutResult(
                proposals,
                likelihood.grid.to_position_lps(maxima_zyx),
                likelihood.voxels[tuple(maxima_zyx.T)],
                proposals.predict_scores(region_classifiers[FOREST_LABEL]),
                {
                    name: score_samples(patient, study.samples, classifier)
                    for name, classifier in voxel_classifiers.items()
                },
                {
                    name: score_samples(patient, candidate_samples, classifier)
                    for name, classifier in region_classifiers.items()
                },
            )
        )
    return results
