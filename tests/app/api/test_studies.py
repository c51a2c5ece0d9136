"""The study and job routes."""

import pytest

from tests.support.images import PATIENT_NAME, create_image, create_image_bytes, create_uid


def search_study_uids(gateway, query):
    page = gateway.http.get(f"/studies?{query}").raise_for_status().json()
    return [study["study_instance_uid"] for study in page["items"]]


def test_list_studies_filters_by_accession_patient_status_and_date(gateway):
    uploaded_uid, c_store_uid = create_uid(), create_uid()
    gateway.upload_files(create_image_bytes(uploaded_uid, PatientID="P 1%", AccessionNumber="A1"))
    gateway.store_datasets(create_image(c_store_uid, PatientID="P 1%", AccessionNumber="A2", StudyDate="19990101"))

    assert search_study_uids(gateway, "accession=A1") == [uploaded_uid]
    assert search_study_uids(gateway, "accession=&patient_id=P+1%25&status=") == [c_store_uid, uploaded_uid]
    assert search_study_uids(gateway, "patient_id=P%25") == []
    assert search_study_uids(gateway, "patient_id=P+1%25&status=done,queued") == [uploaded_uid]
    assert search_study_uids(gateway, "date_to=1999-01-01") == [c_store_uid]


def test_list_studies_paginates_without_duplicates_during_uploads(gateway):
    def upload_study():
        uid = create_uid()
        gateway.upload_files(create_image_bytes(uid, PatientID="paged"))
        return uid

    uids = [upload_study() for _ in range(5)]
    listed_uids, cursor = [], ""
    while cursor is not None:
        page = gateway.http.get(f"/studies?patient_id=paged&limit=2&cursor={cursor}").json()
        listed_uids += [study["study_instance_uid"] for study in page["items"]]
        cursor = page["next_cursor"]
        upload_study()

    assert listed_uids == uids[::-1]


@pytest.mark.parametrize("query", ["status=finished", "limit=0", "cursor=x", "date_to=today"])
def test_list_studies_returns_422_for_invalid_parameter(gateway, query):
    response = gateway.http.get(f"/studies?{query}")

    assert response.status_code == 422
    assert query.split("=")[0] in response.json()["detail"]


def test_request_analysis_ends_quiet_period(gateway, uid):
    gateway.store_datasets(create_image(uid))

    assert gateway.http.post(f"/studies/{uid}/analyse").status_code == 202
    assert gateway.get_study(uid)["status"] == "queued"


def test_job_routes_prioritize_cancel_and_retry_job(gateway, uid):
    gateway.upload_files(create_image_bytes(uid))
    job_path = f"/jobs/{gateway.get_study(uid)['job']['id']}"

    assert gateway.http.post(f"{job_path}/prioritize").json()["priority"] == 1
    assert gateway.http.post(f"{job_path}/cancel").json()["status"] == "failed"
    assert gateway.http.post(f"{job_path}/cancel").status_code == 409
    failed_jobs = gateway.http.get("/jobs?status=failed").json()["items"]
    assert uid in [failed_job["study_instance_uid"] for failed_job in failed_jobs]
    assert gateway.http.post(f"{job_path}/retry").status_code == 202
    assert gateway.http.get(job_path).json()["status"] == "queued"


def test_get_result_returns_409_with_status_and_reason_without_result(gateway, uid):
    gateway.upload_files(create_image_bytes(uid))
    queued_response = gateway.http.get(f"/studies/{uid}/result?wait=0.1")
    gateway.http.post(f"/jobs/{gateway.get_study(uid)['job']['id']}/cancel")
    failed_response = gateway.http.get(f"/studies/{uid}/result/sr?wait=3600")

    assert queued_response.status_code == failed_response.status_code == 409
    assert (queued_response.json()["study_status"], queued_response.json()["reason"]) == ("queued", None)
    assert failed_response.json()["study_status"] == "failed"
    assert "Cancelled" in failed_response.json()["reason"]


def test_override_series_rejects_unknown_series_and_role(gateway, uid):
    gateway.upload_files(create_image_bytes(uid))
    series_uid = create_image(uid).SeriesInstanceUID

    assert gateway.http.put(f"/studies/{uid}/series", json={"t2": "1.2"}).status_code == 422
    assert gateway.http.put(f"/studies/{uid}/series", json={"t3": series_uid}).status_code == 422
    assert gateway.http.put(f"/studies/{uid}/series", json={"t2": series_uid}).status_code == 202
    assert gateway.get_study(uid)["overrides"] == {"t2": series_uid}


def test_delete_study_removes_all_files_immediately(gateway, uid):
    files_before = gateway.list_stored_files()
    gateway.upload_files(
        create_image_bytes(uid, 1), create_image_bytes(uid, 2), create_image_bytes(uid, 2, pixel_value=9)
    )
    assert gateway.get_study(uid)["patient_name"] == PATIENT_NAME

    assert gateway.http.delete(f"/studies/{uid}").status_code == 204

    assert gateway.list_stored_files() == files_before
    assert gateway.http.get(f"/studies/{uid}").status_code == 404
