"""Invariance of the loaded scan to storage format, vendor labelling and distractor series."""

import numpy as np
import pytest
from pydicom import uid

from prostate_cad.dicom.loading.directory import read_study
from prostate_cad.dicom.parsing.encoding import DECODABLE_SYNTAXES
from tests.support.rewriting import distractor_series, storage, vendors

REWRITES = [
    storage.flip_all_rows,
    storage.flip_all_columns,
    storage.transpose_images,
    storage.use_signed_pixels,
    storage.set_unused_bits,
    storage.invert_t2_to_monochrome1,
    storage.reverse_instance_numbers,
    storage.set_wrong_slice_spacing,
    storage.use_enhanced_per_volume,
    storage.use_legacy_converted_per_volume,
    vendors.remove_private_tags,
    vendors.set_arbitrary_descriptions,
    vendors.set_misleading_descriptions,
    vendors.set_japanese_descriptions,
    vendors.set_russian_descriptions,
    vendors.clear_type_2_attributes,
    vendors.remove_frame_of_reference,
    vendors.store_b_in_standard_tag,
    vendors.store_b_in_siemens_tag_without_creator,
    vendors.store_b_in_second_private_block,
    vendors.store_b_in_sequence_name,
    vendors.emulate_ge,
    vendors.emulate_ge_without_descriptions,
    vendors.emulate_philips,
    vendors.emulate_legacy_canon,
    vendors.split_dwi_by_b_value,
    vendors.merge_adc_into_dwi_series,
    vendors.rescale_adc_to_thousandths,
    vendors.rescale_adc_to_mm2_per_s,
    vendors.triple_stored_adc,
    vendors.add_adc_value_mapping,
    vendors.add_adc_value_mapping_and_rescale,
    distractor_series.add_localizers,
    distractor_series.add_sagittal_image_to_each_series,
    distractor_series.add_sagittal_and_coronal_t2,
    distractor_series.add_large_fov_t2,
    distractor_series.add_fat_suppressed_t2,
    distractor_series.add_t1,
    distractor_series.add_second_echo_to_t2,
    distractor_series.add_phase_images_to_t2,
    distractor_series.add_exponential_adc_and_fa,
    distractor_series.add_mosaic_tensor_scan,
    distractor_series.add_non_mr_objects,
    distractor_series.corrupt_unused_series,
    distractor_series.add_aborted_repeats,
    (vendors.remove_descriptions, storage.use_legacy_converted_per_series),
    (vendors.merge_adc_into_dwi_series, storage.use_enhanced_per_series),
    (vendors.emulate_philips, vendors.split_dwi_by_b_value, vendors.remove_descriptions),
    (vendors.split_dwi_by_b_value, storage.reorient_each_series),
]
DCE_REWRITES = [
    storage.reorient_each_series,
    storage.corrupt_instance_numbers,
    storage.add_duplicates_with_new_uids,
    storage.use_legacy_converted_per_series,
    vendors.remove_descriptions,
    vendors.remove_type_2_attributes,
    vendors.reverse_dce_series_numbers,
    vendors.shift_dce_across_midnight,
    vendors.use_dce_acquisition_date_time,
    vendors.use_dce_trigger_time,
    vendors.use_dce_content_time,
    vendors.use_dce_temporal_position,
    vendors.use_dce_per_slice_times,
    distractor_series.add_subtractions,
    distractor_series.add_flip_angle_scans,
    distractor_series.add_delayed_post_contrast_scan,
    (vendors.merge_dce_series, storage.use_enhanced_per_series),
]
LOSSY_SYNTAXES = (uid.JPEGLSNearLossless, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit)


def get_rewrite_steps(rewrite):
    return rewrite if isinstance(rewrite, tuple) else (rewrite,)


def format_rewrite_id(rewrite):
    return "+".join(step.__name__ for step in get_rewrite_steps(rewrite))


@pytest.fixture(scope="module")
def reference_scan(study_template, tmp_path_factory):
    return read_study(study_template.create_study(with_dce=True).write(tmp_path_factory.mktemp("reference")))


def assert_same_canonical_volume(volume, expected_volume):
    volume, expected_volume = volume.to_canonical(), expected_volume.to_canonical()
    assert np.abs(volume.voxels - expected_volume.voxels).max() < 0.01
    corners = np.array([(0, 0, 0), *np.diag(expected_volume.grid.shape)])
    assert np.abs(volume.grid.to_position_lps(corners) - expected_volume.grid.to_position_lps(corners)).max() < 0.01


def assert_same_scan(scan, expected_scan):
    assert scan.warnings == scan.gaps == ()
    assert list(scan.dwi) == list(expected_scan.dwi), scan.unusable_reasons
    assert_same_canonical_volume(scan.t2, expected_scan.t2)
    assert_same_canonical_volume(scan.adc, expected_scan.adc)
    for b_value, image in expected_scan.dwi.items():
        assert_same_canonical_volume(scan.dwi[b_value], image)


@pytest.mark.parametrize("rewrite", REWRITES, ids=format_rewrite_id)
def test_read_study_returns_same_t2_and_diffusion_after_rewrite(study_template, reference_scan, rewrite, tmp_path):
    study = study_template.create_study()
    for rewrite_study in get_rewrite_steps(rewrite):
        rewrite_study(study)

    assert_same_scan(read_study(study.write(tmp_path)), reference_scan)


@pytest.mark.parametrize("rewrite", DCE_REWRITES, ids=format_rewrite_id)
def test_read_study_returns_same_dce_after_rewrite(study_template, reference_scan, rewrite, tmp_path):
    study = study_template.create_study(with_dce=True)
    times_s = list(study.dce_by_time)
    for rewrite_study in get_rewrite_steps(rewrite):
        rewrite_study(study)

    scan = read_study(study.write(tmp_path))

    assert scan.unusable_reasons == {}
    assert_same_scan(scan, reference_scan)
    assert_same_canonical_volume(scan.proton_density, reference_scan.proton_density)
    assert scan.dce.times_s == pytest.approx(times_s, abs=0.02)
    for phase_index in range(len(times_s)):
        assert_same_canonical_volume(scan.dce.get_frame(phase_index), reference_scan.dce.get_frame(phase_index))


@pytest.mark.parametrize(
    "syntax",
    [syntax for syntax in DECODABLE_SYNTAXES if syntax not in LOSSY_SYNTAXES],
    ids=lambda syntax: syntax.keyword,
)
def test_read_study_returns_same_scan_for_each_lossless_syntax(study_template, reference_scan, syntax, tmp_path):
    """The T2 is one multi-frame file. Only every fifth file is transcoded, because a PACS may mix syntaxes."""
    study = study_template.create_study()
    study.t2 = [storage.to_enhanced(study.t2)]
    if "2" in syntax.keyword and syntax not in storage.DCMTK_CONVERTERS:
        storage.compress_jpeg2000(study.images[::5], syntax)
    study.write(tmp_path)
    if syntax in storage.DCMTK_CONVERTERS:
        storage.transcode_files(sorted(tmp_path.iterdir())[::5], syntax)

    assert syntax.encode() in (tmp_path / "IM0000").read_bytes()[:500]
    assert_same_scan(read_study(tmp_path), reference_scan)


@pytest.mark.parametrize("syntax", LOSSY_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_read_study_warns_for_lossy_syntax(study_template, reference_scan, syntax, tmp_path):
    study = study_template.create_study()
    storage.transcode_files(sorted(study.write(tmp_path).iterdir())[: len(study.t2)], syntax)

    scan = read_study(tmp_path)

    assert scan.warnings == ("Lossy compression may have altered the images of: T2.",)
    assert np.corrcoef(scan.t2.voxels.ravel(), reference_scan.t2.voxels.ravel())[0, 1] > 0.98
