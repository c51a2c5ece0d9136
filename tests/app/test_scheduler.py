from unittest import mock

import pytest

from app import scheduler
from app.scheduler import JobDispatcher
from prostate_cad.errors import UserError
from prostate_cad.service.db.database import Database
from prostate_cad.settings import Settings
from tests.support.job_queue import QueueDriver
from tests.support.servers import Redis
from worker.celery_app import check_broker
from worker.errors import JobAttemptError


@pytest.fixture
def queue_driver(tmp_path):
    settings = Settings(data_dir=tmp_path)
    return QueueDriver(Database.open(settings), settings)


def test_dispatcher_notifies_once_per_ready_job_and_again_after_interval(queue_driver, monkeypatch):
    notify_worker = mock.Mock()
    dispatch_jobs = JobDispatcher(queue_driver.settings, queue_driver.database, notify_worker).dispatch_jobs
    monkeypatch.setattr(scheduler, "RENOTIFY_INTERVAL_S", 3600)
    queue_driver.add_study("1.1", quiet_period_s=3600)
    queue_driver.add_study("1.2", quiet_period_s=3600)
    dispatch_jobs()
    assert notify_worker.call_count == 0
    queue_driver.make_jobs_due()
    dispatch_jobs()
    dispatch_jobs()
    assert (notify_worker.call_count, queue_driver.get_study("1.1").status) == (2, "queued")
    monkeypatch.setattr(scheduler, "RENOTIFY_INTERVAL_S", 0)
    dispatch_jobs()
    assert notify_worker.call_count == 3


def test_dispatcher_retries_failed_notification(queue_driver):
    notify_worker = mock.Mock(side_effect=[ConnectionError, None])
    dispatch_jobs = JobDispatcher(queue_driver.settings, queue_driver.database, notify_worker).dispatch_jobs
    queue_driver.add_study()
    with pytest.raises(ConnectionError):
        dispatch_jobs()
    dispatch_jobs()
    assert notify_worker.call_count == 2


def test_job_attempt_error_reports_out_of_memory_for_sigkill():
    assert "memory" in JobAttemptError.from_exit_code(-9).cause
    assert JobAttemptError.from_exit_code(3).cause == "The analysis crashed (exit code 3)."


def test_check_broker_reports_unreachable_broker_without_password():
    with Redis() as redis:
        check_broker(Settings(broker_url=redis.url))
        with pytest.raises(UserError, match="broker cannot be reached"):
            check_broker(Settings(broker_url=redis.url.replace(redis.password, "wrong")))
    with pytest.raises(UserError, match="broker cannot be reached") as exc_info:
        check_broker(Settings(broker_url=redis.url))
    assert redis.password not in str(exc_info.value)
