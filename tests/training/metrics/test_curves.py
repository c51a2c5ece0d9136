from dataclasses import astuple

import numpy as np
import picai_eval
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.errors import UserError
from prostate_cad.training.metrics import (
    GroundTruth,
    Lesion,
    VoxelScores,
    build_histograms,
    compute_brier_score,
    compute_calibration_bins,
    compute_froc,
    compute_patient_roc,
    compute_roc,
    compute_voxel_roc,
    match,
)
from tests.support.outcomes import MISSED_SCORE, create_cancer_outcome, create_normal_outcome

# Threshold                    0.9   0.8   0.6   0.5   0.3   0.2
# Detected lesions (of 4)       1     1     2     2     3     3
# False positives (2 normals)   0     1     2     3     3     4
EXAMPLE_OUTCOMES = [
    create_cancer_outcome("a", 0.9, 0.3, false_positive_scores=[0.95]),
    create_cancer_outcome("b", 0.6),
    create_cancer_outcome("c", MISSED_SCORE),
    create_normal_outcome("d", 0.8, 0.5, 0.2),
    create_normal_outcome("e", 0.6),
]


def test_froc_uses_lowest_threshold_within_false_positive_limit():
    false_positive_rates = [0, 0.5, 0.99, 1, 1.49, 1.5, 10]
    sensitivities = compute_froc(EXAMPLE_OUTCOMES).get_sensitivities(false_positive_rates)
    assert sensitivities.tolist() == [0.25, 0.25, 0.25, 0.5, 0.5, 0.75, 0.75]
    assert compute_froc(EXAMPLE_OUTCOMES).get_threshold(1) == 0.6


def test_compute_partial_area_integrates_step_function_over_default_range():
    assert compute_froc(EXAMPLE_OUTCOMES).compute_partial_area() == pytest.approx(0.9 * 0.25 + 0.5 * 0.5 + 8.5 * 0.75)
    assert compute_froc(
        [create_cancer_outcome("a", 1), create_normal_outcome("b")]
    ).compute_partial_area() == pytest.approx(9.9)
    assert (
        compute_froc([create_cancer_outcome("a", MISSED_SCORE), create_normal_outcome("b")]).compute_partial_area() == 0
    )


@pytest.mark.parametrize("compute_curve", [compute_froc, compute_patient_roc])
@pytest.mark.parametrize("outcomes", [[], EXAMPLE_OUTCOMES[:3], EXAMPLE_OUTCOMES[3:]])
def test_roc_and_froc_require_cancer_and_normal_cases(compute_curve, outcomes):
    with pytest.raises(UserError, match="curve requires"):
        compute_curve(outcomes)


def test_patient_auc_counts_tie_as_half_and_ranks_empty_study_last():
    assert compute_patient_roc(EXAMPLE_OUTCOMES).auc == pytest.approx((2 + 0.5 + 0) / 6)


@given(*[st.lists(st.integers(-2, 3), min_size=1, max_size=12)] * 2)
def test_auc_equals_mann_whitney_statistic(positive_scores, negative_scores):
    pair_scores = [
        (positive_score > negative_score) + (positive_score == negative_score) / 2
        for positive_score in positive_scores
        for negative_score in negative_scores
    ]
    labels = [1] * len(positive_scores) + [0] * len(negative_scores)
    assert compute_roc(labels, positive_scores + negative_scores).auc == pytest.approx(np.mean(pair_scores))


def test_get_operating_point_returns_optimal_or_requested_threshold():
    curve = compute_roc([1, 1, 0, 1, 0, 0, 0], [7, 6, 5, 4, 3, 2, 1])
    assert astuple(curve.get_operating_point()) == pytest.approx((4, 1, 3 / 4, 6 / 7))
    assert astuple(curve.get_operating_point(6.5)) == pytest.approx((6.5, 1 / 3, 1, 5 / 7))


def test_compute_voxel_roc_approximates_exact_auc():
    rng = np.random.default_rng(0)
    labels = rng.random((3, 20_000)) < [[0], [0.01], [0.2]]
    scores = rng.normal(labels, 1).astype(np.float32)
    histograms = build_histograms([VoxelScores(str(i), labels[i], scores[i]) for i in range(3)])
    negative_scores = np.sort(scores[~labels])
    expected_auc = np.searchsorted(negative_scores, scores[labels]).mean() / len(negative_scores)
    assert compute_voxel_roc(histograms).auc == pytest.approx(expected_auc, abs=1e-3)


def test_build_histograms_rejects_nan_score():
    scores = np.append(np.arange(5000.0), np.nan)
    with pytest.raises(ValueError, match="NaN"):
        build_histograms([VoxelScores("a", scores < 10, scores)])


def test_brier_score_and_calibration_bins_match_worked_example():
    labels, likelihoods = [0, 0, 1, 0, 1], [MISSED_SCORE, 0.1, 0.6, 0.7, 1.0]
    assert compute_brier_score(labels, likelihoods) == pytest.approx((0.01 + 0.16 + 0.49) / 5)
    table = [astuple(row) for row in compute_calibration_bins(labels, likelihoods)]
    assert np.allclose(table, [(0, 0.2, 2, 0.05, 0), (0.6, 0.8, 2, 0.65, 0.5), (0.8, 1, 1, 1, 1)])
    with pytest.raises(ValueError, match="between 0 and 1"):
        compute_brier_score([1], [1.5])


def test_metrics_match_picai_eval_when_hit_rules_agree():
    """Candidates either cover a lesion exactly or are far from it, and only normal cases have false positives."""
    rng = np.random.default_rng(1)
    detection_maps, masks, outcomes = [], [], []
    for index in range(24):
        x_indices = np.arange(1 + index % 3) * 20
        scores = rng.integers(0, 8, len(x_indices)) / 8  # With ties; 0 is no candidate.
        points = np.c_[x_indices, 0 * x_indices, 0 * x_indices]
        is_significant = index < 8
        detection_maps.append(np.zeros((1, 1, 50)))
        masks.append(np.zeros((1, 1, 50), int))
        detection_maps[-1][0, 0, x_indices], masks[-1][0, 0, x_indices] = scores, is_significant
        lesions = tuple(Lesion(point, point[None]) for point in points if is_significant)
        ground_truth = GroundTruth(str(index), str(index), is_significant, lesions)
        outcomes.append(match(ground_truth, scores[scores > 0], points[scores > 0]))
    picai_metrics = picai_eval.evaluate(detection_maps, masks, num_parallel_calls=1)

    assert compute_patient_roc(outcomes).auc == pytest.approx(picai_metrics.auroc)
    for false_positives_per_normal in np.arange(0.01, 3, 0.1):
        false_positives_per_case = false_positives_per_normal * 16 / 24
        expected_sensitivity = picai_metrics.lesion_TPR_at_FPR(false_positives_per_case)
        assert compute_froc(outcomes).get_sensitivities(false_positives_per_normal) == pytest.approx(
            expected_sensitivity
        )
