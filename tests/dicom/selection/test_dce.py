"""Selection of DCE phases, and handling of an unusable DCE."""

import pytest

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.imaging.scan import MrSequence, Role
from tests.support.rewriting.study import (
    create_distractor,
    create_later_series,
    get_series_uid,
    set_attributes,
    stack_pixels,
)

DIFFUSION = MrSequence.DIFFUSION


@pytest.mark.parametrize(
    ("corrupt_dce", "expected_reason"),
    [
        (lambda dce: dce.__delitem__(slice(30, None)), "DCE series is missing"),
        (lambda dce: set_attributes(dce, FrameOfReferenceUID="1.2.3"), "frames of reference"),
        (lambda dce: set_attributes(dce, AcquisitionTime=None), "not recorded"),
        (lambda dce: set_attributes(dce[:1], PixelData=b"\0\0"), "cannot be decoded"),
    ],
)
def test_read_scan_keeps_other_sequences_when_dce_is_unusable(dce_study, run_selection, corrupt_dce, expected_reason):
    corrupt_dce(dce_study.dce)

    scan = read_scan(run_selection(dce_study))

    assert expected_reason in scan.unusable_reasons[MrSequence.DCE]
    assert scan.sequences == {MrSequence.T2, DIFFUSION, MrSequence.PROTON_DENSITY}


def test_select_series_lists_considered_series_only_when_dce_is_required(dce_study, run_selection):
    dce_study.dce = []

    optional_reason = run_selection(dce_study).unusable_reasons[MrSequence.DCE]
    required_reason = run_selection(dce_study, sequences=frozenset({MrSequence.DCE})).unusable_reasons[MrSequence.DCE]

    assert optional_reason.endswith("with 5 or more phases.")
    assert required_reason.startswith(f"{optional_reason} Series considered: [1] It is T2-weighted (")
    assert "[4] It is a proton-density gradient echo (" in required_reason


def test_select_series_ignores_duplicate_dce_series(dce_study, run_selection):
    for series_number in (20, 21, 22):
        dce_study.distractors += create_later_series(dce_study.dce, series_number, delay_s=0)

    selection = run_selection(dce_study)

    assert selection.series_uids[Role.DCE] == get_series_uid(dce_study.dce)
    assert list(selection.dce.times_s) == [0, 7, 14, 21, 28, 35]


def test_read_scan_drops_incomplete_last_phase(dce_study, run_selection):
    del dce_study.dce[-6:]

    scan = read_scan(run_selection(dce_study))

    assert (scan.dce.times_s.tolist(), scan.gaps) == ([0, 7, 14, 21, 28], ())
    assert "Incomplete phases" in scan.warnings[0]


def test_select_series_selects_water_image_of_dixon_dce(dce_study, run_selection):
    water_images = dce_study.dce
    for series_number, image_type in enumerate(("IP", "OP", "F")):
        dce_study.distractors += create_distractor(
            water_images, -series_number, delay_s=0, ImageType=["DERIVED", "PRIMARY", image_type]
        )
    set_attributes(water_images, ImageType=["DERIVED", "PRIMARY", "W"])

    assert run_selection(dce_study).series_uids[Role.DCE] == get_series_uid(water_images)


@pytest.mark.parametrize(("slope", "bytes_per_voxel"), [(1, 2), (0.25, 4)])
def test_read_scan_stores_dce_as_uint16_unless_rescaled(dce_study, run_selection, slope, bytes_per_voxel):
    last_phase = list(dce_study.dce_by_time.values())[-1]
    set_attributes(last_phase, RescaleSlope=slope, RescaleIntercept=0)

    frames = read_scan(run_selection(dce_study)).dce.frames

    assert frames.itemsize == bytes_per_voxel
    assert (frames[-1] == slope * stack_pixels(last_phase)).all()
