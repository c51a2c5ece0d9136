import numpy as np
import pydicom
import pytest

from prostate_cad.detection.segmentation.network import GlandSegmentation
from prostate_cad.detection.segmentation.validation import check_anatomy, check_gland_overlap
from prostate_cad.dicom.synthetic.images import Phantom, simulate_t2
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Grid, Volume
from prostate_cad.training.evaluation.perturbations import INVALID_PERTURBATIONS, truncate_gland
from tests.support.glands import load_default_network, load_real_example


@pytest.fixture(scope="module")
def network():
    return load_default_network()


@pytest.fixture(scope="module")
def example(real_data_directory):
    return load_real_example(real_data_directory, "ProstateX-0012")


def check_t2_anatomy(network, t2):
    return check_anatomy(network.predict_gland(t2), t2)


def check_cuboid_anatomy(box, spacing_mm=(3, 1, 1), confidence=1.0, agreement=1.0):
    zones = Volume(np.zeros((20, 80, 80), np.uint8), Grid.create_axial((20, 80, 80), spacing_mm))
    zones.voxels[box] = 2
    return check_anatomy(GlandSegmentation(zones, confidence, agreement, outside_fraction=0.0), zones)


def test_check_anatomy_returns_no_warnings_for_valid_t2(network, example):
    assert check_t2_anatomy(network, example.t2) == ()


def test_check_anatomy_accepts_synthetic_study(network):
    assert check_t2_anatomy(network, simulate_t2(Phantom("right", 3, 15, 1.2)).to_canonical()) == ()


@pytest.mark.parametrize("patient_id", ["ProstateX-0003", "decathlon-29"])
def test_check_anatomy_warns_for_gland_in_first_or_last_slice(network, real_data_directory, patient_id):
    (warning,) = check_t2_anatomy(network, load_real_example(real_data_directory, patient_id).t2)
    assert "touches the T2's" in warning
    assert "lowest slice" in warning or "highest slice" in warning


def test_check_anatomy_warns_for_4_percent_truncation(network, example):
    t2, _ = truncate_gland(example.t2, example.zones, 1, 1, 0.04)
    (warning,) = check_t2_anatomy(network, t2)
    assert "front edge" in warning


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("axis", range(3))
def test_check_anatomy_rejects_30_percent_truncation(network, example, axis, direction):
    t2, _ = truncate_gland(example.t2, example.zones, axis, direction, 0.3)
    with pytest.raises(NotAnalysableError, match="of the gland lies outside the T2's field of view"):
        check_t2_anatomy(network, t2)


def test_check_anatomy_treats_blank_slices_as_outside_field_of_view(network, example):
    voxels = example.t2.voxels.copy()
    voxels[: round(np.nonzero(example.zones.voxels)[0].mean()) - 1] = 0
    with pytest.raises(NotAnalysableError, match="of the gland lies outside the T2's field of view"):
        check_t2_anatomy(network, example.t2.with_voxels(voxels))


@pytest.mark.parametrize("perturbation_name", INVALID_PERTURBATIONS)
def test_check_anatomy_rejects_invalid_perturbation(network, example, perturbation_name):
    t2, _ = INVALID_PERTURBATIONS[perturbation_name](example.t2, example.zones)
    with pytest.raises(NotAnalysableError, match="No prostate was found"):
        check_t2_anatomy(network, t2)


@pytest.mark.parametrize("pixel_spacing_mm", [3.0, 1.0], ids=["original_scale", "gland_scale"])
def test_check_anatomy_rejects_head_image(network, unpack_archive, pixel_spacing_mm):
    files = sorted(unpack_archive("vendors").glob("**/siemens-xa-enhanced-dwi/**/*.dcm"))
    voxels = pydicom.dcmread(files[0]).pixel_array
    with pytest.raises(NotAnalysableError, match="No prostate was found"):
        check_t2_anatomy(
            network, Volume(voxels, Grid.create_axial(voxels.shape, (3, pixel_spacing_mm, pixel_spacing_mm)))
        )


def test_check_gland_overlap_rejects_shifted_segmentation(example):
    segmentation = GlandSegmentation(example.zones, 1.0, 1.0, 0.0)
    check_gland_overlap(example.zones, segmentation, "atlas")
    shifted_zones = example.zones.with_voxels(np.roll(example.zones.voxels, 70, axis=2))
    with pytest.raises(NotAnalysableError, match="atlas method's segmentation does not match"):
        check_gland_overlap(shifted_zones, segmentation, "atlas")


def test_check_anatomy_rejects_low_ensemble_agreement():
    with pytest.raises(NotAnalysableError, match="could not be segmented reliably"):
        check_cuboid_anatomy(np.s_[5:15, 20:60, 20:60], agreement=0.6)


@pytest.mark.parametrize(
    ("box", "options", "expected_text"),
    [
        (np.s_[5:15, 20:60, 20:60], {"confidence": 0.8}, "outline is uncertain"),
        (np.s_[5:15, 20:60, 20:60], {"spacing_mm": (6, 1, 1)}, "slices 6.0 mm apart"),
        (np.s_[5:15, 20:40, 20:35], {}, "A gland of 9 mL"),
        (np.s_[5:15, 20:60, 40:], {}, "left edge"),
        (np.s_[:10, 40:, 20:60], {}, "lowest slice and back edge"),
    ],
)
def test_check_anatomy_warns_for_minor_defect(box, options, expected_text):
    (warning,) = check_cuboid_anatomy(box, **options)
    assert expected_text in warning
