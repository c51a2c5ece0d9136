"""STOW-RS, tested with dicomweb-client and with raw multipart requests."""

from dicomweb_client import DICOMwebClient
from pydicom.dataset import Dataset

from tests.support.images import create_image, create_image_bytes, create_uid
from tests.support.service import ADMIN_TOKEN


def post_stow_request(gateway, path, *files, media_type="application/dicom"):
    parts = (b"--boundary\r\nContent-Type: application/dicom\r\n\r\n" + file + b"\r\n" for file in files)
    return gateway.http.post(
        f"/dicomweb{path}",
        headers={"Content-Type": f'multipart/related; type="{media_type}"; boundary=boundary'},
        content=b"".join(parts) + b"--boundary--",
    )


def test_stow_stores_instances_and_starts_quiet_period(gateway, uid):
    client = DICOMwebClient(
        f"{gateway.url}/api/v1/dicomweb", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}, chunk_size=1000
    )
    images = [create_image(uid, number) for number in (1, 2, 3)]

    response_dataset = client.store_instances(images, study_instance_uid=uid)

    stored_uids = [item.ReferencedSOPInstanceUID for item in response_dataset.ReferencedSOPSequence]
    assert stored_uids == [dataset.SOPInstanceUID for dataset in images]
    study = gateway.get_study(uid)
    assert (study["instance_count"], study["status"]) == (3, "receiving")


def test_stow_lists_each_failure_on_partial_success(gateway, uid):
    second_study_uid = create_uid()

    response = post_stow_request(
        gateway, f"/studies/{uid}", create_image_bytes(uid), create_image_bytes(second_study_uid), b"not DICOM"
    )

    assert response.status_code == 202
    assert response.headers["content-type"] == "application/dicom+json"
    response_dataset = Dataset.from_json(response.json())
    assert len(response_dataset.ReferencedSOPSequence) == 1
    assert (
        response_dataset.FailedSOPSequence[0].ReferencedSOPInstanceUID == create_image(second_study_uid).SOPInstanceUID
    )
    assert response_dataset.OtherFailuresSequence[0].FailureReason == 0xC000
    assert gateway.http.get(f"/studies/{second_study_uid}").status_code == 404


def test_stow_status_code_distinguishes_success_failure_and_unsupported_type(gateway, uid):
    assert post_stow_request(gateway, "/studies", create_image_bytes(uid)).status_code == 200
    assert post_stow_request(gateway, "/studies", b"not DICOM").status_code == 409
    assert post_stow_request(gateway, "/studies", b"{}", media_type="application/dicom+json").status_code == 415


def test_stow_acknowledges_exported_result_of_unknown_study_without_storing(gateway, uid):
    exported_result = create_image_bytes(uid, Manufacturer="prostate-cad")

    assert post_stow_request(gateway, "/studies", exported_result).status_code == 200
    assert gateway.http.get(f"/studies/{uid}").status_code == 404


def test_stow_accepts_preamble_and_boundary_padding(gateway, uid):
    """RFC 2046 section 5.1.1 allows both, and python-multipart before 0.0.37 rejects them."""
    part = b"Content-Type: application/dicom\r\n\r\n" + create_image_bytes(uid)

    response = gateway.http.post(
        "/dicomweb/studies",
        headers={"Content-Type": 'Multipart/Related; type="application/dicom"; boundary=boundary'},
        content=b"preamble\r\n--boundary \r\n" + part + b"\r\n--boundary--\r\n",
    )

    assert response.status_code == 200
    assert gateway.get_study(uid)["instance_count"] == 1
