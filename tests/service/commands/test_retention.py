import pytest
from sqlalchemy import update

from prostate_cad.destinations import parse_destination
from prostate_cad.service.commands import study_commands
from prostate_cad.service.commands.retention import apply_retention
from prostate_cad.service.db.tables import ResultVersion, Study
from prostate_cad.service.errors import ConflictError, NotFoundError
from prostate_cad.service.queries.results import find_result
from prostate_cad.service.queries.study_queries import list_studies
from prostate_cad.service.queues import jobs
from prostate_cad.service.storage.deletions import process_deletions
from tests.support.job_queue import QueueDriver, get_time_after


def backdate_studies(queue, age_days):
    timestamp = get_time_after(-age_days * 86400)
    with queue.database.write() as session:
        session.execute(update(Study).values(updated_at=timestamp))
        session.execute(update(ResultVersion).values(created_at=timestamp))


def run_retention(queue, **retention_settings):
    apply_retention(queue.database, queue.settings.model_copy(update=retention_settings))
    process_deletions(queue.database)


@pytest.fixture
def month_old_study(queue):
    study = queue.add_study()
    queue.run_next_job()
    backdate_studies(queue, age_days=30)
    return study


def test_retention_removes_nothing_by_default_or_before_expiry(queue, month_old_study):
    run_retention(queue)
    run_retention(queue, keep_images_days=31, keep_results_days=31)
    assert queue.list_files() == ["first", "sr.dcm"]


def test_retention_keeps_result_when_images_expire(queue, month_old_study):
    run_retention(queue, keep_images_days=29)
    assert queue.list_files() == ["sr.dcm"]
    assert queue.run_query(find_result, "1.1").version == 1
    with pytest.raises(ConflictError, match="Send it again"):
        queue.run_command(study_commands.request_analysis, "1.1")


def test_retention_removes_orphaned_image_file(queue, month_old_study):
    [image_path] = queue.database.data_dir.rglob("first")
    image_path.with_name("orphan").touch()
    run_retention(queue, keep_images_days=29)
    assert queue.list_files() == ["sr.dcm"]


def test_reanalysis_creates_new_version_after_result_expires(queue, month_old_study):
    run_retention(queue, keep_results_days=29)
    assert queue.list_files() == ["first"]
    assert (queue.get_study().status, queue.get_study().version) == ("not_analysed", None)
    queue.run_command(study_commands.request_analysis, "1.1")
    queue.run_next_job()
    assert queue.get_study().version == 2


def test_retention_removes_only_expired_versions(queue, month_old_study):
    queue.run_command(study_commands.request_analysis, "1.1")
    queue.run_next_job()
    run_retention(queue, keep_results_days=29)
    assert queue.get_study().version == 2
    with pytest.raises(NotFoundError):
        queue.run_query(find_result, "1.1", 1)


def test_retention_removes_study_when_images_and_results_expire(queue):
    queue.add_study("1.1")
    queue.run_next_job()
    queue.add_study("1.2")
    queue.run_command(study_commands.cancel_job, queue.get_study("1.2").job.id)
    backdate_studies(queue, age_days=30)
    run_retention(queue, keep_images_days=7, keep_results_days=29)
    assert (queue.list_files(), queue.run_query(list_studies).items) == ([], [])


def test_retention_skips_study_with_pending_analysis_or_delivery(queue):
    destinations = (parse_destination("dicom://PACS@localhost:104"),)
    queue = QueueDriver(queue.database, queue.settings, destinations=destinations)
    queue.add_study("1.1")
    queue.run_next_job()
    queue.add_study("1.2")
    run_retention(queue, keep_images_days=0, keep_results_days=0)
    assert queue.list_files() == ["first", "first", "sr.dcm"]


def test_process_deletions_keeps_instance_received_after_retention(queue, month_old_study):
    apply_retention(queue.database, queue.settings.model_copy(update={"keep_images_days": 1}))
    queue.run_command(queue.add_file, month_old_study, "second")
    queue.run_command(jobs.schedule_job, month_old_study.id, get_time_after(0))
    process_deletions(queue.database)
    assert queue.list_files() == ["second", "sr.dcm"]
