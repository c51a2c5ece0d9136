"""Job leasing and supervision of the analysis subprocess, in the gateway or under Celery."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from prostate_cad.concurrency.periodic_task import PeriodicTask
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queues import jobs, workers
from prostate_cad.service.queues.jobs import JobLease, LeaseLostError
from prostate_cad.service.storage.files import StagingDirectory, remove_path
from prostate_cad.settings import Settings
from worker.analysis_process import AnalysisProcess, RunJobRequest
from worker.errors import JobAttemptError

logger = logging.getLogger(__name__)

# The maximum delay before an idle worker leases a job whose notification was lost.
POLL_INTERVAL_S = 2
HEARTBEATS_PER_LEASE = 3
MODEL_RELOAD_DELAY_S = 10
# Separate from the job timeout: the first start compiles code, possibly on slow hardware.
MODEL_LOAD_TIMEOUT_S = 600


class _ShutdownError(Exception):
    """The runner is shutting down, and the current wait is aborted."""


class JobRunner:
    """A context manager that runs one job at a time, and calls `drain` on exit."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._settings = settings
        self._database = database
        self._heartbeat_interval_s = settings.lease_seconds / HEARTBEATS_PER_LEASE
        self._process: AnalysisProcess | None = None
        self._model_version: str | None = None
        self._load_error: str | None = None
        self._next_load_at = 0.0
        self._drain_deadline = math.inf
        self._run_lock = threading.Lock()
        self._heartbeat = PeriodicTask("worker heartbeat", self._record_heartbeat, self._heartbeat_interval_s)
        self._poller = PeriodicTask("job runner", self.run_ready_jobs, POLL_INTERVAL_S)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._staging_directory = self._exit_stack.enter_context(closing(StagingDirectory(self._database.data_dir)))
        self._exit_stack.callback(self._release_resources)
        self._exit_stack.enter_context(self._heartbeat)
        self._exit_stack.enter_context(self._poller)
        return self

    def __exit__(self, *_: object) -> None:
        self.drain()
        self._exit_stack.close()

    def wake(self) -> None:
        """Make the polling thread check for jobs immediately."""
        self._poller.wake()

    def drain(self) -> None:
        """Stop leasing jobs. A job that is still running after `drain_seconds` is requeued."""
        if not self._is_draining:
            self._drain_deadline = time.monotonic() + self._settings.drain_seconds
            logger.info("Worker %s is draining.", self.name)

    def run_ready_jobs(self) -> None:
        with self._run_lock, suppress(_ShutdownError):
            while (process := self._ensure_process()) and (lease := self._lease_next_job()):
                self._run_job(process, lease)

    @property
    def _is_draining(self) -> bool:
        return self._drain_deadline < math.inf

    def _ensure_process(self) -> AnalysisProcess | None:
        if self._is_draining:
            return None
        if self._process and self._process.is_alive:
            return self._process
        if time.monotonic() < self._next_load_at:
            return None
        if self._process:
            self._process.kill()  # The subprocess has already exited: this closes its pipes.
        self._process = AnalysisProcess(self._settings)
        try:
            self._model_version = self._process.receive_response(self._create_load_watchdog())
        except JobAttemptError as error:
            self._process.kill()
            self._model_version, self._load_error = None, f"No model is loaded. {error.cause}"
            self._next_load_at = time.monotonic() + MODEL_RELOAD_DELAY_S
            logger.error("%s %s", self._load_error, error.detail)
        else:
            self._load_error = None
            logger.info("Worker %s is ready, with model %s.", self.name, self._model_version)
        self._heartbeat.wake()
        return self._ensure_process()

    def _lease_next_job(self) -> JobLease | None:
        with self._database.read() as session:
            if not jobs.has_due_jobs(session):
                return None
        with self._database.write() as session:
            return jobs.lease_next_job(session, self._settings, self.name)

    def _run_job(self, process: AnalysisProcess, lease: JobLease) -> None:
        job_logger = logging.LoggerAdapter(logger, {"job_id": lease.job_id})
        job_logger.info("Job %d started.", lease.job_id)
        start_time = time.monotonic()
        try:
            status = self._run_attempt(process, lease)
        except LeaseLostError:
            job_logger.info("Job %d lost its lease (cancelled, changed or reassigned). Attempt aborted.", lease.job_id)
            return
        except JobAttemptError as error:
            job_logger.error("Job %d: %s %s", lease.job_id, error.cause, error.detail)
            return
        except Exception:
            process.kill()  # An unread response would otherwise be attributed to the next job.
            raise
        job_logger.info(
            "Job %d finished with status %s in %.2f s.", lease.job_id, status, time.monotonic() - start_time
        )
        if status is Status.DONE:
            try:
                process.receive_response(self._create_timeout_watchdog())
            except JobAttemptError as error:
                # The result remains valid, and the first request for the objects retries the build.
                job_logger.error("Job %d, writing objects: %s %s", lease.job_id, error.cause, error.detail)

    def _run_attempt(self, process: AnalysisProcess, lease: JobLease) -> Status:
        """Return the status that the subprocess committed, or record the failure and re-raise the error."""
        staging_path = self._staging_directory.generate_path()
        process.send_request(RunJobRequest(lease, staging_path))
        try:
            status: Status | None = process.receive_response(self._create_job_watchdog(lease))
        except JobAttemptError as error:
            # If the database is unavailable, the lease expires and the attempt still counts.
            with suppress(SQLAlchemyError), self._database.write() as session:
                jobs.fail_attempt(session, self._settings, lease, error.cause)
            raise
        except _ShutdownError:
            with self._database.write() as session:
                jobs.requeue_job(session, lease)
            raise
        finally:
            remove_path(staging_path)
        if status is None:
            raise LeaseLostError
        return status

    def _create_load_watchdog(self) -> Callable[[], None]:
        deadline = time.monotonic() + MODEL_LOAD_TIMEOUT_S

        def check_model_load() -> None:
            if self._is_draining:
                raise _ShutdownError
            if time.monotonic() > deadline:
                raise JobAttemptError(f"Loading the model timed out after {MODEL_LOAD_TIMEOUT_S} s.")

        return check_model_load

    def _create_timeout_watchdog(self) -> Callable[[], None]:
        timeout_s = self._settings.job_timeout_seconds
        deadline = time.monotonic() + timeout_s

        def check_deadlines() -> None:
            if time.monotonic() > deadline:
                raise JobAttemptError(f"The analysis exceeded its time limit of {timeout_s:g} s.")
            if time.monotonic() > self._drain_deadline:
                raise _ShutdownError

        return check_deadlines

    def _create_job_watchdog(self, lease: JobLease) -> Callable[[], None]:
        check_deadlines = self._create_timeout_watchdog()
        next_heartbeat_at, has_lease = time.monotonic() + self._heartbeat_interval_s, True

        def check_job() -> None:
            nonlocal next_heartbeat_at, has_lease
            check_deadlines()
            if time.monotonic() < next_heartbeat_at:
                return
            # Allow one more heartbeat interval: the subprocess may have just committed, and a restart takes seconds.
            if not has_lease:
                raise LeaseLostError
            has_lease = self._renew_lease(lease)
            next_heartbeat_at = time.monotonic() + self._heartbeat_interval_s

        return check_job

    def _renew_lease(self, lease: JobLease) -> bool:
        try:
            # The job continues if the database is unavailable. The job's commit checks the lease again.
            with suppress(SQLAlchemyError), self._database.write() as session:
                jobs.renew_lease(session, self._settings, lease)
        except LeaseLostError:
            return False
        return True

    def _record_heartbeat(self) -> None:
        with self._database.write() as session:
            workers.record_heartbeat(
                session, self.name, self._settings.lease_seconds, self._model_version, self._load_error
            )

    def _release_resources(self) -> None:
        if self._process:
            self._process.kill()
        with suppress(SQLAlchemyError), self._database.write() as session:
            workers.unregister_worker(session, self.name)
