"""The result routes, tested against a running service that analyses the synthetic study."""

import zipfile
from io import BytesIO

import pydicom
import pytest
from dicomweb_client import DICOMwebClient
from pydicom import uid as uids

from prostate_cad.dicom.synthetic.study import SyntheticOptions, generate_study, write_study
from tests.support.images import create_image_bytes, create_zip, encode_dataset
from tests.support.service import ADMIN_TOKEN, Service

STUDY_OPTIONS = SyntheticOptions()
STUDY_UID = STUDY_OPTIONS.study_instance_uid
RESULT_PATH = f"/studies/{STUDY_UID}/result"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as running_service:
        yield running_service


def create_study_zip(options):
    return create_zip({str(index): encode_dataset(image) for index, image in enumerate(generate_study(options))})


@pytest.fixture(scope="module")
def result(service):
    service.upload_files(create_study_zip(STUDY_OPTIONS))
    return service.wait_for_result(STUDY_UID)


@pytest.mark.parametrize(
    ("object_type", "sop_class"),
    [
        ("sr", uids.Comprehensive3DSRStorage),
        ("seg", uids.SegmentationStorage),
        ("map", uids.ParametricMapStorage),
        ("sc", uids.SecondaryCaptureImageStorage),
        ("rtstruct", uids.RTStructureSetStorage),
    ],
)
def test_get_object_returns_dicom_with_source_study_uid(service, result, object_type, sop_class):
    response = service.http.get(f"{RESULT_PATH}/{object_type}")

    assert response.headers["content-type"] == "application/dicom"
    dataset = pydicom.dcmread(BytesIO(response.content))
    assert (dataset.SOPClassUID, dataset.StudyInstanceUID) == (sop_class, STUDY_UID)


def test_list_objects_matches_zip_contents(service, result):
    dicom_objects = service.http.get(f"{RESULT_PATH}/objects").json()
    object_contents = {service.http.get(service.url + entry["path"]).content for entry in dicom_objects}

    archive = zipfile.ZipFile(BytesIO(service.http.get(f"{RESULT_PATH}/zip").content))

    assert len(object_contents) == len(dicom_objects) > 5
    assert object_contents == {archive.read(name) for name in archive.namelist() if name.endswith(".dcm")}
    assert service.http.get(f"{RESULT_PATH}/sr?number=2").status_code == 404


def test_report_text_contains_lesion_side_and_research_notice(service, result):
    response = service.http.get(f"{RESULT_PATH}/text")

    assert response.headers["content-type"] == "text/plain; charset=utf-8"
    assert STUDY_OPTIONS.lesion_side in response.text.lower()
    assert "research" in response.text


@pytest.mark.parametrize("path_suffix", ["", "/sr", "/text"])
def test_result_routes_return_304_for_matching_etag(service, result, path_suffix):
    etag = service.http.get(RESULT_PATH + path_suffix).headers["etag"]

    response = service.http.get(RESULT_PATH + path_suffix, headers={"If-None-Match": f'"other", W/{etag}'})

    assert (response.status_code, response.content, response.headers["etag"]) == (304, b"", etag)


def test_uploading_exported_result_starts_no_job(service, result):
    study_before = service.get_study(STUDY_UID)

    response_body = service.upload_files(service.http.get(f"{RESULT_PATH}/zip").content).json()

    assert [skipped_file["name"] for skipped_file in response_body["skipped"]] == ["file/result.json"]
    study_after = service.get_study(STUDY_UID)
    assert (study_after["status"], study_after["job"]) == ("done", study_before["job"])


def test_set_psa_creates_new_version_and_keeps_previous_version(service):
    options = SyntheticOptions(patient_id="PSA")
    path = f"/studies/{options.study_instance_uid}"
    cursor = service.http.get("/results?limit=1000").json()["next_cursor"]
    service.upload_files(create_study_zip(options), psa_ng_ml="4")
    first_response = service.http.get(f"{path}/result?wait=300")

    service.http.put(f"{path}/psa", json={"psa_ng_ml": 8})
    conditional_headers = {"If-None-Match": first_response.headers["etag"]}
    second_result = service.http.get(f"{path}/result?wait=300", headers=conditional_headers).json()

    assert second_result["version"] == 2
    assert second_result["psa_density"] == pytest.approx(8 / second_result["gland"]["volume_ml"], abs=0.001)
    assert first_response.json()["psa_ng_ml"] == 4
    assert service.http.get(f"{path}/result?version=1").content == first_response.content
    assert service.http.get(f"{path}/result?version=3").status_code == 404
    feed = service.http.get("/results", params={"cursor": cursor}).json()["items"]
    assert [(entry["version"], entry["current"]) for entry in feed] == [(1, False), (2, True)]


def test_c_store_and_stow_results_match_upload_result(service, result, tmp_path):
    c_store_options, stow_options = SyntheticOptions(patient_id="CSTORE"), SyntheticOptions(patient_id="STOW")
    write_study(tmp_path, c_store_options)
    auth_headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}

    service.send_dicom(tmp_path)
    DICOMwebClient(f"{service.url}/api/v1/dicomweb", headers=auth_headers).store_instances(generate_study(stow_options))

    assert result["candidates"]
    for options in (c_store_options, stow_options):
        transferred_result = service.wait_for_result(options.study_instance_uid)
        assert (transferred_result["candidates"], transferred_result["gland"]) == (
            result["candidates"],
            result["gland"],
        )


def test_get_result_returns_409_naming_missing_series(service, uid):
    service.upload_files(create_image_bytes(uid))

    response = service.http.get(f"/studies/{uid}/result?wait=300")

    assert (response.status_code, response.json()["study_status"]) == (409, "not_analysed")
    assert "T2" in response.json()["reason"]
