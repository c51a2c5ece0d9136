from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from prostate_cad.training.experiments import fusion
from prostate_cad.training.experiments.fusion_cross_validation import GlandVoxels, cross_validate_fusion, sum_histograms
from prostate_cad.training.metrics import compute_voxel_roc

SCORE_STRATEGY = st.floats(0, 1)


@given(SCORE_STRATEGY, SCORE_STRATEGY, SCORE_STRATEGY)
def test_decision_rules_match_binary_fusion_at_every_threshold(first_score, second_score, threshold):
    decisions = (first_score > threshold, second_score > threshold)
    product_score = fusion.DECISION_RULES[fusion.PRODUCT_FUSION](first_score, second_score)
    assert (product_score > threshold) == decisions[0] * decisions[1]
    assert (fusion.DECISION_RULES[fusion.OR_FUSION](first_score, second_score) > threshold) == any(decisions)


def test_naive_bayes_matches_analytic_posterior_of_two_gaussians():
    rng = np.random.default_rng(0)
    labels = rng.random(200_000) < 0.25
    classifier, values = fusion.NaiveBayes.fit(rng.normal(-1.0 * labels), labels), np.arange(-2.0, 2)
    assert classifier.predict(values) == pytest.approx(expit(np.log(1 / 3) - values - 0.5), abs=0.02)


def create_studies(generate_features):
    rng, cancer_mask = np.random.default_rng(0), np.arange(1000) < 100
    return [
        GlandVoxels(
            SimpleNamespace(name=str(study_index), patient=str(study_index)),
            dict(zip(("t2_intensity", "ktrans"), generate_features(study_index, cancer_mask, rng), strict=True)),
            cancer_mask,
        )
        for study_index in range(6)
    ]


def compute_aucs(studies):
    results = cross_validate_fusion(studies, ("ktrans",), run_count=1)
    return {name: compute_voxel_roc(sum_histograms(runs)).auc for name, runs in results.items()}


def test_cross_validate_fusion_detects_cross_channel_interaction_only_at_data_level():
    def generate_features(study_index, cancer_mask, rng):
        t2 = rng.normal(size=len(cancer_mask))
        return t2, np.abs(rng.normal(size=len(cancer_mask))) * np.sign(t2) * np.where(cancer_mask, 1, -1)

    auc_by_classifier = compute_aucs(create_studies(generate_features))
    assert min(auc_by_classifier.pop(fusion.TEXTURE_FUSION), auc_by_classifier.pop(fusion.INTENSITY_FUSION)) > 0.9
    assert len(auc_by_classifier) == 6
    assert max(auc_by_classifier.values()) < 0.6


def test_cross_validate_fusion_does_not_leak_patient_specific_features():
    def generate_features(study_index, cancer_mask, rng):
        return np.tile(study_index + 0.1 * cancer_mask, (2, 1))

    assert compute_aucs(create_studies(generate_features))[fusion.TEXTURE_FUSION] < 0.7
