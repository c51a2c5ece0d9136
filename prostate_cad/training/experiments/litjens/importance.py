"""Feature importance: classification by one feature or one sequence (Litjens 2014, II-I)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prostate_cad.training.experiments.litjens.cross_validation import FOLD_COUNT, Experiment, score_samples
from prostate_cad.training.learners import Samples, fit_random_forest
from prostate_cad.training.metrics import VoxelScores
from prostate_cad.training.recipes.config import TrainingConfig
from prostate_cad.training.two_stage import build_region_samples

# Far fewer than the paper's 300 trees, because hundreds of forests are fitted.
TREES_PER_FEATURE = 10
TREES_PER_SEQUENCE = 50

_PREFIXES_BY_SOURCE = {
    "T2": ("t2",),
    "Diffusion": ("adc", "b800"),
    "DCE": ("ktrans", "kep", "tau", "late_wash"),
    "Anatomy": ("position", "distance", "peripheral_zone"),
    "Voxel likelihood": ("likelihood",),
    "Shape": ("volume", "sphericity", "compactness"),
}


@dataclass(frozen=True, eq=False)
class SampleFold:
    training_samples: Samples
    test_samples: Sequence[tuple[str, Samples]]
    """Patient ID and samples of each test study."""


def get_feature_source(feature: str) -> str:
    return next(source for source, prefixes in _PREFIXES_BY_SOURCE.items() if feature.startswith(prefixes))


def group_by_source(features: Sequence[str]) -> Mapping[str, list[str]]:
    sources = dict.fromkeys(map(get_feature_source, features))
    return {source: [feature for feature in features if get_feature_source(feature) == source] for source in sources}


def build_voxel_folds(experiment: Experiment) -> list[SampleFold]:
    study_samples = [(result.study.case.patient, result.study.samples) for result in experiment.results]
    fold_by_patient = experiment.fold_by_patient
    return [
        SampleFold(
            Samples.concatenate([samples for patient, samples in study_samples if fold_by_patient[patient] != index]),
            [(patient, samples) for patient, samples in study_samples if fold_by_patient[patient] == index],
        )
        for index in range(FOLD_COUNT)
    ]


def build_candidate_folds(experiment: Experiment, config: TrainingConfig) -> list[SampleFold]:
    folds = []
    for fold_index, training_proposals in enumerate(experiment.training_proposals):
        test_patients = {
            patient for patient, patient_fold in experiment.fold_by_patient.items() if patient_fold == fold_index
        }
        training_samples = [
            build_region_samples(config, proposals)
            for proposals in training_proposals
            if proposals.study.case.patient not in test_patients
        ]
        test_samples = [
            (result.study.case.patient, build_region_samples(config, result.proposals))
            for result in experiment.results
            if result.study.case.patient in test_patients
        ]
        folds.append(SampleFold(Samples.concatenate(training_samples), test_samples))
    return folds


def cross_validate_features(features: Sequence[str], folds: Sequence[SampleFold], tree_count: int) -> list[VoxelScores]:
    scores = []
    for fold in folds:
        forest = fit_random_forest(fold.training_samples.select_features(features), tree_count)
        scores += [score_samples(patient, samples, forest) for patient, samples in fold.test_samples]
    return scores
