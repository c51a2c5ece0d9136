"""The Celery application, which notifies idle workers of ready jobs.

A message identifies no job or study. Its recipient leases the highest-priority job from the
database, so a lost, late or duplicate message is harmless.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery, signals

from prostate_cad.errors import UserError
from prostate_cad.service.db.database import Database
from prostate_cad.settings import Settings
from worker.runner import JobRunner

QUEUE_NAME = "prostate_cad"
TASK_NAME = "prostate_cad.run_ready_jobs"
BROKER_TIMEOUT_S = 3


@contextmanager
def open_job_notifier(settings: Settings) -> Iterator[Callable[[], None]]:
    """Yield a function that notifies one worker, and raises if the broker is unreachable."""
    with _create_celery_app(settings) as celery:
        yield lambda: celery.send_task(TASK_NAME)


def check_broker(settings: Settings) -> None:
    """Raise `UserError` if the broker is unreachable."""
    with _create_celery_app(settings) as celery, celery.connection_for_write() as connection:
        try:
            connection.connect()
        except (*connection.connection_errors, *connection.channel_errors) as error:
            raise UserError(f"The broker cannot be reached: {error}") from error


def run_worker(settings: Settings) -> None:
    """Run jobs until SIGTERM or SIGINT, then drain."""
    celery = _create_celery_app(settings)
    os.umask(0o077)
    database = Database.open(settings)
    with JobRunner(settings, database) as runner:

        def run_ready_jobs() -> None:
            runner.run_ready_jobs()

        celery.task(run_ready_jobs, name=TASK_NAME, shared=False)
        signals.worker_shutting_down.connect(lambda **_: runner.drain(), weak=False)
        # Connecting a receiver prevents Celery from reconfiguring logging.
        signals.setup_logging.connect(lambda **_: None, weak=False)
        # The solo pool consumes no message while busy, and the runner has its own subprocess.
        celery.Worker(
            hostname=f"celery@{runner.name}",
            pool="solo",
            concurrency=1,
            quiet=True,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        ).start()


def _create_celery_app(settings: Settings) -> Any:
    if settings.broker_url is None:
        raise UserError("A worker requires PROSTATE_CAD_BROKER_URL. Without a broker, `serve` runs the jobs.")
    celery = Celery("prostate_cad", broker=settings.broker_url.get_secret_value())
    celery.conf.update(
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={
            "max_retries": 0,
            "socket_connect_timeout": BROKER_TIMEOUT_S,
            "socket_timeout": BROKER_TIMEOUT_S,
        },
        task_default_queue=QUEUE_NAME,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=1,
        worker_redirect_stdouts=False,
    )
    return celery
