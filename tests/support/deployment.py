"""A complete embedded or scaled deployment with its own servers, and fault injection helpers."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from pathlib import Path
from unittest import mock

import psutil
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage
from pynetdicom import AE
from sqlalchemy import select

from app.pynetdicom_adapter import protect_responses
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import Instance, Study
from prostate_cad.service.queues import workers
from prostate_cad.settings import Settings
from tests.support.job_queue import QueueDriver
from tests.support.servers import Postgres, Redis, wait_until
from tests.support.service import TIMEOUT_S, Service

DEPLOYMENT_MODES = ("embedded", "scaled")


class Deployment(ExitStack):
    """A deployment of `service_count` services, each a gateway with an embedded job runner or one Celery worker."""

    def __init__(self, directory, mode, service_count=1, command_prefix=(), **settings):
        """Create a deployment that prepends `command_prefix` to every gateway and worker command."""
        super().__init__()
        self._command_prefix = command_prefix
        self.directory, self.is_scaled = directory, mode == "scaled"
        self._service_count, self._settings = service_count, settings

    def __enter__(self):
        try:
            self._start_services()
        except BaseException:
            self.close()
            raise
        return self

    def _start_services(self):
        database_url = None
        if self.is_scaled:
            self.postgres, self.redis = self.enter_context(Postgres()), self.enter_context(Redis())
            database_url = self.postgres.create_database()
            self._settings |= {"DATABASE_URL": database_url, "BROKER_URL": self.redis.url}
        self.services = [Service(self.directory, **self._settings) for _ in range(self._service_count)]
        self.service = self.services[0]
        for service in self.services:
            for process in (service.gateway, *service.workers):
                process.command[:0] = self._command_prefix
        # Start concurrently on an empty database, as after a power failure or `docker compose up`.
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.enter_context, self.services))
        self.settings = Settings(data_dir=self.service.data_dir, database_url=database_url)
        self.database = self.enter_context(closing(Database(self.settings)))

    @property
    def log(self):
        return "".join(service.log for service in self.services)

    def wait_until(self, condition):
        return wait_until(condition, TIMEOUT_S, lambda: self.log)

    def wait_for_models(self):
        """Wait until the current runner of each service reports a loaded model."""

        def are_models_loaded():
            with self.database.read() as session:
                ready_worker_names = [
                    worker.name for worker in workers.list_live_workers(session) if worker.model_version
                ]
            pids = [get_runner_process(service).popen.pid for service in self.services]
            return all(any(f"-{pid}-" in name for name in ready_worker_names) for pid in pids)

        self.wait_until(are_models_loaded)

    @property
    def queue_driver(self):
        return QueueDriver(self.database, self.settings)

    def expire_leases(self):
        self.queue_driver.make_jobs_due()

    def read_stored_files(self, study_uid):
        """Return the content of the study's files, by SOP Instance UID."""
        query = select(Instance).join(Study).where(Study.study_instance_uid == study_uid)
        with self.database.read() as session:
            rows = session.scalars(query).all()
        data_directory = self.database.data_dir
        return {row.sop_instance_uid: (data_directory / row.path).read_bytes() for row in rows}


def get_runner_process(service):
    """Return the process that leases the jobs of `service`."""
    return service.workers[0] if service.workers else service.gateway


def restart_process(service, process):
    service.start_gateway() if process is service.gateway else process.start()


def get_analysis_processes(process):
    """Return the analysis subprocesses of `process`: one, or none until it is restarted."""
    with suppress(psutil.Error):
        children = psutil.Process(process.popen.pid).children()
        return [child_process for child_process in children if "analysis" in child_process.cmdline()]
    return []


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_association(service):
    sender = AE("PACS")
    sender.acse_timeout = sender.dimse_timeout = sender.network_timeout = 300
    sender.add_requested_context(MRImageStorage, ExplicitVRLittleEndian)
    association = sender.associate("127.0.0.1", service.dicom_port)
    protect_responses(association)
    return association


def store_files(association, files):
    return {association.send_c_store(dcmread(BytesIO(content))).Status for content in files.values()}


def strip_file_meta(content):
    """Return `content` without the preamble and file meta group, which a receiver rewrites."""
    return content[144 + int.from_bytes(content[140:144], "little") :]


class FaultInjector:
    """A fault injector for analysis processes that start while its context is active."""

    def __init__(self, directory):
        self._directory = directory
        hook_directory = str(Path(__file__).with_name("fault_injection_hook"))
        python_path = os.pathsep.join(filter(None, [hook_directory, os.environ.get("PYTHONPATH")]))
        self._environ_patch = mock.patch.dict(
            os.environ, PYTHONPATH=python_path, FAULT_INJECTION_DIRECTORY=str(directory)
        )
        # A child process that this process starts directly takes its PYTHONPATH from `sys.path`.
        self._sys_path_patch = mock.patch.object(sys, "path", [hook_directory, *sys.path])

    def __enter__(self):
        self._environ_patch.start()
        self._sys_path_patch.start()
        return self

    def __exit__(self, *_):
        self._sys_path_patch.stop()
        self._environ_patch.stop()

    def inject_fault(self, study, fault):
        """Inject `fault` into every analysis of `study` until `clear_fault` is called.

        `fault` is "hang", "crash", "exhaust memory", or the message of an exception to raise.
        """
        (self._directory / f"{study.uid}.fault").write_text(fault)

    def clear_fault(self, study):
        (self._directory / f"{study.uid}.fault").unlink()

    def wait_for_fault(self, study):
        """Wait until the fault is next triggered, and return the PID of the affected process."""
        marker_path = self._directory / f"{study.uid}.triggered"
        pid = wait_until(lambda: marker_path.exists() and marker_path.read_text(), TIMEOUT_S)
        marker_path.unlink()
        return int(pid)
