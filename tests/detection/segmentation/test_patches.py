import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.detection.segmentation import patches
from prostate_cad.imaging.volume import Grid, Volume

spacing_strategy = st.tuples(st.floats(0.5, 7), st.floats(0.3, 2), st.floats(0.3, 2))


def compute_positions_lps(grid):
    return grid.to_position_lps(np.moveaxis(np.indices(grid.shape), 0, -1))


def test_regrid_volume_preserves_linear_ramp():
    grid = Grid.create_axial((9, 40, 50), (3, 0.5, 0.4), (10, -20, 5))
    target_grid = grid.with_spacing((1.5, 1, 1.2), (7, 8, 9), grid.centre_lps + np.array([1, -2, 0.7]))
    slope = np.array([1.0, 2.0, 3.0])
    ramp = patches.regrid_volume(Volume(compute_positions_lps(grid) @ slope, grid), target_grid)
    assert ramp.voxels == pytest.approx(compute_positions_lps(target_grid) @ slope, abs=1e-3)


def test_regrid_volume_averages_stripes_when_downsampling():
    grid = Grid.create_axial((1, 4, 40), (3, 0.5, 0.5))
    stripes = Volume(np.broadcast_to(np.arange(40) % 2, grid.shape), grid)
    coarse_volume = patches.regrid_volume(stripes, grid.crop(np.s_[:, :, 4:36:4]))
    assert coarse_volume.voxels == pytest.approx(0.5)


def test_regrid_volume_returns_zero_outside_image():
    grid = Grid.create_axial((2, 2, 2), (1, 1, 1))
    padded_volume = patches.regrid_volume(Volume(np.ones(grid.shape), grid), grid.with_spacing((1, 1, 1), (4, 4, 4)))
    assert np.array_equal(padded_volume.voxels, np.pad(np.ones((2, 2, 2)), 1))


@pytest.mark.parametrize(("slice_spacing_mm", "expected_step_mm"), [(3, 3), (4, 4), (5, 2.5), (1, 3), (2, 4), (9, 3)])
def test_get_slice_step_scales_spacing_by_integer_factor(slice_spacing_mm, expected_step_mm):
    assert patches.get_slice_step_mm(Grid.create_axial((5, 5, 5), (slice_spacing_mm, 1, 1))) == pytest.approx(
        expected_step_mm
    )


@given(spacing_strategy, st.floats(-20, 20), st.floats(10, 120))
def test_build_patch_grid_aligns_with_slices_and_covers_extent(spacing_mm, offset_mm, extent_mm):
    grid = Grid.create_axial((20, 100, 100), spacing_mm)
    patch_grid = patches.build_patch_grid(grid, grid.centre_lps + offset_mm, [extent_mm] * 3, 1.0)
    first_slice_index = grid.to_index_zyx(patch_grid.origin_lps)[0]
    assert first_slice_index == pytest.approx(round(first_slice_index), abs=1e-6)
    assert (patch_grid.spacing_mm * patch_grid.shape > extent_mm - 0.1).all()
    assert patch_grid.shape[1] % 16 == patch_grid.shape[2] % 16 == 0


@given(st.floats(1e-3, 1e4))
def test_local_contrast_is_invariant_to_intensity_scale(scale):
    patch = np.random.default_rng(0).random((4, 16, 16), np.float32)
    expected_channels = patches.compute_local_contrast(patch, 1.0)
    assert patches.compute_local_contrast(patch * scale, 1.0) == pytest.approx(expected_channels, abs=1e-4)


def test_local_contrast_is_constant_up_to_edge_of_uniform_image():
    contrast, valid_mask = patches.compute_local_contrast(np.pad(np.ones((4, 16, 16), np.float32), 8), 1.0)
    assert np.ptp(contrast[valid_mask > 0]) < 1e-4
    assert valid_mask.sum() == 4 * 16 * 16
