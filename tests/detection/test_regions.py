from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist

from prostate_cad.detection import regions
from prostate_cad.detection.regions import find_local_maxima
from prostate_cad.imaging.volume import Grid, Volume

grow_regions = partial(regions.grow_regions, peak_fraction=0.5)
GRID = Grid.create_axial((9, 40, 60), (3, 1, 1))


def create_blob_map(*amplitudes_and_centres, sigma_mm=3.0):
    positions = GRID.to_position_lps(np.moveaxis(np.indices(GRID.shape), 0, -1))
    blobs = [
        amplitude * np.exp(-((positions - centre) ** 2).sum(-1) / (2 * sigma_mm**2))
        for amplitude, centre in amplitudes_and_centres
    ]
    return Volume(np.max(blobs, axis=0), GRID)


def test_find_local_maxima_suppresses_lower_maximum_within_10_mm():
    likelihood = create_blob_map((0.6, (20, 20, 12)), (0.9, (28, 20, 12)), (0.5, (45, 20, 12)), sigma_mm=1.5)
    assert find_local_maxima(likelihood) == [(4, 20, 28), (4, 20, 45)]


def test_grow_regions_returns_no_regions_for_zero_map():
    assert grow_regions(Volume(np.zeros(GRID.shape), GRID)) == []


def test_grow_regions_thresholds_blob_at_half_maximum():
    (region,) = grow_regions(create_blob_map((0.8, (30, 20, 12)), sigma_mm=5))
    radius_mm = 5 * np.sqrt(2 * np.log(2))
    assert region.mask.sum() * GRID.voxel_ml == pytest.approx(4.19e-3 * radius_mm**3, rel=0.1)
    assert region.centre_lps == pytest.approx((30, 20, 12))


def test_grow_regions_returns_one_region_for_two_connected_peaks():
    assert len(grow_regions(create_blob_map((0.9, (24, 20, 12)), (0.8, (36, 20, 12)), sigma_mm=7))) == 1


@given(st.integers(0, 1000))
def test_grow_regions_returns_disjoint_regions_from_separated_maxima(seed):
    noise = np.random.default_rng(seed).random(GRID.shape)
    likelihood = Volume(ndimage.gaussian_filter(noise, (0.5, 2, 2)) ** 20, GRID)
    assert pdist(GRID.to_position_lps(find_local_maxima(likelihood))).min() >= 10
    grown_regions = grow_regions(likelihood)
    assert np.sum([region.mask for region in grown_regions], axis=0).max() == 1
    assert likelihood.voxels[grown_regions[0].peak_zyx] == likelihood.voxels.max()
