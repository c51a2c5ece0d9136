"""Tests of C-STORE and C-ECHO with pynetdicom and DCMTK as the SCU."""

import subprocess

import pydicom
import pytest
from pydicom import uid as uids
from pynetdicom import sop_class
from pynetdicom.dsutils import encode as encode_data_set
from sqlalchemy.exc import OperationalError

from prostate_cad.service.ingestion import service
from tests.support.gateway import LocalGateway
from tests.support.images import create_image, create_image_bytes
from tests.support.programs import find_program
from tests.support.servers import wait_until

SUCCESS, OUT_OF_RESOURCES, LIMIT_EXCEEDED, CANNOT_UNDERSTAND = 0, 0xA700, 0xA701, 0xC000


def test_c_echo_succeeds_with_dcmtk(gateway):
    subprocess.run([find_program("echoscu"), "127.0.0.1", str(gateway.dicom_port)], check=True)


@pytest.mark.parametrize("matrix_size", [4, 1500], ids=["one fragment", "several fragments"])
def test_c_store_writes_unmodified_data_set_to_valid_file(gateway, uid, matrix_size):
    dataset = create_image(uid, matrix_size=matrix_size, pixel_value=7)
    initial_files = set(gateway.list_stored_files())

    [response] = gateway.store_datasets(dataset)

    [stored_path] = set(gateway.list_stored_files()) - initial_files
    assert response.Status == SUCCESS
    assert stored_path.read_bytes().endswith(encode_data_set(dataset, False, True))
    file_meta = pydicom.dcmread(stored_path).file_meta
    assert file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID
    assert file_meta.TransferSyntaxUID == uids.ExplicitVRLittleEndian
    dcmdump_result = subprocess.run([find_program("dcmdump"), stored_path], capture_output=True, check=True)
    assert dcmdump_result.stderr == b""


def test_c_store_indexes_instance_before_responding(gateway, uid):
    with gateway.open_association() as association:
        for instance_number in (1, 2, 3):
            association.send_c_store(create_image(uid, instance_number))
            study = gateway.get_study(uid)
            assert (study["status"], study["instance_count"]) == ("receiving", instance_number)


def test_c_store_stores_each_instance_once_with_concurrent_senders(gateway, uid, tmp_path):
    for instance_number in range(20):
        (tmp_path / f"{instance_number}.dcm").write_bytes(create_image_bytes(uid, instance_number))

    senders = [subprocess.Popen(gateway.build_storescu_command(tmp_path)) for _ in range(4)]

    assert [sender.wait() for sender in senders] == [0] * 4
    study = gateway.get_study(uid)
    assert study["instance_count"] == study["series"][0]["instance_count"] == 20


def test_c_store_rejects_unreadable_instance_and_accepts_next(gateway, uid):
    invalid_image = create_image(uid, 1)
    del invalid_image.SeriesInstanceUID

    invalid_response, valid_response = gateway.store_datasets(invalid_image, create_image(uid, 2))

    assert (invalid_response.Status, valid_response.Status) == (CANNOT_UNDERSTAND, SUCCESS)
    assert "SeriesInstanceUID" in invalid_response.ErrorComment
    assert gateway.get_study(uid)["instance_count"] == 1
    wait_until(lambda: not gateway.list_staging_files())


@pytest.mark.parametrize("sop_class_uid", [uids.CTImageStorage, "1.3.12.2.1107.5.9.1", "1.2.840.10008.5.1.4.1.1.6"])
def test_c_store_accepts_non_mr_sop_classes_and_marks_series_unused(gateway, uid, sop_class_uid):
    [response] = gateway.store_datasets(create_image(uid, SOPClassUID=sop_class_uid, Modality="OT"))

    assert response.Status == SUCCESS
    assert gateway.get_study(uid)["series"][0]["unused_reason"] == "Not an MR image."


def test_negotiation_accepts_only_decodable_mr_syntaxes_and_prefers_lossless(gateway):
    proposed_contexts = [
        (uids.MRImageStorage, [uids.JPEGBaseline8Bit, uids.ImplicitVRLittleEndian]),
        (uids.MRImageStorage, [uids.ImplicitVRLittleEndian, uids.ExplicitVRLittleEndian]),
        (uids.MRImageStorage, [uids.MPEG2MPML]),
        (uids.VideoEndoscopicImageStorage, [uids.MPEG2MPML]),
        (sop_class.StudyRootQueryRetrieveInformationModelFind, None),
    ]

    with gateway.open_association(contexts=proposed_contexts) as association:
        accepted_contexts = [
            (context.abstract_syntax, context.transfer_syntax[0]) for context in association.accepted_contexts
        ]

    assert accepted_contexts == [
        (uids.MRImageStorage, uids.ImplicitVRLittleEndian),
        (uids.MRImageStorage, uids.ExplicitVRLittleEndian),
        (uids.VideoEndoscopicImageStorage, uids.MPEG2MPML),
    ]


def test_c_store_reports_exceeded_limit_in_error_comment(tmp_path, uid):
    with LocalGateway(tmp_path, max_instance_bytes=2**20, max_study_instances=2) as gateway:
        oversized_response, *accepted_responses, excess_response = gateway.store_datasets(
            create_image(uid, 9, matrix_size=1500),
            *(create_image(uid, instance_number) for instance_number in (1, 2, 3)),
        )

        assert [response.Status for response in accepted_responses] == [SUCCESS, SUCCESS]
        assert oversized_response.Status == excess_response.Status == LIMIT_EXCEEDED
        assert "limit of 1 MiB" in oversized_response.ErrorComment
        assert "limit of 2 per study" in excess_response.ErrorComment
        assert len(gateway.list_stored_files()) == 2
        wait_until(lambda: not gateway.list_staging_files())


def test_c_store_writes_nothing_below_min_free_bytes(tmp_path, uid):
    with LocalGateway(tmp_path, min_free_bytes=2**62) as gateway:
        [response] = gateway.store_datasets(create_image(uid))

        assert response.Status == OUT_OF_RESOURCES
        assert gateway.http.get("/studies").json()["items"] == []
        assert gateway.list_stored_files() == []
        wait_until(lambda: not gateway.list_staging_files())


def test_c_store_returns_out_of_resources_on_database_error(gateway, uid, monkeypatch):
    def raise_database_error(*_):
        raise OperationalError("statement", None, Exception("internal text"))

    with monkeypatch.context() as patch:
        patch.setattr(service, "index_instances", raise_database_error)
        [response] = gateway.store_datasets(create_image(uid))

    assert response.Status == OUT_OF_RESOURCES
    assert "internal" not in response.ErrorComment
    wait_until(lambda: not gateway.list_staging_files())
    assert gateway.store_datasets(create_image(uid))[0].Status == SUCCESS


def test_audit_log_records_calling_ae(gateway, uid):
    gateway.store_datasets(create_image(uid))

    [entry] = wait_until(lambda: gateway.http.get("/audit", params={"study_instance_uid": uid}).json()["items"])
    assert (entry["actor"], entry["address"], entry["action"]) == ("PACS", "127.0.0.1", "send")
