import numpy as np
import pytest

from prostate_cad.detection.classifiers import LinearClassifier
from prostate_cad.training.learners import Samples
from prostate_cad.training.model_selection import compute_log_loss, select_model


def test_compute_log_loss_sums_negative_log_likelihood():
    constant_classifier = LinearClassifier(("x",), np.zeros(1), np.log(3))
    samples = Samples({"x": np.zeros(2)}, np.array([True, False]), np.ones(2))
    assert compute_log_loss(constant_classifier, samples) == pytest.approx(-np.log(0.75 * 0.25))
    assert compute_log_loss(constant_classifier, Samples.concatenate([])) == 0


@pytest.mark.parametrize(("study_count", "expected_index"), [(20, 0), (2000, 2)])
def test_select_model_accepts_small_loss_reduction_only_for_large_study_count(study_count, expected_index):
    noise = np.resize([1.0, -1.0], study_count)
    default_losses = np.full(study_count, 2.0)
    assert select_model([default_losses, default_losses + 0.1 + noise, default_losses - 0.1 + noise]) == expected_index


def test_select_model_rarely_selects_equivalent_alternative():
    rng = np.random.default_rng(0)
    is_alternative_selected = [select_model(rng.exponential(size=(3, 25))) > 0 for _ in range(500)]
    assert np.mean(is_alternative_selected) < 0.1
