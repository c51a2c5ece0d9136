"""Worst-case fault injection into real processes, in both deployment modes."""

import json
import os
import signal
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.deployment import (
    DEPLOYMENT_MODES,
    Deployment,
    get_runner_process,
    has_exited,
    open_association,
    restart_process,
    store_files,
    strip_file_meta,
)
from tests.support.images import PATIENT_ID, PATIENT_NAME
from tests.support.numbered_studies import ADC_SERIES, DWI_SERIES, T2_SERIES, NumberedStudy


@pytest.fixture(scope="module", params=DEPLOYMENT_MODES)
def deployment(request, fault_injector, tmp_path_factory):
    settings = {"MAX_ATTEMPTS": 2, "RETRY_SECONDS": 0}
    with Deployment(tmp_path_factory.mktemp(request.param), request.param, **settings) as running_deployment:
        yield running_deployment


def parametrize_scaled_only(test_function):
    return pytest.mark.parametrize("deployment", ["scaled"], indirect=True)(test_function)


@pytest.fixture
def service(deployment):
    return deployment.service


@pytest.fixture
def blocked_pid(service, fault_injector, study):
    """The PID of the analysis process, blocked in the study's job until the fault is cleared."""
    fault_injector.inject_fault(study, "hang")
    service.upload_files(study.to_zip()).raise_for_status()
    return fault_injector.wait_for_fault(study)


def assert_single_result(service, study):
    assert service.wait_for_result(study.uid)["candidates"][0]["side"] == "left"
    assert [version["version"] for version in service.get_study(study.uid)["versions"]] == [1]


def assert_files_stored(deployment, study, files):
    stored_files = {uid: strip_file_meta(file) for uid, file in deployment.read_stored_files(study.uid).items()}
    assert stored_files == {uid: strip_file_meta(file) for uid, file in files.items()}


def test_gateway_keeps_acknowledged_instances_after_sigkill(deployment, service, study):
    association = open_association(service)
    assert store_files(association, study.get_files(T2_SERIES)) == {0}
    service.gateway.kill()
    association.abort()
    service.start_gateway()
    assert_files_stored(deployment, study, study.get_files(T2_SERIES))
    deployment.expire_leases()
    assert service.wait_for_study(study.uid)["status"] == "not_analysed"
    service.upload_files(study.to_zip(DWI_SERIES, ADC_SERIES))
    assert_single_result(service, study)


def test_job_is_retried_after_runner_sigkill(deployment, service, fault_injector, study, blocked_pid):
    runner = get_runner_process(service)
    runner.popen.kill()
    deployment.wait_until(lambda: has_exited(blocked_pid))
    fault_injector.clear_fault(study)
    runner.kill()
    restart_process(service, runner)
    deployment.expire_leases()
    assert_single_result(service, study)
    assert service.get_study(study.uid)["job"]["attempts"] == 2


def test_runner_finishes_only_current_job_on_sigterm(deployment, service, fault_injector, study, blocked_pid):
    queued_study = NumberedStudy()
    service.upload_files(queued_study.to_zip(T2_SERIES))
    runner = get_runner_process(service)
    log_offset = len(runner.log)
    os.killpg(runner.popen.pid, signal.SIGTERM)  # The process group, as systemd does.
    runner.wait_for_log("is draining", log_offset)
    fault_injector.clear_fault(study)
    assert runner.popen.wait() == 0
    statuses = [deployment.queue_driver.get_study(sent_study.uid).status for sent_study in (study, queued_study)]
    assert statuses == ["done", "queued"]
    restart_process(service, runner)
    assert service.wait_for_study(queued_study.uid)["status"] == "not_analysed"


def test_worker_discards_result_after_lease_expires(deployment, service, fault_injector, study, blocked_pid):
    deployment.expire_leases()
    deployment.wait_until(lambda: service.get_study(study.uid)["status"] == "queued")
    log_offset = len(get_runner_process(service).log)
    fault_injector.clear_fault(study)
    get_runner_process(service).wait_for_log("Attempt aborted", log_offset)
    assert_single_result(service, study)


def test_single_result_includes_instances_received_during_job(service, fault_injector, study):
    fault_injector.inject_fault(study, "hang")
    service.upload_files(study.to_zip(T2_SERIES, DWI_SERIES))
    fault_injector.wait_for_fault(study)
    service.upload_files(study.to_zip(ADC_SERIES))
    fault_injector.clear_fault(study)
    assert service.wait_for_result(study.uid)["series"]["adc"] == study.get_series_uid(ADC_SERIES)
    assert_single_result(service, study)


def test_delete_study_removes_all_files_during_job(deployment, service, fault_injector, study, blocked_pid):
    log_offset = len(get_runner_process(service).log)
    service.http.delete(f"/studies/{study.uid}").raise_for_status()
    fault_injector.clear_fault(study)
    get_runner_process(service).wait_for_log("Attempt aborted", log_offset)
    files = [*service.data_dir.glob("studies/**/*.*"), *service.data_dir.glob("incoming/**/*.*")]
    assert not [path for path in files if path.is_file() and study.uid.encode() in _read_bytes_or_empty(path)]


def _read_bytes_or_empty(path):
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("crash", "The analysis crashed (Segmentation fault)."),
        ("exhaust memory", "The analysis ran out of memory."),
        (f"Invalid patient: {PATIENT_NAME}, {PATIENT_ID}", "The analysis failed with an internal error."),
    ],
    ids=["crash", "memory", "error"],
)
def test_job_fails_with_reason_and_queue_continues_on_persistent_fault(
    service, fault_injector, study, fault, expected_reason
):
    other_study = NumberedStudy()
    fault_injector.inject_fault(study, fault)
    service.upload_files(study.to_zip(), other_study.to_zip(T2_SERIES))
    failed_study = service.wait_for_study(study.uid)
    assert (failed_study["status"], failed_study["job"]["attempts"]) == ("failed", 2)
    assert failed_study["reason"].startswith(expected_reason)
    assert service.wait_for_study(other_study.uid)["status"] == "not_analysed"
    assert PATIENT_NAME not in service.log
    assert PATIENT_ID not in service.log


def test_failed_study_is_analysed_after_resend(service, fault_injector, study):
    fault_injector.inject_fault(study, "exhaust memory")
    service.upload_files(study.to_zip())
    assert service.wait_for_study(study.uid)["status"] == "failed"
    fault_injector.clear_fault(study)
    service.upload_files(study.to_zip(T2_SERIES))
    assert_single_result(service, study)


def test_gateway_keeps_acknowledged_instances_after_association_abort(deployment, service, study):
    association = open_association(service)
    assert store_files(association, study.get_files(T2_SERIES)) == {0}
    association.abort()
    assert service.wait_for_study(study.uid)["status"] == "not_analysed"
    assert_files_stored(deployment, study, study.get_files(T2_SERIES))


def test_gateway_removes_staging_files_after_interrupted_upload(deployment, service, study):
    parts = [("files", named_file) for named_file in (*study.get_files(T2_SERIES).items(), ("padding", bytes(2**24)))]
    request = service.http.build_request("POST", "/studies", files=parts)
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    body = request.read()
    with socket.create_connection(("127.0.0.1", urlsplit(service.url).port)) as connection:
        connection.sendall(f"POST {request.url.path} HTTP/1.1\r\n{header_lines}\r\n".encode())
        connection.sendall(body[: len(body) // 2])
        deployment.wait_until(lambda: _list_staging_files(service))
    deployment.wait_until(lambda: not _list_staging_files(service))
    assert service.http.get(f"/studies/{study.uid}").status_code == httpx.codes.NOT_FOUND


def _list_staging_files(service):
    return [path for path in service.data_dir.glob("incoming/*/*") if path.name != "lock"]


@parametrize_scaled_only
def test_jobs_run_during_redis_outage_and_notifications_resume_after_restart(
    deployment, service, fault_injector, study
):
    (worker,) = service.workers
    log_offset = len(worker.log)
    deployment.redis.stop()
    log_offset += worker.wait_for_log("Cannot connect to redis", log_offset).end()
    service.upload_files(study.to_zip(T2_SERIES)).raise_for_status()
    assert service.wait_for_study(study.uid)["status"] == "not_analysed"

    deployment.redis.start()
    log_offset += worker.wait_for_log("Connected to redis", log_offset).end()
    # The worker may lease the first job by polling. While the first job blocks the worker, the second job must arrive
    # as a Celery task.
    first_study, second_study = NumberedStudy(), NumberedStudy()
    fault_injector.inject_fault(first_study, "hang")
    service.upload_files(first_study.to_zip()).raise_for_status()
    fault_injector.wait_for_fault(first_study)
    service.upload_files(second_study.to_zip(T2_SERIES)).raise_for_status()
    worker.wait_for_log(r"run_ready_jobs\S+ received", log_offset)
    fault_injector.clear_fault(first_study)
    assert service.wait_for_study(second_study.uid)["status"] == "not_analysed"


@parametrize_scaled_only
def test_redis_messages_have_no_identifiers_and_flush_loses_no_job(
    deployment, service, fault_injector, study, blocked_pid
):
    queued_studies = [NumberedStudy() for _ in range(4)]
    service.upload_files(*(queued_study.to_zip(T2_SERIES) for queued_study in queued_studies))
    with deployment.redis.create_client() as client:
        messages = deployment.wait_until(lambda: client.lrange("prostate_cad", 0, -1))
    assert {json.loads(message)["headers"]["argsrepr"] for message in messages} == {"()"}
    deployment.redis.flush()
    fault_injector.clear_fault(study)
    assert_single_result(service, study)
    assert {service.wait_for_study(queued_study.uid)["status"] for queued_study in queued_studies} == {"not_analysed"}


@parametrize_scaled_only
def test_postgres_outage_rejects_instances_and_loses_no_job(deployment, service, fault_injector, study, blocked_pid):
    outage_study = NumberedStudy()
    single_file = dict([outage_study.get_files(T2_SERIES).popitem()])
    association = open_association(service)
    deployment.postgres.stop()
    assert store_files(association, single_file) == {0xA700}
    assert service.upload_files(outage_study.to_zip(T2_SERIES)).status_code == httpx.codes.SERVICE_UNAVAILABLE
    deployment.postgres.start()
    assert store_files(association, single_file) == {0}
    association.release()
    fault_injector.clear_fault(study)
    assert_single_result(service, study)
    assert_files_stored(deployment, outage_study, single_file)
