"""Real Postgres and Redis servers on loopback, which tests can kill and restart.

with Postgres() as postgres, Redis() as redis:
    settings = {"DATABASE_URL": postgres.create_database(), "BROKER_URL": redis.url}
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psycopg
import redis

from tests.support.programs import find_program

# Below the ephemeral range, which the OS uses for client connections and for servers on port 0.
_PORT_RANGE = range(20_000, 30_000)
_port_locks = []


def reserve_port():
    """Return a port that is reserved across test processes until this one exits, even if unused."""
    for port in _PORT_RANGE:
        # The UDP port of the same number serves as a lock.
        lock_socket = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock_socket.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock_socket.close()
        else:
            _port_locks.append(lock_socket)
            return port
    raise OSError(f"No free port in {_PORT_RANGE}.")


def read_until_eof(connection):
    """Read until end of file or a reset, which occurs if the peer closes with unread data."""
    received_bytes = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(4096):
            received_bytes += chunk
    return received_bytes


def wait_until(condition, timeout_s=120, get_diagnostics=lambda: ""):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Condition not met within timeout_s={timeout_s}. {get_diagnostics()}"
        time.sleep(0.05)
    return value


class _Server:
    """A server process whose port and files persist across restarts."""

    user = None

    def __init__(self, executable):
        self.executable = Path(find_program(executable))
        self.port = reserve_port()
        self.process = None

    def __enter__(self):
        # Not pytest's temporary directory, which is accessible only to the user who runs the tests.
        self.directory = Path(tempfile.mkdtemp(prefix="prostate-cad-test-"))
        try:
            self._initialize_files()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [self.executable, *self._get_arguments()],
                stdout=log_file,
                stderr=log_file,
                cwd=self.directory,
                user=self.user,
            )
        wait_until(lambda: self._is_ready() or self.process.poll() is not None, get_diagnostics=log_path.read_text)
        assert self.process.poll() is None, log_path.read_text()

    def stop(self):
        """Stop the server immediately, without saving its state."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _initialize_files(self):
        pass


class Postgres(_Server):
    stop_signal = signal.SIGQUIT  # No checkpoint: the next start recovers as after a crash.

    def __init__(self, password=None, *, fsync=False):
        """Create a server. Without `fsync`, data survives a process kill but not a host crash."""
        super().__init__("postgres")
        self.fsync = fsync
        self.password = password or uuid4().hex
        self.user = "nobody" if os.geteuid() == 0 else None  # Postgres cannot run as root.

    def get_url(self, database_name="postgres"):
        return f"postgresql://prostate_cad:{self.password}@127.0.0.1:{self.port}/{database_name}"

    def create_database(self, name=None):
        """Create an empty database, and return its URL."""
        name = name or f"test_{uuid4().hex}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def drop_database(self, url):
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _initialize_files(self):
        (self.directory / "password").write_text(self.password)
        (self.directory / "password").chmod(0o644)
        if self.user:
            shutil.chown(self.directory, self.user)
        options = "--no-sync --no-locale -E UTF8 -U prostate_cad -A scram-sha-256 --pwfile password"
        subprocess.run(
            [find_program("initdb"), *options.split(), "data"],
            cwd=self.directory,
            user=self.user,
            check=True,
            capture_output=True,
        )

    def _get_arguments(self):
        network_options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return ["-D", "data", *network_options, "-c", f"fsync={self.fsync}"]

    def _is_ready(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.get_url()):
            return True
        return False


class Redis(_Server):
    stop_signal = signal.SIGKILL

    def __init__(self, password=None, options=None):
        super().__init__("redis-server")
        self.password = password or uuid4().hex
        self.options = options or ["--save", "", "--requirepass", self.password]
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def create_client(self):
        return redis.Redis.from_url(self.url)

    def flush(self):
        with self.create_client() as client:
            client.flushall()

    def _get_arguments(self):
        return [*self.options, "--bind", "127.0.0.1", "--port", str(self.port)]

    def _is_ready(self):
        with suppress(redis.ConnectionError), self.create_client() as client:
            return client.ping()
        return False
