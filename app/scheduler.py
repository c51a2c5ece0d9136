"""The gateway's background tasks: job dispatch, delivery and file cleanup."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime

from app.delivery.sender import run_delivery_senders
from prostate_cad.concurrency.periodic_task import PeriodicTask
from prostate_cad.service.commands.retention import apply_retention
from prostate_cad.service.db.database import Database
from prostate_cad.service.queues import jobs
from prostate_cad.service.storage.deletions import process_deletions
from prostate_cad.settings import Settings
from worker.runner import JobRunner

DISPATCH_INTERVAL_S = 0.2
RENOTIFY_INTERVAL_S = 30
CLEANUP_INTERVAL_S = 5


@contextmanager
def run_background_tasks(settings: Settings, database: Database) -> Iterator[Callable[[], None]]:
    """Run the background tasks, and yield a non-blocking callback to call after a commit that makes a job ready."""
    with ExitStack() as stack:
        stack.enter_context(run_delivery_senders(database, settings))
        if settings.broker_url:
            from worker.celery_app import open_job_notifier  # Embedded mode never imports Celery.

            notify_worker = stack.enter_context(open_job_notifier(settings))
        else:
            notify_worker = stack.enter_context(JobRunner(settings, database)).wake

        def clean_up_files() -> None:
            apply_retention(database, settings)
            process_deletions(database)

        stack.enter_context(PeriodicTask("file cleanup", clean_up_files, CLEANUP_INTERVAL_S))
        dispatch_jobs = JobDispatcher(settings, database, notify_worker).dispatch_jobs
        yield stack.enter_context(PeriodicTask("dispatcher", dispatch_jobs, DISPATCH_INTERVAL_S)).wake


class JobDispatcher:
    """The job poller. It notifies a worker of each newly ready job, and repeats while any job is still ready."""

    def __init__(self, settings: Settings, database: Database, notify_worker: Callable[[], None]):
        self._settings = settings
        self._database = database
        self._notify_worker = notify_worker
        self._dispatched_jobs: set[tuple[int, datetime | None]] = set()
        self._notified_at = 0.0

    def dispatch_jobs(self) -> None:
        with self._database.read() as session:
            has_due_jobs = jobs.has_due_jobs(session)
            has_overdue_jobs = has_due_jobs and jobs.has_overdue_jobs(session)
        if not has_due_jobs:
            return
        if has_overdue_jobs:
            with self._database.write() as session:
                jobs.process_overdue_jobs(session, self._settings)
        with self._database.read() as session:
            ready_jobs = jobs.get_ready_jobs(session)
        notification_count = len(ready_jobs - self._dispatched_jobs)
        if ready_jobs and time.monotonic() > self._notified_at + RENOTIFY_INTERVAL_S:
            notification_count = max(notification_count, 1)
        for _ in range(notification_count):
            self._notify_worker()
            self._notified_at = time.monotonic()
        self._dispatched_jobs = ready_jobs
