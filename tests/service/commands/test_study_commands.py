import math

import pytest
from sqlalchemy import func, select

from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import Role
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.tables import Base
from prostate_cad.service.errors import ConflictError, NotFoundError
from prostate_cad.service.storage.deletions import process_deletions


def test_request_analysis_skips_quiet_period_and_keeps_running_job(queue):
    queue.add_study(quiet_period_s=3600)
    assert queue.run_command(study_commands.request_analysis, "1.1").status == "queued"
    lease = queue.lease_job()
    assert queue.run_command(study_commands.request_analysis, "1.1").status == "running"
    queue.run_command(queue.record_result, lease)


def test_retry_job_resets_reason_and_attempts_after_cancellation(queue):
    queue.add_study()
    job_id = queue.lease_job().job_id
    cancelled_job = queue.run_command(study_commands.cancel_job, job_id)
    assert (cancelled_job.status, cancelled_job.reason.split()[0]) == ("failed", "Cancelled")
    retried_job = queue.run_command(study_commands.retry_job, job_id)
    assert (retried_job.status, retried_job.reason, retried_job.attempts) == ("queued", None, 0)


def test_cancel_and_prioritize_reject_finished_job(queue):
    queue.add_study()
    queue.run_next_job()
    job_id = queue.get_study().job.id
    with pytest.raises(ConflictError, match="already has the final status done"):
        queue.run_command(study_commands.cancel_job, job_id)
    with pytest.raises(ConflictError):
        queue.run_command(study_commands.prioritize_job, job_id)


def test_retry_job_raises_not_found_for_unknown_or_out_of_range_id(queue):
    for job_id in (-1, 1, 2**31, 2**80):
        with pytest.raises(NotFoundError):
            queue.run_command(study_commands.retry_job, job_id)


def test_override_series_accepts_only_series_of_same_study(queue):
    queue.add_study("1.1")
    queue.run_next_job()
    queue.add_study("1.2")
    with pytest.raises(UserError, match="selected as t2 is not part of this study"):
        queue.run_command(study_commands.override_series, "1.1", {Role.T2: "1.2.1"})
    queue.run_command(study_commands.override_series, "1.1", {Role.T2: "1.1.1"})
    assert (queue.get_study().overrides, queue.get_study().status) == ({"t2": "1.1.1"}, "queued")


def test_set_psa_requeues_job_only_when_value_changes(queue):
    queue.add_study(psa_ng_ml=4.0)
    queue.run_next_job()
    assert queue.run_command(study_commands.set_psa, "1.1", 4.0).status == "done"
    assert queue.run_command(study_commands.set_psa, "1.1", 6.5).status == "queued"
    assert queue.get_study().psa_ng_ml == 6.5


def test_set_psa_preserves_quiet_period(queue):
    queue.add_study(quiet_period_s=3600)
    assert queue.run_command(study_commands.set_psa, "1.1", 6.5).status == "receiving"


def test_set_psa_rejects_out_of_range_value(queue):
    queue.add_study()
    for psa_ng_ml in (-0.1, 1e6, math.nan, math.inf):
        with pytest.raises(UserError, match="PSA"):
            queue.run_command(study_commands.set_psa, "1.1", psa_ng_ml)


def test_delete_study_removes_all_rows_and_files(queue):
    study = queue.add_study()
    queue.run_next_job()
    queue.run_command(study_commands.delete_study, "1.1")
    process_deletions(queue.database)
    assert not (queue.database.data_dir / study.directory).exists()
    with queue.database.read() as session:
        for table in Base.metadata.sorted_tables:
            assert session.scalar(select(func.count()).select_from(table)) == 0, table


def test_process_deletions_keeps_files_of_resent_study(queue):
    queue.add_study()
    old_job_id = queue.get_study().job.id
    queue.run_command(study_commands.delete_study, "1.1")
    queue.add_study()
    process_deletions(queue.database)
    assert queue.list_files() == ["first"]
    assert queue.get_study().job.id != old_job_id
