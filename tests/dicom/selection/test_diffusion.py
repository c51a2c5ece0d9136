"""Selection of DWI and ADC, with their b-values and intensity scales."""

import re

import numpy as np
import pytest

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.selection.rules import SiteRules
from prostate_cad.imaging.scan import MrSequence, Role
from tests.support.rewriting import vendors
from tests.support.rewriting.study import (
    copy_images,
    create_distractor,
    create_later_series,
    get_series_uid,
    set_attributes,
    sort_by_z,
    stack_pixels,
    transform_pixels,
)

DIFFUSION = MrSequence.DIFFUSION


def test_select_series_pairs_repeated_dwi_with_matching_adc(study, run_selection):
    dwi, adc = create_later_series(study.dwi, 12), create_later_series(study.adc, 13)
    study.distractors = dwi + adc

    latest_selection, earliest_selection = (
        run_selection(study),
        run_selection(study, rules=SiteRules(repeated="earliest")),
    )

    assert (latest_selection.series_uids[Role.DWI], latest_selection.series_uids[Role.ADC]) == (
        get_series_uid(dwi),
        get_series_uid(adc),
    )
    assert earliest_selection.series_uids[Role.ADC] == get_series_uid(study.adc)
    assert "series 12 rather than series 2" in latest_selection.notes["dwi_series"]


def test_select_series_prefers_complete_dwi_to_partial_repeat(study, run_selection):
    study.distractors = create_later_series(sort_by_z(study.dwi)[:12], 12)

    assert run_selection(study).series_uids[Role.DWI] == get_series_uid(study.dwi)


def test_select_series_ignores_adc_of_other_acquisition(study, run_selection):
    study.distractors = create_later_series(study.dwi, 12)

    selection = run_selection(study)

    assert Role.ADC not in selection.series_uids
    assert "computed" in selection.notes["adc_series"]


def test_select_series_prefers_scanner_adc_to_later_map(study, run_selection):
    study.distractors = create_distractor(study.adc, 500, delay_s=0)

    selection = run_selection(study)

    assert selection.series_uids[Role.ADC] == get_series_uid(study.adc)
    assert "series 3 rather than series 500" in selection.notes["adc_series"]


def test_select_series_prefers_adc_source_to_separate_high_b_scan(study, run_selection):
    study.distractors = create_distractor(study.dwi, 12, EchoTime=85)
    set_attributes([image for image in study.distractors if image.true_b_value == 800], DiffusionBValue=2000)

    assert list(read_scan(run_selection(study)).dwi) == [50, 800]


def test_select_series_requires_two_b_values_without_adc(study, run_selection):
    study.adc = []
    assert DIFFUSION in read_scan(run_selection(study)).sequences

    study.dwi = study.dwi_by_b_value[800]
    assert "ADC map is missing" in run_selection(study).unusable_reasons[DIFFUSION]


def test_select_series_marks_diffusion_unusable_without_dwi(study, run_selection):
    study.dwi = []

    assert "only an ADC map" in run_selection(study).unusable_reasons[DIFFUSION]


def test_select_series_lists_considered_series_when_diffusion_is_missing(study, run_selection):
    set_attributes(study.dwi, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])

    selection = run_selection(study)

    reason = selection.unusable_reasons[DIFFUSION]
    assert reason.startswith("The diffusion series is missing")
    assert "[1] It is T2-weighted (" in reason
    assert r"[2] It is a mosaic (ImageType=ORIGINAL\PRIMARY\MOSAIC, " in reason
    assert "[3] It is an ADC map (" in reason
    assert selection.usage_by_series[get_series_uid(study.adc)].unused_reason.endswith("only an ADC map.")


def test_select_series_lists_b_value_when_adc_is_missing(study, run_selection):
    study.dwi, study.adc = study.dwi_by_b_value[800], []

    reason = run_selection(study).unusable_reasons[DIFFUSION]

    assert re.search(r"\[2\] It is diffusion-weighted \(.*DiffusionBValue=800\)", reason)


def test_select_series_uses_calculated_high_b_only_without_acquired_dwi(real_template, run_selection):
    study = real_template.crop_slices().create_study()
    assert Role.HIGH_B not in run_selection(study).series_uids

    study.dwi = []
    scan = read_scan(run_selection(study))
    assert scan.high_b_value == 1400
    assert DIFFUSION in scan.sequences

    vendors.remove_private_tags(study)  # The high-b SequenceName, *ep_b50_800, is not a b-value.
    assert "b-values" in run_selection(study).unusable_reasons[DIFFUSION]


def create_directional_images(images, scales):
    directional_images = []
    for axis, scale in enumerate(scales):
        gradient = np.eye(3)[axis].tolist()
        image_copies = copy_images(images, axis, DiffusionGradientOrientation=gradient, BitsStored=16, HighBit=15)
        directional_images += transform_pixels(image_copies, lambda pixels, scale=scale: pixels * np.uint16(scale))
    return directional_images


def test_read_scan_combines_directions_by_geometric_mean(study, run_selection):
    low_b_images, high_b_images = study.dwi_by_b_value.values()
    study.dwi = low_b_images + create_directional_images(high_b_images, (1, 2, 4))
    set_attributes(study.dwi[-5:], DiffusionBValue=805)

    selection = run_selection(study)

    assert read_scan(selection).dwi[800].voxels == pytest.approx(2 * stack_pixels(high_b_images), rel=1e-5)
    assert "geometric mean" in selection.notes["dwi_series"]


def test_read_scan_prefers_scanner_trace_to_directional_images(study, run_selection):
    high_b_images = study.dwi_by_b_value[800]
    study.dwi += create_directional_images(high_b_images, (2, 3, 4))

    assert np.array_equal(read_scan(run_selection(study)).dwi[800].voxels, stack_pixels(high_b_images))


def test_read_scan_reports_gap_when_slice_lacks_direction(study, run_selection):
    low_b_images, high_b_images = study.dwi_by_b_value.values()
    study.dwi = low_b_images + create_directional_images(high_b_images, (1, 2, 4))
    del study.dwi[-5]

    assert [gap.role for gap in read_scan(run_selection(study)).gaps] == [Role.DWI]


@pytest.mark.parametrize("defect", ["all_absent", "low_absent", "all_zero"])
def test_read_scan_marks_diffusion_unusable_for_unknown_b_values(study, run_selection, defect):
    images = study.dwi_by_b_value[50] if defect == "low_absent" else study.dwi
    set_attributes(images, DiffusionBValue=0 if defect == "all_zero" else None, SeriesDescription="DWI b50 b800")

    scan = read_scan(run_selection(study))

    assert "b-values of series 2 are unknown" in scan.unusable_reasons[DIFFUSION]
    assert DIFFUSION not in scan.sequences


def test_read_scan_treats_ge_images_without_b_value_as_b0(study, run_selection):
    set_attributes(study.images, Manufacturer="GE MEDICAL SYSTEMS")
    set_attributes(study.dwi_by_b_value[50], DiffusionBValue=None)

    scan = read_scan(run_selection(study))

    assert list(scan.dwi) == [0, 800]
    assert "taken as b 0" in scan.warnings[0]


def test_read_scan_reverses_philips_display_scaling(study, run_selection):
    low_b_images, high_b_images = study.dwi_by_b_value.values()
    expected_voxels = stack_pixels(high_b_images)
    vendors.split_dwi_by_b_value(study)
    transform_pixels(high_b_images, lambda pixels: pixels * np.uint16(4))
    for images, scale_slope in ((low_b_images, 1.0), (high_b_images, 4.0)):
        for image in set_attributes(images, RescaleSlope=1.7, RescaleIntercept=0):
            vendors.add_private_element(image, "Philips MR Imaging DD 001", 0x2005, 0x0E, "FL", scale_slope)

    assert np.array_equal(read_scan(run_selection(study)).dwi[800].voxels, expected_voxels)


def test_read_scan_drops_unlabelled_map_inconsistent_with_dwi(study, run_selection):
    vendors.emulate_ge_without_descriptions(study)
    transform_pixels(study.adc, lambda adc: (1500 * np.exp(-800e-6 * adc) * (adc > 0)).astype(np.uint16))

    scan = read_scan(run_selection(study))

    assert scan.adc is None
    assert "is not the ADC" in scan.warnings[0]
    assert list(scan.dwi) == [50, 800]


@pytest.mark.parametrize("slope", ["1e-9", "0.01", "10", "1000"])
def test_read_scan_rescales_adc_with_power_of_ten_error(study, run_selection, slope):
    set_attributes(study.adc, RescaleSlope=slope, RescaleIntercept=0)

    assert read_scan(run_selection(study)).adc.voxels == pytest.approx(stack_pixels(study.adc), rel=1e-5)


@pytest.mark.parametrize("slope", ["0.3", "-1"])
def test_read_scan_rejects_adc_outside_tissue_range(study, run_selection, slope):
    set_attributes(study.adc, RescaleSlope=slope, RescaleIntercept=0)

    assert "tissue cannot have" in read_scan(run_selection(study)).unusable_reasons[DIFFUSION]
