import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.feature import graycomatrix, graycoprops

from prostate_cad.detection.features.texture import compute_haralick_features, compute_texture_features

SKIMAGE_PROPERTY_NAMES = {
    "average": "mean",
    "entropy": "entropy",
    "correlation": "correlation",
    "inverse_moment": "homogeneity",
}


def compute_skimage_haralick(window):
    directional_matrices = graycomatrix(window, [1], np.arange(4) * np.pi / 4, 128, symmetric=True)
    pooled_matrix = directional_matrices.sum(axis=3, keepdims=True)
    return {
        feature_name: graycoprops(pooled_matrix, property_name).item()
        for feature_name, property_name in SKIMAGE_PROPERTY_NAMES.items()
    }


@given(arrays(np.uint8, (3, 3), elements=st.integers(0, 127) | st.integers(125, 127)))
@example(np.full((3, 3), 127, np.uint8))
@example(np.array([[0, 127, 0], [127, 0, 127], [0, 127, 0]], np.uint8))
def test_compute_haralick_matches_skimage(window):
    actual_features = {name: values[0, 1, 1] for name, values in compute_haralick_features(window[None]).items()}
    assert actual_features == pytest.approx(compute_skimage_haralick(window), rel=1e-4, abs=1e-4)


def test_compute_haralick_uses_in_plane_window_around_each_voxel():
    levels = np.random.default_rng(0).integers(60, 68, (2, 5, 7), np.uint8)
    maps, padded_levels = compute_haralick_features(levels), np.pad(levels, ((0, 0), (1, 1), (1, 1)), mode="edge")
    for z, y, x in np.ndindex(levels.shape):
        expected_features = compute_skimage_haralick(padded_levels[z, y : y + 3, x : x + 3])
        assert {name: maps[name][z, y, x] for name in maps} == pytest.approx(expected_features, abs=1e-4)


def test_deviation_and_sobel_kirsch_match_analytic_values_for_ramp():
    ramp = np.tile(np.arange(5)[:, None] / 10, (1, 1, 5))
    vertical_features, horizontal_features = (
        compute_texture_features(ramp),
        compute_texture_features(ramp.swapaxes(1, 2)),
    )
    assert vertical_features["t2_deviation"][0, 2, 2] == pytest.approx(0.1 * np.sqrt(2 / 3))
    assert vertical_features["t2_sobel_kirsch"][0, 2, 2] == pytest.approx(4 * 0.2)
    assert horizontal_features["t2_sobel_kirsch"][0, 2, 2] == pytest.approx(0)


def test_texture_features_clip_out_of_range_intensities():
    image = np.stack([np.full((3, 3), -0.5), np.full((3, 3), 3.0)])
    assert compute_texture_features(image)["haralick_average"][:, 1, 1].tolist() == [0, 127]
