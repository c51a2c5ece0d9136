import numpy as np
import pytest

from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.segmentation.atlas import Atlas, compute_simple_weights
from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.imaging.volume import Grid, Volume
from tests.support.glands import load_real_example


@pytest.fixture(scope="module")
def atlas():
    return Atlas.load(get_default_bundle_directory() / Atlas.FILE_NAME)


def test_default_templates_average_disjoint_groups_of_at_least_five_patients(atlas):
    patient_groups = [template.patient_keys for template in atlas.templates]
    assert min(map(len, patient_groups)) >= 5
    assert len(frozenset.union(*patient_groups)) == sum(map(len, patient_groups))


def test_atlas_segments_zones_of_held_out_patient(atlas, real_data_directory):
    example = load_real_example(real_data_directory, "ProstateX-0007")
    held_out_atlas = atlas.exclude_patient(example.patient)
    zones = held_out_atlas.segment(example.t2)
    assert len(held_out_atlas.templates) == len(atlas.templates) - 1
    assert compute_dice(zones.voxels > 0, example.zones.voxels > 0) > 0.83
    assert compute_dice(zones.voxels == 1, example.zones.voxels == 1) > 0.6


def test_atlas_segments_blank_image_without_error(atlas):
    blank_image = Volume(np.zeros((4, 20, 20)), Grid.create_axial((4, 20, 20), (3, 1, 1)))
    assert Atlas(atlas.templates[:1]).segment(blank_image).voxels.shape == (4, 20, 20)


def create_interval_masks(*intervals):
    return [(np.arange(30) >= start) & (np.arange(30) < stop) for start, stop in intervals]


def test_simple_weights_exclude_outlier_and_are_proportional_to_dice():
    weights = compute_simple_weights(
        create_interval_masks((0, 10), (20, 30), (0, 10), (0, 10), (2, 12)), initial_count=5
    )
    assert weights == pytest.approx(np.array([1, 0, 1, 1, 0.8]) / 3.8, abs=1e-4)


def test_simple_weights_favour_initial_masks_over_majority():
    weights = compute_simple_weights(create_interval_masks(*[(0, 10)] * 4, *[(20, 30)] * 6), initial_count=3)
    assert weights == pytest.approx([0.25] * 4 + [0] * 6)
