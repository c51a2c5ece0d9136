"""Interpolation of missing slices, and rejection messages for defective series."""

import random

import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence, Role
from tests.support.rewriting import storage, vendors
from tests.support.rewriting.study import set_attributes, sort_by_z, translate_images

DIFFUSION = MrSequence.DIFFUSION


@pytest.mark.parametrize("role", [Role.T2, Role.ADC, Role.DWI, Role.PROTON_DENSITY, Role.DCE])
def test_read_scan_interpolates_and_reports_missing_slice(dce_study, run_selection, role):
    images = getattr(dce_study, role.value)
    removed_image = images.pop(4)

    scan = read_scan(run_selection(dce_study))

    (gap,) = scan.gaps
    distance_mm = (np.array(removed_image.ImagePositionPatient, float) - gap.position_lps) @ gap.normal_lps
    assert (gap.role, gap.thickness_mm, distance_mm) == (role, pytest.approx(3), pytest.approx(0, abs=1e-3))
    if role is Role.T2:
        assert np.array_equal(scan.t2.voxels[4], (scan.t2.voxels[3] + scan.t2.voxels[5]) / 2)


def test_read_scan_reports_gaps_when_one_b_value_lacks_end_slices(study, run_selection):
    vendors.split_dwi_by_b_value(study)
    del study.dwi[-2:]

    assert len(read_scan(run_selection(study)).gaps) == 2


@pytest.mark.parametrize("role", [Role.ADC, Role.DWI])
def test_read_scan_reports_gaps_when_adc_or_dwi_lacks_end_slices(study, run_selection, role):
    images = sort_by_z(getattr(study, role.value))
    images_per_slice = len(images) // len(study.adc)
    setattr(study, role.value, images[images_per_slice:-images_per_slice])

    gaps = read_scan(run_selection(study)).gaps

    assert [gap.role for gap in gaps] == [role, role]
    for gap, removed_image in zip(gaps, (images[0], images[-1]), strict=True):
        distance_mm = (np.array(removed_image.ImagePositionPatient, float) - gap.position_lps) @ gap.normal_lps
        assert distance_mm == pytest.approx(0, abs=1e-3)


def test_read_scan_accepts_position_jitter(study, run_selection):
    rng = random.Random(0)
    for image in study.images:
        translate_images([image], [rng.uniform(-0.1, 0.1) for _ in range(3)])

    scan = read_scan(run_selection(study))

    assert (scan.gaps, list(scan.dwi)) == ((), [50, 800])
    assert scan.t2.grid.spacing_mm[0] == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("offset_lps", "expected_reason"), [((0, 0, 1.4), "unevenly spaced"), ((4, 0, 0), "shifted against")]
)
def test_select_series_rejects_misaligned_slices(study, run_selection, offset_lps, expected_reason):
    translate_images(study.t2[5:6], offset_lps)

    assert expected_reason in run_selection(study).rejection_reason


@pytest.mark.parametrize("series_field", ["t2", "dwi", "adc"])
def test_read_scan_marks_diffusion_unusable_for_different_frame_of_reference(study, run_selection, series_field):
    set_attributes(getattr(study, series_field), FrameOfReferenceUID="1.2.3")

    assert "different frames of reference" in read_scan(run_selection(study)).unusable_reasons[DIFFUSION]


def test_read_scan_rejects_two_patient_ids_without_disclosing_them(study, run_selection):
    study.adc[0].PatientID = "SOMEONE-ELSE"

    with pytest.raises(NotAnalysableError, match="2 different patient IDs") as exc_info:
        read_scan(run_selection(study))

    assert "SOMEONE" not in str(exc_info.value)


@pytest.mark.parametrize("invalid_attributes", [{"PixelData": b"\0" * 100}, {"Columns": 50}, {"BitsAllocated": 12}])
def test_read_scan_names_series_when_pixel_data_mismatches_header(study, run_selection, invalid_attributes):
    set_attributes(study.adc, **invalid_attributes)
    assert "ADC (series 3, " in read_scan(run_selection(study)).unusable_reasons[DIFFUSION]

    set_attributes(study.t2, **invalid_attributes)
    with pytest.raises(NotAnalysableError, match=r"T2 \(series 1, .* cannot be decoded"):
        read_scan(run_selection(study))


def test_read_scan_names_corrupt_compressed_instance(study, run_selection):
    storage.compress_jpeg2000(study.t2, uid.JPEG2000Lossless)
    study.t2[6].PixelData = encapsulate([bytes(800)])

    with pytest.raises(NotAnalysableError, match=rf"{study.t2[6].SOPInstanceUID}\) cannot be decoded"):
        read_scan(run_selection(study))


def test_read_scan_names_unsupported_transfer_syntax(study, run_selection):
    storage.compress_jpeg2000(study.t2[:1], uid.JPEG2000Lossless)
    study.t2[0].file_meta.TransferSyntaxUID = uid.MPEG2MPML

    with pytest.raises(NotAnalysableError, match=r"MPEG2.* is not supported"):
        read_scan(run_selection(study))
