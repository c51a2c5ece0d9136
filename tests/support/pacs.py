"""Real Orthanc and DCMTK `storescp` servers.

Both listen on all interfaces, so their tests run in a network namespace that has only loopback.
"""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.programs import find_program
from tests.support.servers import wait_until
from tests.support.service import NO_KEEP_ALIVE, TIMEOUT_S

REPOSITORY_ROOT = Path(__file__).parents[2]
ORTHANC_URL, ORTHANC_PORT = "http://127.0.0.1:8042", 4242
_DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_IN_NAMESPACE_VARIABLE = "TEST_IN_NETWORK_NAMESPACE"


def run_in_network_namespace(test_function):
    """Decorate `test_function` to run in a pytest subprocess in a new namespace, where all ports are free."""

    @functools.wraps(test_function)
    def run_test(**fixtures):
        if _IN_NAMESPACE_VARIABLE in os.environ:
            return test_function(**fixtures)
        unshare_command = [find_program("unshare"), "--map-root-user", "--net"]
        if subprocess.run([*unshare_command, "true"], capture_output=True).returncode:
            pytest.skip("this user is not permitted to create a network namespace")
        node_id = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        command = [sys.executable, "-m", "pytest", "-q", node_id, "--basetemp"]
        script = f'{find_program("ip")} link set lo up && exec "$@"'
        process = subprocess.run(
            [*unshare_command, "sh", "-c", script, "sh", *command, fixtures["tmp_path"] / "namespace"],
            cwd=REPOSITORY_ROOT,
            env=os.environ | {_IN_NAMESPACE_VARIABLE: "1"},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        if "1 passed" not in process.stdout:
            pytest.skip(process.stdout)
        return None

    return run_test


def read_documented_snippet(language):
    """Return the first `language` code block of docs/pacs.md."""
    page = (REPOSITORY_ROOT / "docs" / "pacs.md").read_text()
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


@contextmanager
def _run_server(command, directory, port):
    assert _IN_NAMESPACE_VARIABLE in os.environ, "Decorate the test with run_in_network_namespace."
    log_path = directory / "log"
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=os.environ | {"TCP_NODELAY": "1"})

    def is_listening():
        assert process.poll() is None, log_path.read_text()
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        wait_until(is_listening, get_diagnostics=log_path.read_text)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_orthanc(directory):
    """Run Orthanc with the documented configuration on loopback, and yield a REST API client."""
    executable = find_program("Orthanc")
    if not _DICOMWEB_PLUGIN.exists():
        pytest.skip("Orthanc's DICOMweb plugin is not installed")
    directory.mkdir()
    (directory / "forward.lua").write_text(read_documented_snippet("lua"))
    configuration = json.loads(read_documented_snippet("json").replace("10.0.0.9", "127.0.0.1")) | {
        "LuaScripts": [str(directory / "forward.lua")],
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "Plugins": [str(_DICOMWEB_PLUGIN)],
        "StableAge": 1,
        "DicomScuTimeout": TIMEOUT_S,
        "DicomScpTimeout": TIMEOUT_S,
        "SyncStorageArea": False,
        "JobsHistorySize": 1000,
    }
    (directory / "orthanc.json").write_text(json.dumps(configuration))
    with (
        _run_server([executable, directory / "orthanc.json"], directory, 8042),
        httpx.Client(base_url=ORTHANC_URL, trust_env=False, timeout=TIMEOUT_S, limits=NO_KEEP_ALIVE) as client,
    ):
        yield client


_CAPTURES_ONLY_PROFILE = r"""
[[TransferSyntaxes]]
[Implicit]
TransferSyntax1 = LittleEndianImplicit
[[PresentationContexts]]
[Captures]
PresentationContext1 = SecondaryCaptureImageStorage\Implicit
[[Profiles]]
[Captures]
PresentationContexts = Captures
"""


@contextmanager
def run_storescp(directory, port, only_captures=False):
    """Run `storescp`, which stores instances in `directory` as .dcm files."""
    directory.mkdir(exist_ok=True)
    (directory / "profile").write_text(_CAPTURES_ONLY_PROFILE)
    profile_options = ["-xf", directory / "profile", "Captures"] if only_captures else []
    command = [find_program("storescp"), *profile_options, "-od", directory, "-fe", ".dcm", str(port)]
    with _run_server(command, directory, port):
        yield
