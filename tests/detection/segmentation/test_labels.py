import numpy as np

from prostate_cad.detection.segmentation.labels import build_zone_labels, find_largest_regions
from prostate_cad.imaging.volume import Grid, Volume


def test_find_largest_regions_sorts_by_summed_probability():
    probability = np.array([[[0.6, 0.6, 0, 0.9, 0, 1, 1]]])
    first_mask, second_mask = find_largest_regions(probability, 0.5, max_count=2)
    assert (np.flatnonzero(first_mask).tolist(), np.flatnonzero(second_mask).tolist()) == ([5, 6], [0, 1])


def test_build_zone_labels_fills_hole_and_drops_disconnected_voxels():
    grid = Grid.create_axial((3, 16, 16), (3, 1, 1))
    expected_labels = np.zeros(grid.shape, np.uint8)
    expected_labels[:, 2:8, 2:10], expected_labels[:, 8:10, 2:10] = 2, 1
    probabilities = np.stack([expected_labels == 1, expected_labels == 2]).astype(np.float32)
    probabilities[1, :, 4:6, 4:6] = 0
    probabilities[1, :, 4, 11] = 1
    (gland_mask,) = find_largest_regions(probabilities.sum(axis=0), 0.5, max_count=1)
    assert np.array_equal(build_zone_labels(probabilities, Volume(gland_mask, grid), grid).voxels, expected_labels)
