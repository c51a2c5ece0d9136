"""End-to-end delivery tests against real DICOM peers."""

import os
import subprocess
from io import BytesIO
from zipfile import ZipFile

from pydicom import dcmread, uid

from prostate_cad.dicom.synthetic.study import SyntheticOptions, write_study
from tests.support.deployment import Deployment
from tests.support.numbered_studies import NumberedStudy
from tests.support.outbox import RESULT_SOP_CLASSES
from tests.support.pacs import ORTHANC_PORT, ORTHANC_URL, run_in_network_namespace, run_orthanc, run_storescp
from tests.support.programs import find_program
from tests.support.receivers import DicomReceiver, HttpReceiver
from tests.support.servers import wait_until
from tests.support.service import TIMEOUT_S, Service
from tests.support.validators import get_dciodvfy_errors


def get_result_instances(service, study_uid):
    """Return the SOP Class UID of each instance of the current result, by SOP Instance UID."""
    response = service.http.get(f"/studies/{study_uid}/result/zip").raise_for_status()
    with ZipFile(BytesIO(response.content)) as archive:
        names = [name for name in archive.namelist() if name.endswith(".dcm")]
        datasets = [dcmread(archive.open(name), stop_before_pixels=True) for name in names]
    return {dataset.SOPInstanceUID: dataset.SOPClassUID for dataset in datasets}


def find_pacs_instances(pacs):
    """Return the Orthanc ID of each prostate-cad instance, by SOP Instance UID."""
    query = {"Level": "Instance", "Expand": True, "Query": {"Manufacturer": "prostate-cad"}}
    matches = pacs.post("/tools/find", json=query).json()
    return {instance["MainDicomTags"]["SOPInstanceUID"]: instance["ID"] for instance in matches}


def wait_for_delivery(service, **expected_fields):
    def find_delivery():
        deliveries = service.http.get("/deliveries").json()["items"]
        matches = (
            delivery
            for delivery in deliveries
            if all(str(text) in str(delivery[key]) for key, text in expected_fields.items())
        )
        return next(matches, None)

    return wait_until(find_delivery, TIMEOUT_S, lambda: service.http.get("/deliveries").text + service.log)


def test_delivery_requires_destination_settings_only_on_gateway(tmp_path):
    study = NumberedStudy()
    with (
        DicomReceiver() as pacs,
        HttpReceiver(lambda request: (204, b"")) as webhook,
        Deployment(tmp_path, "scaled") as deployment,
    ):
        service = deployment.service
        service.gateway.kill()
        service.settings |= {
            "DESTINATIONS": f"{pacs.url}?objects=sr",
            "WEBHOOK_URL": webhook.url,
            "WEBHOOK_SECRET": "secret",
        }
        service.start_gateway()
        service.upload_files(study.to_zip())
        for destination in (pacs.url, "webhook"):
            wait_for_delivery(service, destination=destination, status="delivered")
    assert (pacs.stored_sop_classes, len(webhook.requests)) == ([uid.Comprehensive3DSRStorage], 1)


@run_in_network_namespace
def test_orthanc_round_trip_delivers_all_object_types_and_starts_no_new_job(tmp_path, unpack_archive):
    source_directory = unpack_archive("dicom/ProstateX-0015")
    study_uid = dcmread(next(source_directory.rglob("*.dcm"))).StudyInstanceUID
    settings = {
        "DICOM_PORT": 11112,
        "ALLOWED_CALLERS": "ORTHANC@127.0.0.1",
        "DESTINATIONS": f"dicom://ORTHANC@127.0.0.1:{ORTHANC_PORT}",
        "QUIET_SECONDS": 2,
        "SETTLE_SECONDS": 3,
    }
    with Service(tmp_path, **settings) as service, run_orthanc(tmp_path / "orthanc") as pacs:

        def has_forwarded_all_instances():
            received_count = service.http.get(f"/studies/{study_uid}").json().get("instance_count")
            return received_count == pacs.get("/statistics").json()["CountInstances"]

        pacs.post("/modalities/cad/echo", json={}).raise_for_status()
        subprocess.run(
            [find_program("storescu"), "+sd", "+r", "127.0.0.1", str(ORTHANC_PORT), source_directory],
            env=os.environ | {"TCP_NODELAY": "1"},
            check=True,
        )
        wait_until(has_forwarded_all_instances, TIMEOUT_S, lambda: service.log)
        result = service.wait_for_result(study_uid)
        finished_at = service.get_study(study_uid)["job"]["finished_at"]
        wait_for_delivery(service, status="delivered", version=result["version"])
        wait_until(has_forwarded_all_instances, TIMEOUT_S, lambda: service.log)

        study = service.get_study(study_uid)
        assert (study["status"], study["job"]["finished_at"]) == ("done", finished_at)
        assert len(pacs.get("/studies").json()) == 1
        result_instances, pacs_instances = get_result_instances(service, study_uid), find_pacs_instances(pacs)
        assert set(result_instances.values()) == set(RESULT_SOP_CLASSES)
        for sop_instance_uid in result_instances:
            path = tmp_path / "fetched.dcm"
            path.write_bytes(pacs.get(f"/instances/{pacs_instances[sop_instance_uid]}/file").content)
            assert get_dciodvfy_errors(path) == []


@run_in_network_namespace
def test_delivery_reports_and_isolates_failing_destinations_and_recovers_on_retry(tmp_path):
    options = SyntheticOptions()
    files = write_study(tmp_path / "study", options)
    legacy_pacs_url, storescp_directory = "dicom://OLD@127.0.0.1:1040", tmp_path / "storescp"
    with DicomReceiver() as out_of_space_pacs, run_orthanc(tmp_path / "orthanc") as pacs:
        out_of_space_pacs.status_callback = lambda dataset: 0xA700
        destinations = f"{legacy_pacs_url},{out_of_space_pacs.url},{ORTHANC_URL}/dicom-web"
        with Service(tmp_path, DESTINATIONS=destinations, DELIVERY_RETRY_SECONDS=3600) as service:

            def retry_delivery(delivery):
                service.http.post(f"/deliveries/{delivery['id']}/retry").raise_for_status()

            service.upload_files(*files).raise_for_status()
            wait_for_delivery(service, destination="dicom-web", status="delivered")
            result_instances = get_result_instances(service, options.study_instance_uid)
            assert find_pacs_instances(pacs).keys() == result_instances.keys()

            unreachable_delivery = wait_for_delivery(service, destination=legacy_pacs_url, error="Connection refused")
            with run_storescp(storescp_directory, 1040, only_captures=True):
                retry_delivery(unreachable_delivery)
                rejected_delivery = wait_for_delivery(service, error="does not accept Segmentation Storage")
            capture_count = list(result_instances.values()).count(uid.SecondaryCaptureImageStorage)
            assert rejected_delivery["objects_stored"] == len(list(storescp_directory.glob("*.dcm"))) == capture_count

            out_of_space_delivery = wait_for_delivery(service, destination=out_of_space_pacs.url, error="0xA700")
            service.gateway.kill()
            service.start_gateway()
            out_of_space_pacs.status_callback = lambda dataset: 0
            with run_storescp(storescp_directory, 1040):
                for delivery in (rejected_delivery, out_of_space_delivery):
                    retry_delivery(delivery)
                    wait_for_delivery(service, destination=delivery["destination"], status="delivered")
    assert {dcmread(path).SOPInstanceUID for path in storescp_directory.glob("*.dcm")} == result_instances.keys()
    assert sorted(dataset.SOPInstanceUID for dataset in out_of_space_pacs.stored_datasets) == sorted(result_instances)
