from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.detection.smart_opening import apply_smart_opening, find_opened_regions, merge_overlapping_masks
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((11, 50, 70), (3.0, 1.0, 1.0))
POSITIONS_LPS = GRID.to_position_lps(np.moveaxis(np.indices(GRID.shape), 0, -1))


def create_sphere_mask(centre_zyx, radius_mm):
    return np.linalg.norm(POSITIONS_LPS - GRID.to_position_lps(centre_zyx), axis=-1) <= radius_mm


def test_smart_opening_thresholds_isolated_lesion_at_half_maximum():
    lesion_mask = create_sphere_mask((5, 25, 20), 6)
    likelihood = 0.3 * create_sphere_mask((5, 25, 20), 9) + 0.5 * lesion_mask
    assert (apply_smart_opening(Volume(likelihood, GRID), (5, 25, 20)) == lesion_mask).all()


@pytest.mark.parametrize("seed_zyx", [(5, 25, 20), (5, 25, 25)])
def test_smart_opening_removes_attached_streak_for_any_seed(seed_zyx):
    lesion_mask = create_sphere_mask((5, 25, 20), 7)
    streaked_mask = lesion_mask.copy()
    streaked_mask[5, 24:27, 20:] = True
    opened_mask = apply_smart_opening(Volume(streaked_mask.astype(float), GRID), seed_zyx)
    assert compute_dice(opened_mask, lesion_mask) > 0.9
    assert not opened_mask[:, :, 30:].any()


def test_smart_opening_returns_bounded_region_for_constant_map():
    opened_mask = apply_smart_opening(Volume(np.ones(GRID.shape), GRID), (5, 25, 35))
    assert opened_mask[5, 25, 35]
    assert not (opened_mask & ~create_sphere_mask((5, 25, 35), 21)).any()


def test_find_opened_regions_returns_centres_by_descending_peak():
    likelihood = 0.6 * create_sphere_mask((5, 25, 15), 4) + 0.9 * create_sphere_mask((4, 20, 50), 4)
    centres = [region.centre_lps for region in find_opened_regions(Volume(likelihood, GRID))]
    np.testing.assert_allclose(centres, [(50, 20, 12), (15, 25, 15)])


def test_find_opened_regions_returns_no_regions_for_zero_map():
    assert find_opened_regions(Volume(np.zeros(GRID.shape), GRID)) == []


def create_interval_masks(*intervals):
    return [(np.arange(40) >= start) & (np.arange(40) < stop) for start, stop in intervals]


@pytest.mark.parametrize(
    ("input_intervals", "expected_intervals"),
    [
        ([(0, 10), (5, 15)], [(0, 10), (5, 15)]),
        ([(0, 10), (4, 14)], [(0, 14)]),
        ([(0, 10), (10, 20), (4, 17)], [(0, 20)]),
    ],
)
def test_merge_overlapping_masks_merges_repeatedly_above_half_overlap(input_intervals, expected_intervals):
    np.testing.assert_array_equal(
        merge_overlapping_masks(create_interval_masks(*input_intervals), np.ones(40)),
        create_interval_masks(*expected_intervals),
    )


def test_merge_overlapping_masks_excludes_low_likelihood_periphery():
    lesion_mask, periphery_mask = create_interval_masks((5, 10), (0, 30))
    np.testing.assert_array_equal(
        merge_overlapping_masks([lesion_mask, periphery_mask], 0.2 + lesion_mask), [lesion_mask]
    )


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_opened_regions_contain_peaks_and_overlap_by_at_most_half(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=GRID.shape), (1, 3, 3))
    likelihood = np.maximum(noise, 0) * create_sphere_mask((5, 25, 35), 22)
    regions = find_opened_regions(Volume(likelihood, GRID))
    assert all(region.mask[region.peak_zyx] for region in regions)
    assert likelihood[regions[0].peak_zyx] == likelihood.max()
    for first_mask, second_mask in combinations([region.mask for region in regions], 2):
        assert (first_mask & second_mask).sum() <= min(first_mask.sum(), second_mask.sum()) / 2
