"""Role assignment, rejection reasons, T2 selection, overrides and site rules."""

import re

import numpy as np
import pytest
from pydicom import uid

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.selection.rules import SiteRules, load_rules
from prostate_cad.errors import NotAnalysableError, UserError
from prostate_cad.imaging.scan import MrSequence, Role
from prostate_cad.limits import Limits
from tests.support.rewriting import distractor_series, storage, vendors
from tests.support.rewriting.study import (
    copy_images,
    create_distractor,
    get_series_uid,
    move_to_series,
    set_attributes,
    stack_pixels,
    transform_pixels,
)

DIFFUSION = MrSequence.DIFFUSION


def test_select_series_assigns_role_or_unused_reason_to_every_series(study, run_selection):
    distractor_series.add_sagittal_and_coronal_t2(study)
    distractor_series.add_t1(study)
    distractor_series.add_non_mr_objects(study)
    series_numbers = {image.SeriesInstanceUID: image.SeriesNumber for image in study.images}

    usage_by_number = {
        series_numbers[series_uid]: usage for series_uid, usage in run_selection(study).usage_by_series.items()
    }

    assert {
        series_number: usage.roles for series_number, usage in usage_by_number.items() if not usage.unused_reason
    } == {1: (Role.T2,), 2: (Role.DWI,), 3: (Role.ADC,)}
    expected_reasons = {83: "sagittal", 84: "coronal", 89: "not T2", 301: "this service", 302: "modality CT"}
    for series_number, expected_reason in expected_reasons.items():
        assert expected_reason in usage_by_number[series_number].unused_reason


def test_read_scan_keeps_stored_t2_orientation_and_source_order(study, run_selection):
    storage.reorient_images(study.t2, transpose=True, flip_rows=True)
    images_by_uid = {image.SOPInstanceUID: image for image in study.t2}

    selection = run_selection(study)
    t2 = read_scan(selection).t2

    for index, source in enumerate(selection.t2_sources):
        image = images_by_uid[source.header.sop_instance_uid]
        assert np.array_equal(t2.voxels[index], image.pixel_array)
        assert t2.grid.to_position_lps((index, 0, 0)) == pytest.approx(
            np.array(image.ImagePositionPatient, float), abs=1e-3
        )
    assert np.linalg.det(t2.grid.steps_lps[::-1]) > 0


def test_select_series_prefers_later_t2_unless_rule_or_override_applies(study, run_selection):
    study.distractors = create_distractor(study.t2, 9)
    first_uid, repeat_uid = get_series_uid(study.t2), get_series_uid(study.distractors)

    default_selection = run_selection(study)
    rule_selection = run_selection(study, rules=SiteRules(repeated="earliest"))
    override_selection = run_selection(study, overrides={Role.T2: first_uid})

    assert [
        selection.series_uids[Role.T2] for selection in (default_selection, rule_selection, override_selection)
    ] == [repeat_uid, first_uid, first_uid]
    assert default_selection.notes["t2_series"].startswith("series 9 rather than series 1")
    assert default_selection.usage_by_series[first_uid].unused_reason == "Series 9 was preferred as the T2."
    assert "administrator" in override_selection.notes["t2_series"]


def test_select_series_prefers_later_t2_across_midnight(study, run_selection):
    study.distractors = set_attributes(create_distractor(study.t2, 0), AcquisitionTime="000400")
    set_attributes(study.t2, AcquisitionTime="235500")

    assert run_selection(study).series_uids[Role.T2] == get_series_uid(study.distractors)


def test_read_scan_uses_single_pass_of_repeated_t2(study, run_selection):
    second_pass = set_attributes(create_distractor(study.t2, 1), SeriesInstanceUID=get_series_uid(study.t2))
    study.distractors = second_pass
    assert np.array_equal(read_scan(run_selection(study)).t2.voxels, stack_pixels(second_pass))

    study.distractors = second_pass[:6]
    assert np.array_equal(read_scan(run_selection(study)).t2.voxels, stack_pixels(study.t2))


def test_select_series_prefers_t2_in_diffusion_frame_of_reference(study, run_selection):
    study.distractors = create_distractor(study.t2, 9, FrameOfReferenceUID="1.2.3")

    assert run_selection(study).series_uids[Role.T2] == get_series_uid(study.t2)


@pytest.mark.parametrize("orientation", [[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]])
def test_select_series_uses_3d_t2_only_without_2d_t2(study, run_selection, orientation):
    thin_slices = create_distractor(study.t2, 9, MRAcquisitionType="3D", RepetitionTime=1500, EchoTime=200)
    study.distractors = distractor_series.set_orientation(thin_slices, orientation, step_mm=1.0)
    assert run_selection(study).series_uids[Role.T2] == get_series_uid(study.t2)

    study.t2 = []
    selection = run_selection(study)

    assert selection.series_uids[Role.T2] == get_series_uid(thin_slices)
    assert "3-D" in selection.notes["t2_series"]


@pytest.mark.parametrize(
    ("add_distractors", "expected_reason"),
    [
        (distractor_series.add_sagittal_and_coronal_t2, "series 83 is sagittal"),
        (distractor_series.add_large_fov_t2, "380 mm field"),
        (distractor_series.add_localizers, "only 3 slices"),
        (distractor_series.add_t1, "no T2-weighted spin echo"),
    ],
)
def test_read_scan_rejects_missing_t2_despite_distractors(study, run_selection, add_distractors, expected_reason):
    add_distractors(study)
    study.t2 = []

    selection = run_selection(study)

    assert set(selection.series_uids) == {Role.DWI, Role.ADC}
    with pytest.raises(NotAnalysableError, match=f"axial T2.*missing.*{expected_reason}"):
        read_scan(selection)


def test_select_series_lists_considered_series_when_t2_is_missing(study, run_selection):
    distractor_series.add_sagittal_and_coronal_t2(study)
    distractor_series.add_t1(study)
    distractor_series.add_non_mr_objects(study)
    study.distractors += create_distractor(study.t2, 9, SeriesDescription="Doe^John")
    set_attributes(study.t2, ScanOptions="FS")

    reason = run_selection(study, rules=SiteRules(ignore=("^Doe",))).rejection_reason

    assert reason.startswith("A usable axial T2 series is missing")
    entries = dict(re.findall(r"\[(\d+)\] ([^[]+)", reason))
    expected_fragments = {
        "1": "ScanOptions=fat suppression",
        "2": "DiffusionBValue=800",
        "3": "an ADC map",
        "9": "`ignore` in the site rules",
        "83": "series 83 is sagittal",
        "89": "RepetitionTime=600, EchoTime=11",
        "90": "ScanningSequence=GR",
        "99": "SCREEN SAVE",
        "302": "modality CT",
    }
    for series_number, fragment in expected_fragments.items():
        assert fragment in entries[series_number]
    assert "Doe" not in reason


def test_select_series_lists_equivalent_series_once_when_t2_and_diffusion_are_missing(dce_study, run_selection):
    vendors.reverse_dce_series_numbers(dce_study)
    dce_study.t2, dce_study.dwi, dce_study.adc = [], [], []

    reason = run_selection(dce_study).rejection_reason

    assert re.match("The axial T2 is missing.*The diffusion series is missing.*Series considered", reason)
    assert reason.count("[195, 196, 197, 198, 199, 200] It is a T1-weighted gradient echo") == 1


def test_select_series_excludes_philips_dwi_without_b_values_from_t2(study, run_selection):
    vendors.emulate_philips(study)
    vendors.remove_b_values(study)
    vendors.remove_descriptions(study)
    study.t2 = []

    rejection_reason = run_selection(study).rejection_reason

    assert "axial T2 is missing" in rejection_reason
    assert "b-values of series 2 are unknown" in rejection_reason


def test_read_scan_prefers_original_to_lossy_copy(study, run_selection):
    study.distractors = transform_pixels(copy_images(study.t2, "lossy", LossyImageCompression="01"), np.flipud)

    scan = read_scan(run_selection(study))

    assert np.array_equal(scan.t2.voxels, stack_pixels(study.t2))
    assert scan.warnings == ()


def test_read_scan_warns_for_jpeg2000_without_lossless_flag(study, run_selection):
    storage.compress_jpeg2000(study.adc[:1], uid.JPEG2000)
    set_attributes(study.adc, LossyImageCompression=None)

    assert read_scan(run_selection(study)).warnings[0].endswith("images of: ADC.")


def test_select_series_ignores_ge_b_value_tag_in_t2(study, run_selection):
    vendors.emulate_ge(study)
    for image in study.t2:
        vendors.add_private_element(image, "GEMS_PARM_01", 0x0043, 0x39, "IS", [256, 1, 0, 0])

    assert run_selection(study).series_uids[Role.T2] == get_series_uid(study.t2)


def test_read_scan_warns_for_adc_with_only_low_b_image(study, run_selection):
    study.dwi = study.dwi_by_b_value[50]

    assert "only 50" in read_scan(run_selection(study)).warnings[0]


def test_read_scan_warns_for_t2_without_echo_time(study, run_selection):
    vendors.remove_type_2_attributes(study)
    vendors.remove_descriptions(study)

    assert "no echo time" in read_scan(run_selection(study)).warnings[0]


def test_override_selects_all_series_of_split_acquisition(dce_study, run_selection):
    vendors.split_dwi_by_b_value(dce_study)
    vendors.reverse_dce_series_numbers(dce_study)
    overrides = {Role.DWI: get_series_uid(dce_study.dwi), Role.DCE: get_series_uid(dce_study.dce[20:])}

    scan = read_scan(run_selection(dce_study, overrides=overrides))

    assert (list(scan.dwi), len(scan.dce.times_s)) == ([50, 800], 6)


def test_select_series_skips_unrequested_sequences(dce_study, run_selection):
    selection = run_selection(dce_study, sequences=frozenset({DIFFUSION}))

    assert len(selection.instances) == 40
    assert "model does not use" in selection.usage_by_series[get_series_uid(dce_study.dce)].unused_reason


def test_override_selects_otherwise_excluded_series(study, run_selection):
    set_attributes(study.t2, ScanOptions="FS")
    assert "axial T2" in run_selection(study).rejection_reason

    assert run_selection(study, overrides={Role.T2: get_series_uid(study.t2)}).rejection_reason is None
    assert "not in the study" in run_selection(study, overrides={Role.T2: "1.2.3"}).rejection_reason


def test_site_rules_exclude_series_assign_roles_and_set_b_values(study, run_selection, tmp_path):
    low_b_images, high_b_images = study.dwi_by_b_value.values()
    move_to_series(low_b_images, 20, DiffusionBValue=None, SeriesDescription="dwi low")
    move_to_series(high_b_images, 21, DiffusionBValue=None, SeriesDescription="dwi high")
    set_attributes(study.t2, EchoTime=50, SeriesDescription="House T2")
    study.distractors = create_distractor(study.adc, 22, delay_s=0, SeriesDescription="research ADC")
    (tmp_path / "rules.toml").write_text(
        'ignore = ["^SYNTHETIC ADC"]\n[series]\nt2 = "^house"\n[b_values]\n"low$" = 50\n"high$" = 800\n'
    )

    selection = run_selection(study, rules=load_rules(tmp_path / "rules.toml"))

    assert selection.series_uids[Role.T2] == get_series_uid(study.t2)
    assert selection.series_uids[Role.ADC] == get_series_uid(study.distractors)
    assert list(selection.diffusion.acquired_dwi.slice_sets) == [50, 800]
    assert "site's rules" in selection.usage_by_series[get_series_uid(study.adc)].unused_reason


@pytest.mark.parametrize(
    ("rules_toml", "expected_location"),
    [('ignore = ["("]', "ignore.0"), ("[series]\nt3 = 'a'", "t3"), ("ignor = []", "ignor"), ("=", "line 1")],
)
def test_load_rules_reports_error_location(tmp_path, rules_toml, expected_location):
    (tmp_path / "rules.toml").write_text(rules_toml)

    with pytest.raises(UserError, match=expected_location):
        load_rules(tmp_path / "rules.toml")


def test_select_series_rejects_series_over_voxel_limit(study, run_selection):
    assert "limit of 100,000" in run_selection(study, limits=Limits(max_series_voxels=100_000)).rejection_reason


def test_fingerprint_depends_only_on_selected_instances(study, run_selection):
    original_fingerprint = run_selection(study).fingerprint
    distractor_series.add_sagittal_and_coronal_t2(study)
    distractor_series.add_t1(study)
    distractor_series.add_non_mr_objects(study)
    study.t2.reverse()
    assert run_selection(study).fingerprint == original_fingerprint

    transform_pixels(study.adc[:1], np.flipud)
    modified_fingerprint = run_selection(study).fingerprint
    set_attributes(study.images, PatientID="corrected")
    assert len({original_fingerprint, modified_fingerprint, run_selection(study).fingerprint}) == 3
