import numpy as np
import pytest
from scipy import ndimage

from prostate_cad.detection.features.gaussian import ScaleSpace, compute_texture_bank
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((3, 101, 141), (3.0, 1.0, 0.7))


def test_texture_bank_has_six_derivatives_at_five_scales():
    names = list(compute_texture_bank(Volume(np.zeros(GRID.shape), GRID)))
    assert len(names) == 30
    assert {name.split("_")[2] for name in names} == {"2.0mm", "2.8mm", "4.0mm", "5.7mm", "8.0mm"}


def test_texture_bank_returns_scale_normalized_derivatives_of_polynomial():
    offsets_mm = GRID.to_position_lps(np.moveaxis(np.indices(GRID.shape), 0, -1)) - GRID.centre_lps
    x, y = offsets_mm[..., 0], offsets_mm[..., 1]
    features = compute_texture_bank(Volume(2 * x - 3 * y + 0.5 * x**2 + 0.25 * x * y - y**2, GRID))
    for axes, derivative in {"x": 2, "y": -3, "xx": 1, "xy": 0.25, "yy": -2}.items():
        actual_value = features[f"t2_L{axes}_4.0mm"][1, 50, 70]
        assert actual_value == pytest.approx(derivative * 4 ** len(axes), rel=1e-3)


def test_texture_bank_filters_slices_independently():
    voxels = np.zeros(GRID.shape)
    voxels[0] = np.random.default_rng(0).random(GRID.shape[1:])
    assert not any(values[1:].any() for values in compute_texture_bank(Volume(voxels, GRID)).values())


def test_scale_space_matches_scipy_gaussian_filter_within_box():
    voxels, box = np.random.default_rng(0).random(GRID.shape), np.s_[1:, :40, 30:90]
    expected_voxels = ndimage.gaussian_filter(voxels, 4 / GRID.spacing_mm, mode="nearest")[box]
    actual_voxels = ScaleSpace(Volume(voxels, GRID), 4, box).compute_derivative("")
    np.testing.assert_allclose(actual_voxels, expected_voxels, atol=1e-5)


def test_scale_space_returns_zero_curvature_for_constant_thick_slices():
    scale_space = ScaleSpace(Volume(np.full(GRID.shape, 1000.0), GRID), 2)
    assert np.abs(scale_space.compute_derivative("zz")).max() < 1e-3
