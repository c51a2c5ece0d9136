import numpy as np
import pytest

from prostate_cad.detection.features.anatomy import compute_relative_distance, compute_relative_positions
from prostate_cad.imaging.volume import Grid, Volume


def create_cuboid_gland(box):
    voxels = np.zeros((9, 15, 25), np.uint8)
    voxels[box] = 1
    return Volume(voxels, Grid.create_axial(voxels.shape, (3.0, 1.0, 1.0)))


def test_relative_positions_range_from_0_to_1_across_gland():
    positions = compute_relative_positions(create_cuboid_gland(np.s_[1:6, 2:13, 2:23]))
    assert [values[1, 2, 2] for values in positions.values()] == [0, 0, 0]
    assert [values[5, 12, 22] for values in positions.values()] == [1, 1, 1]
    assert positions["position_x"][3, 7, 7] == 0.25


def test_relative_distance_divides_distance_mm_by_maximum():
    distance = compute_relative_distance(create_cuboid_gland(np.s_[1:8, 2:13, 2:23]))
    assert distance[4, 7, 12] == 1  # 5 mm from the anterior and posterior boundaries.
    assert distance[4, 2, 12] == 0
    assert distance[2, 7, 12] == pytest.approx(3 / 5)


def test_anatomy_features_are_finite_for_single_slice_gland():
    gland = create_cuboid_gland(np.s_[4, 2:13, 2:23])
    assert np.isfinite([compute_relative_distance(gland), *compute_relative_positions(gland).values()]).all()
