from concurrent.futures import ThreadPoolExecutor

import pytest

from prostate_cad.service.commands import delivery_commands, study_commands
from prostate_cad.service.commands.retention import apply_retention
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.errors import ConflictError, NoCurrentResultError, NotFoundError
from prostate_cad.service.queries import delivery_queries
from prostate_cad.service.queues import deliveries
from tests.support.outbox import OutboxDriver

# These tests never connect to these addresses.
PACS_URL, BIOPSY_URL = "dicom://PACS@127.0.0.1:1", "dicom://BIOPSY@127.0.0.1:2"
WEBHOOK_URL = "http://127.0.0.1:3/hook"


@pytest.fixture
def outbox(database, database_settings):
    return OutboxDriver(database, database_settings, PACS_URL, delivery_retry_seconds=100, delivery_attempts=4)


def lease_next_delivery(outbox, destination=PACS_URL):
    delivery_id = outbox.run_query(deliveries.find_next_due_id, outbox.settings, destination)
    return delivery_id and outbox.run_command(deliveries.lease_delivery, outbox.settings, delivery_id)


def list_states(outbox):
    return [(delivery.version, delivery.status) for delivery in outbox.list_deliveries()]


def test_outbox_enqueues_nothing_without_destinations(database, database_settings):
    outbox = OutboxDriver(database, database_settings)
    outbox.add_completed_study()
    assert outbox.list_deliveries() == []
    with pytest.raises(ConflictError, match="PROSTATE_CAD_DESTINATIONS"):
        outbox.run_command(delivery_commands.resend_result, outbox.settings, "1.1")


def test_new_destination_receives_no_earlier_results(database, database_settings):
    OutboxDriver(database, database_settings).add_completed_study()
    reconfigured_outbox = OutboxDriver(database, database_settings, PACS_URL)
    reconfigured_outbox.schedule_deliveries()
    assert reconfigured_outbox.list_deliveries() == []


def test_process_outbox_enqueues_once_when_called_concurrently(queue):
    gateway_outbox = OutboxDriver(queue.database, queue.settings, PACS_URL, webhook_url=WEBHOOK_URL)
    queue.add_study()
    queue.run_next_job()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: gateway_outbox.schedule_deliveries(), range(6)))
    assert [delivery.destination for delivery in gateway_outbox.list_deliveries()] == [PACS_URL, "webhook"]


def test_process_outbox_skips_entry_of_requeued_study(queue):
    gateway_outbox = OutboxDriver(queue.database, queue.settings, PACS_URL, webhook_url=WEBHOOK_URL)
    queue.add_study()
    queue.run_next_job()
    gateway_outbox.request_analysis()
    gateway_outbox.schedule_deliveries()
    assert gateway_outbox.list_deliveries() == []
    gateway_outbox.run_next_job()
    assert list_states(gateway_outbox) == [(2, "pending")] * 2


def test_retention_keeps_result_until_delivered(queue):
    gateway_outbox = OutboxDriver(queue.database, queue.settings, PACS_URL, keep_results_days=0)
    queue.add_study()
    versions = []
    for run_step in (
        queue.run_next_job,
        gateway_outbox.schedule_deliveries,
        lambda: gateway_outbox.run_command(deliveries.mark_delivered, lease_next_delivery(gateway_outbox)),
    ):
        run_step()
        apply_retention(gateway_outbox.database, gateway_outbox.settings)
        versions.append(queue.get_study().version)
    assert versions == [1, 1, None]


def test_settle_time_delays_c_store_study_but_not_upload(outbox):
    outbox.add_completed_study("1.1")
    outbox.set_last_sent_at(age_s=300)
    assert lease_next_delivery(outbox) is None
    (pending_delivery,) = outbox.list_deliveries()
    assert pending_delivery.waiting_for == "the study to settle"
    assert 0 < (pending_delivery.next_attempt_at - get_utc_now()).total_seconds() <= 300

    outbox.add_completed_study("1.2", last_sent_at=None)
    assert lease_next_delivery(outbox).delivery_id == outbox.list_deliveries(study_instance_uid="1.2")[0].id

    outbox.set_last_sent_at(age_s=601)
    assert lease_next_delivery(outbox).delivery_id == pending_delivery.id


def test_incremental_study_delivers_only_final_version_and_notification(database, database_settings):
    outbox = OutboxDriver(database, database_settings, PACS_URL, webhook_url=WEBHOOK_URL)
    outbox.add_study(last_sent_at=get_utc_now(), accession="A7")
    outbox.finish_next_job("not_analysed", "The ADC map is missing.")
    assert lease_next_delivery(outbox, "webhook") is None
    for _ in range(2):
        outbox.request_analysis()
        outbox.run_next_job()
    outbox.set_last_sent_at(age_s=601)

    notification = lease_next_delivery(outbox, "webhook").notification
    assert (notification["status"], notification["version"], notification["accession"]) == ("done", 2, "A7")
    assert lease_next_delivery(outbox) is not None
    assert lease_next_delivery(outbox) is lease_next_delivery(outbox, "webhook") is None
    assert list_states(outbox) == [(None, "dropped"), *[(1, "dropped")] * 2, *[(2, "pending")] * 2]


def test_every_final_status_enqueues_notification(database, database_settings):
    outbox = OutboxDriver(database, database_settings, webhook_url=WEBHOOK_URL)
    outbox.add_completed_study()
    outbox.request_analysis()
    outbox.finish_next_job("not_analysed", "The T2 has a gap.")
    outbox.request_analysis()
    outbox.run_command(study_commands.cancel_job, outbox.get_study().job.id)
    outbox.schedule_deliveries()
    notifications = outbox.list_notifications()
    assert [(notification["status"], notification["version"]) for notification in notifications] == [
        ("done", 1),
        ("not_analysed", None),
        ("failed", None),
    ]
    assert notifications[0]["result_path"] == "/api/v1/studies/1.1/result?version=1"
    assert notifications[1]["reason"] == "The T2 has a gap."


@pytest.mark.parametrize("final_status", ["not_analysed", "failed"])
def test_delivery_is_dropped_when_study_is_no_longer_done(outbox, final_status):
    outbox.add_completed_study()
    lease = lease_next_delivery(outbox)
    outbox.request_analysis()
    assert not outbox.run_query(deliveries.can_send, outbox.settings, lease)
    outbox.run_command(deliveries.requeue_delivery, lease)
    assert lease_next_delivery(outbox) is None
    outbox.finish_next_job(final_status)
    assert lease_next_delivery(outbox) is None
    assert list_states(outbox) == [(1, "dropped")]
    with pytest.raises(ConflictError, match="dropped"):
        outbox.run_command(delivery_commands.retry_delivery, outbox.settings, lease.delivery_id)
    with pytest.raises(NoCurrentResultError):
        outbox.run_command(delivery_commands.resend_result, outbox.settings, "1.1")


def test_unchanged_version_is_enqueued_again_only_if_dropped(outbox):
    outbox.add_completed_study()
    for final_status in ("done", "failed", "done"):
        outbox.request_analysis()
        outbox.finish_next_job(final_status)
    outbox.run_command(deliveries.mark_delivered, lease_next_delivery(outbox))
    outbox.request_analysis()
    outbox.finish_next_job("done")
    assert list_states(outbox) == [(1, "dropped"), (1, "delivered")]


def test_backoff_doubles_up_to_cap_and_retry_requeues_failed_delivery(outbox):
    outbox.add_completed_study()
    for expected_delay_s in (100, 200, 300):
        start_time = get_utc_now()
        outbox.run_command(deliveries.fail_attempt, outbox.settings, lease_next_delivery(outbox), "First error.")
        due_at = outbox.list_deliveries()[0].next_attempt_at
        assert (due_at - get_utc_now()).total_seconds() <= expected_delay_s <= (due_at - start_time).total_seconds()
        assert lease_next_delivery(outbox) is None
        assert outbox.run_query(delivery_queries.list_backlogs, outbox.settings)[0].retrying == 1
        outbox.make_deliveries_due()
    outbox.run_command(deliveries.fail_attempt, outbox.settings, lease_next_delivery(outbox), "Last error.")
    (failed_delivery,) = outbox.list_deliveries()
    assert (failed_delivery.status, failed_delivery.error) == ("failed", "Last error.")
    assert outbox.run_query(delivery_queries.list_backlogs, outbox.settings)[0].failed == 1

    outbox.run_command(delivery_commands.retry_delivery, outbox.settings, failed_delivery.id)
    assert lease_next_delivery(outbox).delivery_id == failed_delivery.id


def test_new_lease_resumes_delivery_and_fences_expired_lease(outbox):
    outbox.add_completed_study()
    expired_lease = lease_next_delivery(outbox)
    outbox.run_command(deliveries.record_stored_instance, expired_lease, "1.2.3")
    assert lease_next_delivery(outbox) is None
    outbox.make_deliveries_due()
    assert lease_next_delivery(outbox).stored_uids == {"1.2.3"}
    assert not outbox.run_query(deliveries.can_send, outbox.settings, expired_lease)
    outbox.run_command(deliveries.mark_delivered, expired_lease)
    assert list_states(outbox) == [(1, "pending")]


def test_delivery_fails_when_every_lease_expires(outbox):
    outbox.add_completed_study()
    for _ in range(4):
        assert lease_next_delivery(outbox)
        outbox.make_deliveries_due()
    assert lease_next_delivery(outbox) is None
    assert list_states(outbox) == [(1, "failed")]


def test_lease_delivery_succeeds_once_when_called_concurrently(outbox):
    outbox.add_completed_study()
    delivery_id = outbox.list_deliveries()[0].id
    with ThreadPoolExecutor(6) as pool:
        leases = pool.map(
            lambda _: outbox.run_command(deliveries.lease_delivery, outbox.settings, delivery_id), range(6)
        )
    assert sum(lease is not None for lease in leases) == 1


def test_resend_result_enqueues_all_objects_immediately_for_requested_destination(database, database_settings):
    outbox = OutboxDriver(database, database_settings, PACS_URL, BIOPSY_URL)
    outbox.add_completed_study()
    outbox.run_command(deliveries.record_stored_instance, lease_next_delivery(outbox), "1.2.3")
    outbox.set_last_sent_at(age_s=0)
    (new_delivery,) = outbox.run_command(delivery_commands.resend_result, outbox.settings, "1.1", PACS_URL)
    lease = lease_next_delivery(outbox)
    assert (lease.delivery_id, lease.stored_uids) == (new_delivery.id, frozenset())
    assert [delivery.status for delivery in outbox.list_deliveries()] == ["dropped", "pending", "pending"]
    with pytest.raises(NotFoundError, match="no such destination"):
        outbox.run_command(delivery_commands.resend_result, outbox.settings, "1.1", "dicom://X@127.0.0.1:4")


def test_delivery_to_removed_destination_can_be_cancelled_but_not_retried(outbox):
    outbox.add_completed_study()
    reconfigured_outbox = OutboxDriver(outbox.database, outbox.settings, BIOPSY_URL)
    (orphaned_delivery,) = reconfigured_outbox.list_deliveries()
    assert "no longer in the settings" in orphaned_delivery.waiting_for
    with pytest.raises(ConflictError, match="no longer"):
        reconfigured_outbox.run_command(
            delivery_commands.retry_delivery, reconfigured_outbox.settings, orphaned_delivery.id
        )
    assert (
        reconfigured_outbox.run_command(
            delivery_commands.cancel_delivery, reconfigured_outbox.settings, orphaned_delivery.id
        ).status
        == "dropped"
    )
    with pytest.raises(NotFoundError):
        reconfigured_outbox.run_command(delivery_commands.cancel_delivery, reconfigured_outbox.settings, 2**70)
