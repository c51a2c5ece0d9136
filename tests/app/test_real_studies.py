"""End-to-end tests on real studies, from storescu to JSON and SR, in embedded and scaled mode.

The model was trained on these patients, so the tests verify integration, not accuracy.
"""

from contextlib import ExitStack
from io import BytesIO

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.support.servers import Postgres, Redis
from tests.support.service import Service

HIT_RADIUS_MM = 5
# Tolerance between the predicted and the ground-truth midline. The lesion of ProstateX-0015 crosses the midline.
MIDLINE_ERROR_MM = (-1.5, 1.5)
PROBABILITY_OF_CANCER_CODE = "111047"


@pytest.fixture(scope="module", params=["embedded", "scaled"])
def service(request, tmp_path_factory, real_data_directory):
    with ExitStack() as stack:
        settings = {}
        if request.param == "scaled":
            settings["DATABASE_URL"] = stack.enter_context(Postgres()).create_database()
            settings["BROKER_URL"] = stack.enter_context(Redis()).url
        service = stack.enter_context(Service(tmp_path_factory.mktemp("service"), **settings))
        for worker in service.workers:
            worker.wait_for_log("is ready")
        yield service


def read_mask_points_lps(path):
    mask = sitk.ReadImage(path)
    indices_xyz = np.argwhere(sitk.GetArrayViewFromImage(mask))[:, ::-1]
    direction = np.reshape(mask.GetDirection(), (3, 3))
    return (indices_xyz * mask.GetSpacing()) @ direction.T + mask.GetOrigin()


def get_side(left_offset_mm):
    return "midline" if abs(left_offset_mm) <= 2 else "left" if left_offset_mm > 0 else "right"


def get_numeric_values(report, code):
    return [
        float(item.MeasuredValueSequence[0].NumericValue)
        for element in report.iterall()
        if element.keyword == "ContentSequence"
        for item in element.value
        if item.ValueType == "NUM" and item.ConceptNameCodeSequence[0].CodeValue == code
    ]


@pytest.mark.parametrize(
    ("case_name", "has_cancer"), [("ProstateX-0001", False), ("ProstateX-0005", True), ("ProstateX-0015", True)]
)
def test_service_returns_json_and_sr_for_study_sent_by_dcmtk(
    service, real_data_directory, unpack_archive, case_name, has_cancer
):
    study_directory = unpack_archive(f"dicom/{case_name}")
    files = list(study_directory.rglob("*.dcm"))
    source_dataset = pydicom.dcmread(files[0], stop_before_pixels=True)
    uid = source_dataset.StudyInstanceUID

    service.send_dicom(study_directory)
    result = service.wait_for_result(uid)
    response = service.http.get(f"/studies/{uid}/result/sr")

    study = service.get_study(uid)
    assert (study["status"], study["instance_count"]) == ("done", len(files))
    assert all(bool(series["role"]) != bool(series["unused_reason"]) for series in study["series"])
    assert response.headers["content-type"] == "application/dicom"
    report = pydicom.dcmread(BytesIO(response.content))
    assert (report.StudyInstanceUID, report.PatientID) == (uid, source_dataset.PatientID)
    likelihoods = [result["likelihood"], *(candidate["likelihood"] for candidate in result["candidates"])]
    assert get_numeric_values(report, PROBABILITY_OF_CANCER_CODE) == pytest.approx(likelihoods)
    assert case_name not in service.log

    if has_cancer:
        lesion_points_lps = read_mask_points_lps(real_data_directory / "cases" / case_name / "findings_t2.nii.gz")
        gland_points_lps = read_mask_points_lps(real_data_directory / "cases" / case_name / "zones.nii.gz")
        hits = [
            candidate
            for candidate in result["candidates"]
            if np.linalg.norm(lesion_points_lps - candidate["position_mm"], axis=1).min() <= HIT_RADIUS_MM
        ]
        assert hits
        left_offset_mm = hits[0]["position_mm"][0] - gland_points_lps[:, 0].mean()
        assert hits[0]["side"] in {get_side(left_offset_mm + error_mm) for error_mm in MIDLINE_ERROR_MM}
