"""Tests of subprocess supervision. tests/faults covers it in complete deployments."""

from contextlib import closing

import pytest

from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.database import Database
from prostate_cad.service.queues.workers import list_live_workers
from prostate_cad.settings import Settings
from tests.support.deployment import FaultInjector, has_exited
from tests.support.ingestion import ingest_files
from tests.support.job_queue import QueueDriver
from tests.support.numbered_studies import NumberedStudy
from tests.support.servers import wait_until
from worker.runner import JobRunner


@pytest.fixture
def study():
    return NumberedStudy()


@pytest.fixture
def queue_driver(tmp_path, study):
    """A driver for a queue with one job."""
    settings = Settings(data_dir=tmp_path / "data", min_free_bytes=0, lease_seconds=1.5, drain_seconds=0)
    with closing(Database.open(settings)) as database:
        ingest_files(database, settings, study.get_files().values())
        yield QueueDriver(database, settings)


@pytest.fixture
def fault_injector(tmp_path, study):
    with FaultInjector(tmp_path) as injector:
        injector.inject_fault(study, "hang")
        yield injector


def test_runner_renews_lease_and_kills_subprocess_on_cancellation(queue_driver, study, fault_injector):
    with JobRunner(queue_driver.settings, queue_driver.database):
        child_pid = fault_injector.wait_for_fault(study)
        job = queue_driver.get_study(study.uid).job
        wait_until(lambda: queue_driver.get_study(study.uid).job.due_at > job.due_at)
        queue_driver.run_command(study_commands.cancel_job, job.id)
        wait_until(lambda: has_exited(child_pid))
    assert queue_driver.get_study(study.uid).reason.startswith("Cancelled")


def test_runner_requeues_job_after_drain_timeout(queue_driver, study, fault_injector):
    with JobRunner(queue_driver.settings, queue_driver.database):
        child_pid = fault_injector.wait_for_fault(study)
    job = queue_driver.get_study(study.uid).job
    assert (job.status, job.attempts, has_exited(child_pid)) == ("queued", 0, True)
    assert queue_driver.run_query(list_live_workers) == []


def test_runner_reports_load_error_and_leases_no_job_without_model(queue_driver, study, tmp_path):
    settings = queue_driver.settings.model_copy(update={"model_dir": tmp_path / "missing-model"})
    with JobRunner(settings, queue_driver.database):
        (load_error,) = wait_until(
            lambda: [worker.problem for worker in queue_driver.run_query(list_live_workers) if worker.problem]
        )
    assert load_error.startswith("No model is loaded.")
    assert "missing-model" in load_error
    assert queue_driver.get_study(study.uid).job.attempts == 0
