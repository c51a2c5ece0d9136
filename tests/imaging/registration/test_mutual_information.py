import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import mutual_info_score

from prostate_cad.histology.cofemi import CombinedMutualInformation
from prostate_cad.imaging.registration.mutual_information import (
    build_joint_histogram,
    compute_mutual_information,
    quantize_values,
)


@given(arrays(int, (2, 30), elements=st.integers(0, 5)))
def test_compute_mutual_information_matches_scikit_learn(bin_indices):
    mutual_information = compute_mutual_information(build_joint_histogram(*bin_indices))
    assert mutual_information == pytest.approx(mutual_info_score(*bin_indices), abs=1e-9)


def test_quantize_values_fills_bins_evenly_with_outliers():
    assert quantize_values(np.array([1, 2, 3, 4, 5, 1e9]), 3).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("attribute_count", [1, 2])
def test_combined_mi_gradient_matches_finite_differences(attribute_count):
    rng = np.random.default_rng(0)
    fixed_values, moving_images = rng.random((attribute_count, 200)), rng.random((attribute_count, 9, 12))
    metric = CombinedMutualInformation.from_images(list(fixed_values), list(moving_images), np.ones((9, 12), bool))
    points, step = rng.uniform(-1, 12, (200, 2)), 1e-7 * rng.normal(size=(200, 2))
    difference = metric.evaluate(points + step)[0] - metric.evaluate(points - step)[0]
    assert difference / 2 == pytest.approx((metric.evaluate(points)[1] * step).sum(), rel=1e-3)


def test_combined_mi_detects_shared_attribute_when_intensities_are_independent():
    rng = np.random.default_rng(0)
    fixed_intensity, moving_intensity, texture = rng.random((3, 60, 60))
    points, tissue_mask = np.argwhere(np.ones((60, 60))).astype(float), np.ones((60, 60), bool)
    intensity_metric = CombinedMutualInformation.from_images([fixed_intensity.ravel()], [moving_intensity], tissue_mask)
    combined_metric = CombinedMutualInformation.from_images(
        [fixed_intensity.ravel(), texture.ravel()], [moving_intensity, -texture], tissue_mask
    )
    assert intensity_metric.evaluate(points)[0] < 0.02
    assert combined_metric.evaluate(points)[0] > 0.2
