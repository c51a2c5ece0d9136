import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from prostate_cad.service.commands import study_commands
from prostate_cad.service.errors import ConflictError
from prostate_cad.service.queries import study_queries
from prostate_cad.service.queues import jobs
from prostate_cad.service.queues.jobs import LeaseLostError
from tests.support.job_queue import QueueDriver, get_time_after


def list_statuses(queue):
    return [event.kind for event in queue.get_study().timeline]


def test_job_is_not_leased_during_quiet_period(queue):
    study = queue.add_study(quiet_period_s=3600)
    assert queue.lease_job() is None
    queue.make_jobs_due()
    assert queue.lease_job().study_id == study.id
    assert list_statuses(queue) == ["receiving", "queued", "running"]


def test_schedule_job_restarts_quiet_period(queue):
    study = queue.add_study(quiet_period_s=3600)
    due_at = get_time_after(7200)
    queue.run_command(jobs.schedule_job, study.id, due_at)
    assert queue.get_study().job.due_at == due_at
    assert list_statuses(queue) == ["receiving"]


def test_reschedule_jobs_queues_only_receiving_studies(queue):
    done_study = queue.add_study("1.1")
    queue.run_next_job()
    receiving_study = queue.add_study("1.2", quiet_period_s=3600)
    queue.run_command(jobs.reschedule_jobs, [done_study.id, receiving_study.id], get_time_after(0))
    assert [queue.get_study(uid).status for uid in ("1.1", "1.2")] == ["done", "queued"]


def test_handle_resend_restarts_failed_study_but_not_done_study(queue):
    done_study = queue.add_study("1.1")
    queue.run_next_job()
    failed_study = queue.add_study("1.2")
    queue.run_command(study_commands.cancel_job, queue.get_study("1.2").job.id)
    for study in (done_study, failed_study):
        queue.run_command(jobs.handle_resend, study.id, get_time_after(3600))
    assert [queue.get_study(uid).status for uid in ("1.1", "1.2")] == ["done", "receiving"]


def test_lease_next_job_orders_by_priority_then_age(queue):
    first_study, second_study, third_study = (queue.add_study(uid) for uid in ("1.1", "1.2", "1.3"))
    queue.run_command(study_commands.prioritize_job, queue.get_study("1.3").job.id)
    assert [queue.lease_job().study_id for _ in range(3)] == [third_study.id, first_study.id, second_study.id]
    assert queue.lease_job() is None


def test_concurrent_workers_lease_each_job_once(queue):
    study_ids = [queue.add_study(f"1.{study_index}").id for study_index in range(20)]

    def lease_all_jobs(worker_name):
        return [lease.study_id for lease in iter(lambda: queue.lease_job(worker_name), None)]

    with ThreadPoolExecutor(4) as pool:
        leased_ids = [
            study_id for worker_study_ids in pool.map(lease_all_jobs, "abcd") for study_id in worker_study_ids
        ]
    assert sorted(leased_ids) == study_ids


def test_renew_lease_prevents_reassignment(queue):
    queue.add_study()
    lease = queue.lease_job()
    queue.make_jobs_due()
    queue.run_command(jobs.renew_lease, queue.settings, lease)
    assert queue.lease_job() is None


def test_commands_raise_lease_lost_for_stale_lease(queue):
    queue.add_study()
    stale_lease = queue.lease_job("stalled")
    queue.make_jobs_due()
    current_lease = queue.lease_job("replacement")
    for use_stale_lease in (
        lambda session: jobs.renew_lease(session, queue.settings, stale_lease),
        lambda session: jobs.fail_attempt(session, queue.settings, stale_lease, "Test error."),
        lambda session: jobs.requeue_job(session, stale_lease),
        lambda session: queue.record_result(session, stale_lease),
    ):
        with pytest.raises(LeaseLostError):
            queue.run_command(use_stale_lease)
    queue.run_command(queue.record_result, current_lease)
    assert [version.version for version in queue.get_study().versions] == [1]


@pytest.mark.parametrize(
    "revoke_lease",
    [
        lambda queue, lease: queue.run_command(jobs.schedule_job, lease.study_id, get_time_after(3600)),
        lambda queue, lease: queue.run_command(study_commands.set_psa, "1.1", 5.0),
        lambda queue, lease: queue.run_command(study_commands.cancel_job, lease.job_id),
        lambda queue, lease: queue.run_command(study_commands.delete_study, "1.1"),
    ],
    ids=["new instance", "new PSA", "cancelled", "deleted"],
)
def test_recording_result_raises_lease_lost_after_revocation(queue, revoke_lease):
    queue.add_study()
    lease = queue.lease_job()
    revoke_lease(queue, lease)
    with pytest.raises(LeaseLostError):
        queue.run_command(queue.record_result, lease)


def test_job_fails_after_three_expired_leases(queue):
    queue.add_study()
    for _ in range(3):
        assert queue.lease_job()
        queue.make_jobs_due()
    assert queue.lease_job() is None
    study = queue.get_study()
    assert (study.status, study.job.attempts, study.job.due_at) == ("failed", 3, None)
    assert study.reason.startswith("The worker stopped")


def test_fail_attempt_doubles_retry_delay(queue):
    queue.add_study()
    for delay_hours in (1, 2):
        lease = queue.lease_job()
        min_due_at = get_time_after(3600 * delay_hours)
        queue.run_command(jobs.fail_attempt, queue.settings, lease, "Test error.")
        study = queue.get_study()
        assert min_due_at <= study.job.due_at <= get_time_after(3600 * delay_hours)
        assert (study.status, study.reason, queue.lease_job()) == ("queued", None, None)
        queue.make_jobs_due()


def test_requeue_job_restores_attempt_count_and_queue_position(queue):
    first_study = queue.add_study("1.1")
    queue.add_study("1.2")
    queue.run_command(jobs.requeue_job, queue.lease_job())
    assert queue.get_study("1.1").job.attempts == 0
    assert queue.lease_job().study_id == first_study.id


def test_concurrent_operations_leave_every_study_in_consistent_final_state(queue):
    queue = QueueDriver(queue.database, queue.settings, retry_seconds=0, max_attempts=1000)
    uids = [queue.add_study(f"1.{study_index}").study_instance_uid for study_index in range(3)]

    def receive_instance(session, uid):
        jobs.schedule_job(session, study_queries.find_study(session, uid, for_update=True).id, get_time_after(0))

    def run_attempt(should_succeed):
        if lease := queue.lease_job():
            queue.run_command(jobs.renew_lease, queue.settings, lease)
            if should_succeed:
                queue.run_command(queue.record_result, lease)
            else:
                queue.run_command(jobs.fail_attempt, queue.settings, lease, "Test error.")

    def run_random_operations(seed):
        rng = random.Random(seed)
        operations = [
            lambda uid: queue.run_command(receive_instance, uid),
            lambda uid: queue.run_command(study_commands.request_analysis, uid),
            lambda uid: queue.run_command(study_commands.cancel_job, queue.get_study(uid).job.id),
            *[lambda uid: run_attempt(should_succeed=rng.random() < 0.7)] * 3,
        ]
        for _ in range(25):
            with suppress(LeaseLostError, ConflictError):
                rng.choice(operations)(rng.choice(uids))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_random_operations, range(4)))
    queue.make_jobs_due()
    while lease := queue.lease_job():
        queue.run_command(queue.record_result, lease)
    for study in map(queue.get_study, uids):
        done_count = [event.kind for event in study.timeline].count("done")
        assert [summary.version for summary in study.versions] == list(range(1, done_count + 1))
        assert (study.status in ("done", "failed"), study.job.due_at) == (True, None)
