import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.segmentation.mantra import Mantra
from prostate_cad.detection.segmentation.mantra.attributes import AttributeImage
from prostate_cad.detection.segmentation.mantra.box import apply_corrections, compute_corrections, fit_box
from prostate_cad.detection.segmentation.mantra.shape import RAY_DIRECTIONS, compute_normals, extract_landmarks
from prostate_cad.detection.segmentation.mantra.texture import compute_combined_mi
from prostate_cad.detection.segmentation.segmenter import compute_dice, hash_patient_id
from tests.support.glands import create_synthetic_example, load_real_example


@pytest.fixture(scope="module")
def mantra():
    return Mantra.load(get_default_bundle_directory() / Mantra.FILE_NAME)


def test_mantra_meets_minimum_median_dice_on_held_out_patients(mantra, real_data_directory):
    dice_scores = []
    for patient_id in ("decathlon-10", "decathlon-29", "decathlon-37"):
        example = load_real_example(real_data_directory, patient_id)
        zones = mantra.exclude_patient(patient_id).segment(example.t2).voxels
        dice_scores.append(compute_dice(zones > 0, example.zones.voxels > 0))
        peripheral_y, transition_y = (np.nonzero(zones == zone)[1].mean() for zone in (1, 2))
        assert peripheral_y > transition_y
    assert np.median(dice_scores) >= 0.83


def test_mantra_segments_off_centre_gland_at_low_gain(mantra, real_data_directory):
    example = load_real_example(real_data_directory, "ProstateX-0009")
    corner_box = (slice(None), slice(110, None), slice(None, -110))
    t2 = example.t2.crop(corner_box)
    zones = mantra.exclude_patient(example.patient).segment(t2.with_voxels(t2.voxels / 1000))
    assert compute_dice(zones.voxels > 0, example.zones.voxels[corner_box] > 0) > 0.85


def test_exclude_patient_drops_models_trained_on_patient(mantra):
    key = hash_patient_id("ProstateX-0000")
    assert key in mantra.models[0].patient_keys
    assert [key in model.patient_keys for model in mantra.exclude_patient("ProstateX-0000").models] == [False]
    assert mantra.exclude_patient("unknown-patient").models == mantra.models


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_label_zones_reconstructs_gland_from_extracted_landmarks(mantra, seed):
    zones = create_synthetic_example(seed).zones
    gland = zones.with_voxels(zones.voxels > 0)
    landmarks = extract_landmarks(gland, fit_box(np.argwhere(gland.voxels) * gland.grid.spacing_mm))
    assert compute_dice(mantra.models[0].shape.label_zones(landmarks, gland.grid).voxels > 0, gland.voxels) > 0.95


def test_compute_normals_returns_radial_directions_for_sphere():
    assert (compute_normals(20 * RAY_DIRECTIONS + 7) * RAY_DIRECTIONS).sum(axis=1).min() > 0.99


def test_apply_corrections_maps_box_to_true_box():
    initial_boxes, true_box = np.array([[[0.0, 0, 0], [10, 20, 30]]]), np.array([[3.0, -4, 5], [25, 15, 20]])
    assert apply_corrections(initial_boxes, compute_corrections(initial_boxes, true_box))[0] == pytest.approx(true_box)


def test_sample_points_matches_scipy_inside_and_outside_image():
    rng = np.random.default_rng(0)
    image = AttributeImage(rng.random((3, 4, 5, 2), np.float32), np.array([3.0, 1.0, 2.0]))
    points = rng.uniform(-2, 10, (100, 3))
    expected_values = ndimage.map_coordinates(
        image.values[..., 1], (points / image.spacing_mm).T, order=1, mode="nearest"
    )
    assert image.sample_points(points)[:, 1] == pytest.approx(expected_values, abs=1e-5)


def test_combined_mi_sums_independent_attributes_under_linear_mixing():
    first_patch, noise = np.random.default_rng(0).normal(size=(2, 50_000, 2))
    correlations = np.array([0.6, 0.8])
    second_patch = (first_patch * correlations + noise * np.sqrt(1 - correlations**2)) @ [[1, 2], [-3, 1]]
    expected_nats = -np.log(0.64 * 0.36) / 2
    assert compute_combined_mi(first_patch, second_patch) == pytest.approx(expected_nats, abs=0.02)
