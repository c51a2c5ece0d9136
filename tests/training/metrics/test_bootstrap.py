from collections import Counter

import numpy as np
import pytest

from prostate_cad.training.metrics import (
    Estimate,
    compare_statistic,
    compute_bootstrap_estimate,
    compute_patient_roc,
    summarize_outcomes,
)
from tests.support.outcomes import create_cancer_outcome, create_normal_outcome


def compute_mean_score(outcomes):
    return np.mean([outcome.score for outcome in outcomes])


def compute_auc(outcomes):
    return compute_patient_roc(outcomes).auc


def create_normal_outcomes(scores):
    return [create_normal_outcome(f"n{index}", score) for index, score in enumerate(scores)]


def test_bootstrap_estimate_matches_normal_approximation_for_mean():
    estimate = compute_bootstrap_estimate(create_normal_outcomes([0, 1] * 50), compute_mean_score)
    margin = 1.96 * 0.5 / 100**0.5
    assert estimate.value == 0.5
    assert (estimate.low, estimate.high) == pytest.approx((0.5 - margin, 0.5 + margin), abs=0.011)


def test_bootstrap_estimate_resamples_studies_by_patient():
    def compute_count_difference(outcomes):
        counts = Counter(outcome.score for outcome in outcomes)
        return abs(counts[1] - counts[2])

    outcomes = [
        create_normal_outcome("a", 1),
        create_normal_outcome("a", 2),
        create_normal_outcome("b", 3),
        create_normal_outcome("c", 4),
    ]
    assert compute_bootstrap_estimate(outcomes, compute_count_difference, resample_count=100) == Estimate(0, 0, 0)


def test_bootstrap_estimate_depends_on_seed_but_not_study_order():
    outcomes = create_normal_outcomes([1, 2, 4, 8, 16, 32, 64])
    estimate = compute_bootstrap_estimate(outcomes, compute_mean_score, resample_count=50)
    assert estimate == compute_bootstrap_estimate(outcomes[::-1], compute_mean_score, resample_count=50)
    assert estimate != compute_bootstrap_estimate(outcomes, compute_mean_score, resample_count=50, seed=1)


def test_summarize_outcomes_keeps_each_stratum_in_every_resample():
    outcomes = [
        create_cancer_outcome("a", 0.9),
        create_cancer_outcome("graded only", false_positive_scores=[0.8]),
        create_normal_outcome("c", 0.1),
    ]
    estimates = summarize_outcomes(outcomes, resample_count=50)
    assert estimates["Patient AUROC"] == estimates["Sensitivity at 0.1 FP"] == Estimate(1, 1, 1)
    assert str(estimates["Partial FROC area"]) == "9.90 (9.90 to 9.90)"


def test_compare_statistic_detects_constant_difference_despite_patient_variance():
    scores = np.arange(20.0)
    difference = compare_statistic(
        create_normal_outcomes(scores + 0.5), create_normal_outcomes(scores), compute_mean_score, resample_count=199
    )
    assert difference.estimate == Estimate(0.5, 0.5, 0.5)
    assert difference.p_value == 2 / 200


def test_compare_statistic_returns_p_value_1_for_identical_outcomes():
    outcomes = [create_cancer_outcome("a", 0.9), create_cancer_outcome("b", 0.2), *create_normal_outcomes([0.1, 0.5])]
    assert compare_statistic(outcomes, outcomes, compute_auc, resample_count=50).p_value == 1


def test_compare_statistic_rejects_different_patients():
    with pytest.raises(ValueError, match="same patients"):
        compare_statistic([create_normal_outcome("a", 1)], [create_normal_outcome("b", 1)], compute_mean_score)
