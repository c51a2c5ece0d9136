from datetime import date

import pytest

from prostate_cad.errors import UserError
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queries.overview import build_overview
from prostate_cad.service.queries.study_queries import list_jobs, list_studies
from prostate_cad.service.queues import workers


def get_uids(page):
    return [item.study_instance_uid for item in page.items]


def test_list_studies_applies_single_and_combined_filters(queue):
    queue.add_study("1.1", accession="A1", patient_id="P", study_date=date(2026, 1, 31))
    queue.run_next_job()
    queue.add_study("1.2", accession="A%", patient_id="P", study_date=date(2026, 2, 1))
    queue.add_study("1.3", accession="A3", patient_id="Q")
    for filters, expected_uids in [
        ({}, ["1.3", "1.2", "1.1"]),
        ({"accession": "A%"}, ["1.2"]),
        ({"accession": "' OR 1=1 --\0"}, []),
        ({"patient_id": "P"}, ["1.2", "1.1"]),
        ({"statuses": [Status.DONE]}, ["1.1"]),
        ({"patient_id": "P", "statuses": [Status.QUEUED, Status.FAILED]}, ["1.2"]),
        ({"date_from": date(2026, 2, 1)}, ["1.2"]),
        ({"date_to": date(2026, 1, 31)}, ["1.1"]),
    ]:
        assert get_uids(queue.run_query(list_studies, **filters)) == expected_uids, filters


def test_pagination_is_stable_when_studies_are_added(queue):
    for study_index in range(4):
        queue.add_study(f"1.{study_index}")
    for list_items in (list_jobs, list_studies):
        first_page = queue.run_query(list_items, limit=2, statuses=[Status.QUEUED])
        queue.add_study(f"2.{list_items.__name__}", quiet_period_s=3600)
        second_page = queue.run_query(list_items, limit=2, cursor=first_page.next_cursor)
        assert get_uids(first_page) + get_uids(second_page) == ["1.3", "1.2", "1.1", "1.0"]
        assert second_page.next_cursor is None


def test_list_studies_rejects_invalid_cursor(queue):
    for cursor in ("abc", "-1", "²", "9" * 19):
        with pytest.raises(UserError, match="cursor"):
            queue.run_query(list_studies, cursor=cursor)


def test_build_overview_reports_counts_and_waiting_times(queue):
    assert queue.run_query(build_overview).oldest_waiting_s is None
    queue.add_study("1.1", quiet_period_s=-1000)
    queue.run_next_job()
    queue.add_study("1.2", quiet_period_s=-5000)
    queue.add_study("1.3", quiet_period_s=3600)
    overview = queue.run_query(build_overview)
    assert overview.counts == dict.fromkeys(Status, 0) | {"done": 1, "queued": 1, "receiving": 1}
    assert (overview.finished_last_hour, overview.finished_last_day) == (1, 1)
    assert round(overview.median_time_to_result_s, -3) == 1000
    assert round(overview.oldest_waiting_s, -3) == 5000


def test_list_live_workers_excludes_expired_and_unregistered_workers(queue):
    for name, ttl_s in (("live", 3600), ("expired", -1), ("unregistered", 3600)):
        queue.run_command(workers.record_heartbeat, name, ttl_s, "model", None)
    queue.run_command(workers.unregister_worker, "unregistered")
    assert [worker.name for worker in queue.run_query(workers.list_live_workers)] == ["live"]
