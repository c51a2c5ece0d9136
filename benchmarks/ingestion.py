"""Time to store and index studies durably, compared with Orthanc in its default configuration."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import httpx
import psutil

from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds, zip_directory
from prostate_cad.dicom.parsing.parser import read_header
from tests.support.images import create_image_bytes
from tests.support.memory import get_peak_rss_mib
from tests.support.programs import find_program
from tests.support.servers import wait_until
from tests.support.service import Service

ORTHANC_URL, ORTHANC_PORT = "http://127.0.0.1:8042", 4242
SENDER_COUNT = 8
LARGE_UPLOAD_MIB = 2048


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    """Yield medians over distinct studies, so that no receiver is sent a study twice."""
    study_directories = context.study_directories[: context.repeat_count]
    os.sync()

    def compare_with_orthanc(
        measure_transfer_s: Callable[[int, Path], float], orthanc_directories: Sequence[Path]
    ) -> dict:
        with run_service(context) as service:
            service_s = statistics.median(
                measure_transfer_s(service.dicom_port, directory) for directory in study_directories
            )
        with _run_orthanc(context):
            orthanc_s = statistics.median(
                measure_transfer_s(ORTHANC_PORT, directory) for directory in orthanc_directories
            )
        return {"value": service_s, "baseline_label": "Orthanc", "baseline_value": orthanc_s}

    # Orthanc's time here is dominated by delayed ACKs and is constant, so one run is sufficient.
    default_comparison = compare_with_orthanc(
        partial(measure_c_store_s, is_nagle_disabled=False), study_directories[:1]
    )
    yield Measurement("C-STORE of a study, `storescu` with default settings", **default_comparison, limit=1 / 15)
    no_delay_comparison = compare_with_orthanc(measure_c_store_s, study_directories)
    yield Measurement("C-STORE of a study, with `TCP_NODELAY`", **no_delay_comparison, limit=1)
    yield Measurement(
        "C-STORE of a study, split among eight senders",
        **compare_with_orthanc(partial(measure_c_store_s, sender_count=SENDER_COUNT), study_directories),
    )
    yield _measure_zip_upload(context, study_directories)
    with run_service(context) as service:
        replicated_s = measure_c_store_s(service.dicom_port, _replicate_study(context, study_directories[0]))
        yield Measurement(
            "C-STORE of ten times as many images", replicated_s, "s", "Unmodified study", no_delay_comparison["value"]
        )
        _upload_large_study(service)
        peak_mib = get_peak_rss_mib(service.gateway.popen.pid)
        yield Measurement("Peak memory of the gateway during a 2 GiB upload", peak_mib, "MiB", limit=300)


def _list_dicom_files(directory: Path) -> list[Path]:
    return sorted(directory.rglob("*.dcm"))


def measure_c_store_s(port: int, directory: Path, *, is_nagle_disabled: bool = True, sender_count: int = 1) -> float:
    files = _list_dicom_files(directory)
    command = [find_program("storescu"), "127.0.0.1", str(port)]
    environment = {name: value for name, value in os.environ.items() if name != "TCP_NODELAY"}
    environment |= {"TCP_NODELAY": "1"} if is_nagle_disabled else {}

    def send_files() -> None:
        batches = (files[sender_index::sender_count] for sender_index in range(sender_count))
        senders = [subprocess.Popen([*command, *batch], env=environment) for batch in batches]
        assert [sender.wait() for sender in senders] == [0] * sender_count

    return measure_seconds(send_files)


def _measure_zip_upload(context: BenchmarkContext, study_directories: Sequence[Path]) -> Measurement:
    archives = [zip_directory(directory) for directory in study_directories]
    durations_s = []
    with run_service(context) as service:
        for archive in archives:
            response = service.upload_files(archive).raise_for_status()
            durations_s.append(response.elapsed.total_seconds())
            # Wait for the analysis, which would otherwise share the CPU with the next upload.
            [study] = response.json()["studies"]
            service.http.get(f"/studies/{study['study_instance_uid']}/result/objects?wait=300")
    with _run_orthanc(context) as orthanc:
        responses = (orthanc.post("/instances", content=archive).raise_for_status() for archive in archives)
        orthanc_s = statistics.median(response.elapsed.total_seconds() for response in responses)
    return Measurement("Zip upload of a study", statistics.median(durations_s), "s", "Orthanc", orthanc_s, limit=0.5)


def _replicate_study(context: BenchmarkContext, study_directory: Path) -> Path:
    """Write ten copies of each image, which differ in the last digit of the SOP Instance UID."""
    directory = context.make_directory("replicated")
    for image_index, file in enumerate(_list_dicom_files(study_directory)):
        content = file.read_bytes()
        uid = read_header(content).sop_instance_uid
        for copy_index in range(10):
            modified_content = content.replace(uid.encode(), f"{uid[:-1]}{copy_index}".encode())
            (directory / f"{image_index}-{copy_index}.dcm").write_bytes(modified_content)
    os.sync()
    return directory


def _upload_large_study(service: Service) -> None:
    def generate_multipart_body() -> Iterator[bytes]:
        for image_index in range(LARGE_UPLOAD_MIB // 2):
            yield b'--edge\r\nContent-Disposition: form-data; name="files"; filename="f"\r\n\r\n'
            yield create_image_bytes("1.2.3", image_index, matrix_size=1024) + b"\r\n"
        yield b"--edge--"

    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    response_body = (
        service.http.post("/studies", headers=headers, content=generate_multipart_body()).raise_for_status().json()
    )
    assert response_body["studies"][0]["instance_count"] == LARGE_UPLOAD_MIB // 2


@contextmanager
def run_service(context: BenchmarkContext, **settings: str) -> Iterator[Service]:
    with Service(Path(mkdtemp(dir=context.temp_directory)), QUIET_SECONDS=3600, **settings) as service:
        service.gateway.wait_for_log("is ready, with model")
        yield service


@contextmanager
def _run_orthanc(context: BenchmarkContext) -> Iterator[httpx.Client]:
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "Orthanc listens on all interfaces: run it in a loopback-only network namespace."
    directory = Path(mkdtemp(dir=context.temp_directory))
    (directory / "orthanc.json").write_text(json.dumps({"StorageDirectory": str(directory)}))
    process = subprocess.Popen(
        [find_program("Orthanc"), directory / "orthanc.json"],
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TCP_NODELAY": "1"},  # Orthanc's fastest configuration.
    )
    try:
        with httpx.Client(base_url=ORTHANC_URL, trust_env=False, timeout=300) as client:
            wait_until(partial(_is_orthanc_ready, client))
            yield client
    finally:
        process.kill()
        process.wait()


def _is_orthanc_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/system").is_success
    return False
