import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.detection.intensity import (
    compute_intensity_landmarks,
    estimate_bias_field,
    fit_standard_landmarks,
    standardize_intensity,
)
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import get_bounding_box
from tests.support.glands import create_synthetic_example, load_real_example


def test_estimate_bias_field_recovers_coil_gradient_in_real_gland(real_data_directory):
    example = load_real_example(real_data_directory, "ProstateX-0012")
    box = get_bounding_box(example.zones, 12)
    t2, gland_mask = example.t2.crop(box), example.zones.voxels[box] > 0
    coil_profile = np.ones(t2.grid.shape) * np.geomspace(0.5, 2, t2.grid.shape[1])[:, None]
    estimated_profile = estimate_bias_field(t2.with_voxels(t2.voxels * coil_profile)) / estimate_bias_field(t2)
    assert np.log(estimated_profile / coil_profile)[gland_mask].std() < 0.2 * np.log(coil_profile)[gland_mask].std()


def test_bias_correction_preserves_zone_contrast():
    example = create_synthetic_example(0)
    corrected_voxels = example.t2.voxels / estimate_bias_field(example.t2)
    peripheral_mean, transition_mean = (corrected_voxels[example.zones.voxels == zone].mean() for zone in (1, 2))
    assert peripheral_mean / transition_mean == pytest.approx(400 / 230, rel=0.1)


@given(gain=st.floats(0.01, 100), gamma=st.floats(0.6, 1.6))
def test_standardize_intensity_is_invariant_to_gain_and_gamma(gain, gamma):
    tissue_values = np.linspace(100, 500, 401)
    scanner_values = gain * tissue_values**gamma
    standard_landmarks = np.array([1, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99]) / 100
    standardized_values = standardize_intensity(
        scanner_values, compute_intensity_landmarks(scanner_values), standard_landmarks
    )
    assert standardized_values == pytest.approx(np.linspace(0, 1, 401), abs=0.005)


def test_fit_standard_landmarks_returns_mean_of_rescaled_landmarks():
    landmarks = np.array([[10.0, 12, 20], [0, 600, 1000]])
    assert fit_standard_landmarks(landmarks) == pytest.approx([0, 0.4, 1])


def test_bias_field_and_landmarks_reject_blank_or_saturated_image():
    t2 = create_synthetic_example(0).t2
    with pytest.raises(NotAnalysableError, match="blank"):
        estimate_bias_field(t2.with_voxels(np.zeros(t2.grid.shape)))
    with pytest.raises(NotAnalysableError, match="blank or saturated"):
        compute_intensity_landmarks(np.minimum(np.arange(100.0), 50))
