"""Tests of the default gland network. Every comparison with the ground truth uses a held-out patient."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.detection.segmentation.segmenter import compute_dice, hash_patient_id
from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Grid, Volume
from prostate_cad.training.evaluation.perturbations import VALID_PERTURBATIONS
from tests.support.glands import load_default_network, load_real_example

PATIENT_ID = "ProstateX-0007"


@pytest.fixture(scope="module")
def network():
    return load_default_network().exclude_patient(PATIENT_ID)


@pytest.fixture(scope="module")
def example(real_data_directory):
    return load_real_example(real_data_directory, PATIENT_ID)


@pytest.fixture(scope="module")
def zones(network, example):
    return network.segment(example.t2)


def test_segment_returns_both_zones_on_t2_grid(example, zones):
    assert zones.grid is example.t2.grid
    assert zones.voxels.dtype == np.uint8
    assert compute_dice(zones.voxels > 0, example.zones.voxels > 0) > 0.9
    assert compute_dice(zones.voxels == 1, example.zones.voxels == 1) > 0.75


def test_segment_matches_ground_truth_for_t2_stored_flipped(real_data_directory):
    example = load_real_example(real_data_directory, "decathlon-29")
    zones = load_default_network().exclude_patient(example.patient).segment(example.t2)
    assert compute_dice(zones.voxels > 0, example.zones.voxels > 0) > 0.88


@pytest.mark.parametrize("perturbation_name", VALID_PERTURBATIONS)
def test_segment_is_robust_to_valid_perturbation(network, example, perturbation_name):
    t2, ground_truth = VALID_PERTURBATIONS[perturbation_name](example.t2, example.zones)
    assert compute_dice(network.segment(t2).voxels > 0, ground_truth.voxels > 0) > 0.85


def test_segment_returns_mirrored_zones_for_mirrored_t2(network, example, zones):
    mirrored_zones = network.segment(example.t2.with_voxels(example.t2.voxels[..., ::-1]))
    assert np.count_nonzero(mirrored_zones.voxels[..., ::-1] != zones.voxels) < 10


@pytest.mark.parametrize("scale", [1e-9, 3e4])
def test_segment_is_invariant_to_intensity_scale(network, example, zones, scale):
    scaled_zones = network.segment(example.t2.with_voxels(example.t2.voxels * scale))
    assert np.count_nonzero(scaled_zones.voxels != zones.voxels) < 10


def test_segment_returns_same_gland_for_z_scored_t2_with_nans(network, example, zones):
    voxels = (example.t2.voxels - example.t2.voxels.mean()) / example.t2.voxels.std()
    voxels[:, :5] = np.nan
    predicted_zones = network.segment(example.t2.with_voxels(voxels))
    assert compute_dice(predicted_zones.voxels > 0, zones.voxels > 0) > 0.98


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 64), (20, 64, 64)])
@pytest.mark.parametrize("value", [0, 100, np.nan])
def test_predict_gland_returns_low_confidence_for_blank_image(network, shape, value):
    blank_image = Volume(np.full(shape, value, np.float32), Grid.create_axial(shape, (3, 1, 1)))
    assert network.predict_gland(blank_image).confidence < 0.5


def test_exclude_patient_leaves_one_member_for_training_patient():
    network = load_default_network()
    member_counts = Counter(key for member in network.members for key in member.patient_keys)
    assert set(member_counts.values()) == {2}
    patient_ids = (PATIENT_ID, "ProstateX-0000", "ProstateX-0041", "decathlon-29")
    assert {len(network.exclude_patient(patient_id).members) for patient_id in patient_ids} == {1}
    assert len(network.exclude_patient("unknown-patient").members) == 3


def test_exclude_patient_raises_if_all_members_were_trained_on_patient(network):
    member = replace(network.members[0], patient_keys=frozenset({hash_patient_id("training-patient")}))
    with pytest.raises(UserError, match="Every member"):
        GlandNetwork((member,)).exclude_patient("training-patient")


def test_network_is_picklable_after_inference(network, example, zones):
    unpickled_network = pickle.loads(pickle.dumps(network))
    assert np.array_equal(unpickled_network.segment(example.t2).voxels, zones.voxels)
