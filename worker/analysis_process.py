"""The analysis subprocess, which can hang, crash or be killed without affecting its parent."""

import logging
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from prostate_cad.concurrency.child_process import ChildExitedError, ChildProcess
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queues.jobs import JobLease
from prostate_cad.settings import Settings
from worker.errors import JobAttemptError


@dataclass(frozen=True)
class RunJobRequest:
    """A request whose response is the study's final status, or None if the lease was lost.

    After `Status.DONE`, a second response follows when the DICOM objects have been written.
    """

    lease: JobLease
    staging_path: Path


class AnalysisProcess(ChildProcess[RunJobRequest]):
    """The subprocess that processes jobs. Its first response is the loaded model's version."""

    def __init__(self, settings: Settings) -> None:
        super().__init__("analysis", partial(_serve_requests, settings))

    def receive_response(self, on_poll: Callable[[], object] = lambda: None) -> Any:
        """Return the next response, or raise `JobAttemptError` after an error or a crash."""
        try:
            response = super().receive_response(on_poll)
        except ChildExitedError as error:
            raise JobAttemptError.from_exit_code(error.exit_code) from None
        if isinstance(response, JobAttemptError):
            raise response
        return response


def _serve_requests(settings: Settings, connection: Connection) -> None:
    # The parent handles these signals, and lets the current job finish while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):  # On Linux, make the OOM killer select this process before its parent.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Library warnings can contain DICOM attribute values. Only the parent process writes logs.
    warnings.simplefilter("ignore")
    logging.disable()
    try:
        from worker.job_processor import JobProcessor  # Slow to import, and unused in the parent.

        processor = JobProcessor(settings)
    except Exception as error:
        connection.send(JobAttemptError.from_error(error))
        return
    connection.send(processor.model_version)
    while True:
        request: RunJobRequest = connection.recv()
        status = _send_outcome(connection, partial(processor.process_job, request.lease, request.staging_path))
        # No second request is awaited: a blocked parent would otherwise keep the objects locked.
        if status is Status.DONE:
            _send_outcome(connection, partial(processor.write_objects, request.lease.study_id))


def _send_outcome(connection: Connection, compute_response: Callable[[], object]) -> object:
    """Send and return the result of `compute_response`, or the `JobAttemptError` for its exception."""
    try:
        response = compute_response()
    except Exception as error:
        response = JobAttemptError.from_error(error)
    connection.send(response)
    return response
