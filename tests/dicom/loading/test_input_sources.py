"""Equal results for a reference study and its rewritten copies, by C-STORE, upload and `detect`."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from prostate_cad.analysis import analyse_study
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from tests.support.programs import CLI_EXECUTABLE, find_program
from tests.support.rewriting import distractor_series, storage, vendors
from tests.support.rewriting.study import derive_uid, sort_by_z
from tests.support.service import Service, build_environment


@pytest.fixture(scope="module", params=["synthetic_template", "real_template"])
def full_template(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected_result(full_template, tmp_path_factory):
    with open_study(full_template.create_study().write(tmp_path_factory.mktemp("reference"))) as study_index:
        return analyse_study(select_series(study_index.instances), Bundle.load()).result


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as running_service:
        yield running_service


def create_rewritten_study(template, *rewrites):
    """Apply `rewrites` to a copy with new UIDs, so that one service can ingest every copy."""
    study = template.create_study()
    for rewrite in rewrites:
        rewrite(study)
    rewrite_names = [rewrite.__name__ for rewrite in rewrites]
    for image in study.images:
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
            image[keyword].value = derive_uid(image[keyword].value, rewrite_names)
    return study


def zip_directory(directory):
    return Path(shutil.make_archive(directory, "zip", directory))


def assert_same_result(result, expected_result):
    assert result["likelihood"] == pytest.approx(expected_result.likelihood, abs=0.02)
    assert len(result["candidates"]) == len(expected_result.candidates) > 0
    for candidate, expected_candidate in zip(result["candidates"], expected_result.candidates, strict=True):
        assert np.linalg.norm(np.subtract(candidate["position_mm"], expected_candidate.position_mm)) <= 1
        assert candidate["likelihood"] == pytest.approx(expected_candidate.likelihood, abs=0.02)
        assert candidate["side"] == expected_candidate.side


def test_c_store_returns_reference_result_for_rewritten_study(full_template, expected_result, service, tmp_path):
    study = create_rewritten_study(
        full_template,
        vendors.emulate_ge_without_descriptions,
        vendors.split_dwi_by_b_value,
        storage.flip_all_columns,
        storage.reverse_instance_numbers,
        distractor_series.add_fat_suppressed_t2,
        distractor_series.add_non_mr_objects,
    )
    paths = sorted(study.write(tmp_path).iterdir())
    for start_index, syntax in enumerate(list(storage.DCMTK_CONVERTERS)[:7]):
        storage.transcode_files(paths[start_index:60:20], syntax)

    command = [find_program("dcmsend"), "-dn", "127.0.0.1", str(service.dicom_port), *paths]
    subprocess.run(command, check=True, capture_output=True)

    study_uid = study.t2[0].StudyInstanceUID
    assert_same_result(service.wait_for_result(study_uid), expected_result)
    # The instance with Manufacturer "prostate-cad" is a result object, which `instance_count` might exclude.
    assert service.get_study(study_uid)["instance_count"] >= len(paths) - 1


def test_upload_returns_reference_results_after_missing_slice_arrives(
    full_template, expected_result, service, tmp_path
):
    philips_study = create_rewritten_study(
        full_template,
        vendors.emulate_philips,
        vendors.set_japanese_descriptions,
        storage.transpose_images,
        storage.use_enhanced_per_series,
        lambda study: storage.compress_jpeg2000(study.images, uid.HTJ2KLossless),
    )
    incomplete_study = create_rewritten_study(
        full_template, vendors.add_adc_value_mapping, vendors.remove_type_2_attributes
    )
    missing_image = sort_by_z(incomplete_study.t2)[9]
    incomplete_study.t2.remove(missing_image)
    philips_study.write(tmp_path / "studies" / "a")
    incomplete_study.write(tmp_path / "studies" / "b")

    assert service.upload_files(zip_directory(tmp_path / "studies")).status_code == 202

    assert_same_result(service.wait_for_result(philips_study.t2[0].StudyInstanceUID), expected_result)
    rejected_study = service.wait_for_study(missing_image.StudyInstanceUID)
    assert rejected_study["status"] == "not_analysed"
    assert "missing within the gland" in rejected_study["reason"]

    incomplete_study.t2.insert(0, missing_image)
    service.upload_files(incomplete_study.write(tmp_path / "resend") / "IM0000")
    assert_same_result(service.wait_for_result(missing_image.StudyInstanceUID), expected_result)


def test_detect_returns_reference_result_for_rewritten_study(full_template, expected_result, tmp_path):
    study = create_rewritten_study(
        full_template,
        vendors.set_russian_descriptions,
        storage.reorient_each_series,
        storage.use_signed_pixels,
        storage.use_legacy_converted_per_series,
    )
    storage.transcode_files(study.write(tmp_path / "study").iterdir(), uid.JPEGLosslessSV1)

    command = [CLI_EXECUTABLE, "detect", zip_directory(tmp_path / "study"), "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, env=build_environment())

    assert process.returncode == 0, process.stderr
    assert_same_result(json.loads((tmp_path / "out" / "result.json").read_text()), expected_result)
