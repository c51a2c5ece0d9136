"""A real `prostate-cad serve` process, optionally with Celery workers.

    with Service(tmp_path, QUIET_SECONDS=2) as service:
        service.send_dicom(directory)  # or service.upload_files(path_or_bytes, ...)
        result = service.wait_for_result(uid)

Settings are environment variable names without the prefix. With `BROKER_URL` and `DATABASE_URL`,
`worker_count` Celery workers also start. `service.gateway` and `service.workers` can be killed and
restarted on the same ports and directory. Two services on one directory act as two gateways.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx

from tests.support.programs import CLI_EXECUTABLE, find_program
from tests.support.servers import reserve_port, wait_until

ADMIN_TOKEN = "token-of-the-tests"
TIMEOUT_S = 300
# A server can close an idle connection just as a slow client reuses it.
NO_KEEP_ALIVE = httpx.Limits(max_keepalive_connections=0)


def build_environment(**settings):
    """Return the current environment, with all PROSTATE_CAD_ variables replaced by `settings`."""
    inherited_variables = {name: value for name, value in os.environ.items() if not name.startswith("PROSTATE_CAD_")}
    return inherited_variables | {f"PROSTATE_CAD_{name}": str(value) for name, value in settings.items()}


class CliProcess:
    """A `prostate-cad` process group. Its log is appended to across restarts."""

    def __init__(self, directory, arguments, settings):
        self.command = [CLI_EXECUTABLE, *arguments]
        self.settings = settings
        self.popen = None
        self._log_path = directory / f"{arguments[0]}-{uuid4().hex[:8]}.log"
        self._log_path.touch()

    @property
    def log(self):
        return self._log_path.read_text()

    def start(self):
        with self._log_path.open("ab") as log_file:
            self.popen = subprocess.Popen(
                self.command,
                stdout=log_file,
                stderr=log_file,
                cwd=self._log_path.parent,
                env=build_environment(**self.settings),
                start_new_session=True,
            )

    def wait_for_log(self, pattern, offset=0):
        """Wait for the first match of `pattern` in the log after `offset`.

        Record `offset` before the action that causes the log line.
        """

        def find_match():
            has_exited = self.popen.poll() is not None
            match = re.search(pattern, self.log[offset:])
            assert match or not has_exited, self.log
            return match

        return wait_until(find_match, TIMEOUT_S, lambda: self.log)

    def terminate(self):
        """Send SIGTERM, wait for the process to drain, and return its exit status."""
        self.popen.terminate()
        return self.popen.wait(TIMEOUT_S)

    def kill(self):
        """Send SIGKILL to the process group."""
        if self.popen:
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
            self.popen = None


class GatewayClient:
    """A DICOM and HTTP client of a gateway."""

    url: str
    dicom_port: int
    http: httpx.Client
    """A client with the base path /api/v1 and the admin token."""

    def connect(self, url, dicom_port, token=ADMIN_TOKEN, **options):
        self.url, self.dicom_port = url, dicom_port
        self.http = httpx.Client(
            base_url=f"{url}/api/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT_S + 10,
            trust_env=False,
            limits=NO_KEEP_ALIVE,
            **options,
        )

    def build_storescu_command(self, *paths, options=()):
        """Return the DCMTK `storescu` command that sends `paths`, which are files or directories."""
        peer_options = ["-aec", "PROSTATE_CAD", "127.0.0.1", str(self.dicom_port)]
        return [find_program("storescu"), "+sd", "+r", *options, *peer_options, *map(str, paths)]

    def send_dicom(self, *paths, options=()):
        process = subprocess.run(self.build_storescu_command(*paths, options=options), capture_output=True)
        assert process.returncode == 0, process.stderr.decode()

    def upload_files(self, *files, **fields):
        """Upload `files` and return the response. Each is a path, bytes, or (name, bytes)."""
        parts = [("files", _to_named_file(file)) for file in files]
        return self.http.post("/studies", files=parts, data=fields)

    def get_study(self, uid):
        return self.http.get(f"/studies/{uid}").raise_for_status().json()

    def wait_for_study(self, uid):
        """Wait until the study has a final status, and return the study's details."""
        self.http.get(f"/studies/{uid}/result", params={"wait": TIMEOUT_S})
        return self.get_study(uid)

    def wait_for_result(self, uid):
        response = self.http.get(f"/studies/{uid}/result", params={"wait": TIMEOUT_S})
        assert response.status_code == 200, response.text
        return response.json()


def _to_named_file(file):
    if isinstance(file, Path):
        return file.name, file.read_bytes()
    return ("file", file) if isinstance(file, bytes) else file


class Service(GatewayClient):
    def __init__(self, directory, *, worker_count=1, arguments=(), **settings):
        self.data_dir = directory / "data"
        self.settings = {
            "DATA_DIR": self.data_dir,
            "HTTP_PORT": reserve_port(),
            "DICOM_PORT": reserve_port(),
            "ADMIN_TOKEN": ADMIN_TOKEN,
            "QUIET_SECONDS": 0.2,
            "MIN_FREE_BYTES": 0,
            # Long timeouts, so that none expires unless a test forces expiry, even on a slow machine.
            "LEASE_SECONDS": 3600,
            "IDLE_SECONDS": 3600,
            "DRAIN_SECONDS": 3600,
            "DELIVERY_TIMEOUT_SECONDS": 3600,
        } | settings
        """Settings of all processes. A change takes effect when a process next starts."""
        self.gateway = CliProcess(directory, ["serve", *arguments], self.settings)
        if "BROKER_URL" not in settings:
            worker_count = 0
        self.workers = [CliProcess(directory, ["worker"], self.settings) for _ in range(worker_count)]

    def __enter__(self):
        try:
            for worker in self.workers:
                worker.start()
            self.start_gateway()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in (self.gateway, *self.workers):
            process.kill()

    @property
    def log(self):
        return "".join(process.log for process in (self.gateway, *self.workers))

    def start_gateway(self):
        """Start the gateway, and wait until its HTTP and DICOM ports accept connections."""
        log_offset = len(self.gateway.log)
        self.gateway.start()
        match = self.gateway.wait_for_log(r"HTTP +(\S+)\nDICOM +\S+:(\d+)\n", log_offset)
        self.connect(match[1], int(match[2]))
