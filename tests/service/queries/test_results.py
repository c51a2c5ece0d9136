import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import select

from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.tables import Candidate
from prostate_cad.service.errors import NoCurrentResultError, NotFoundError
from prostate_cad.service.queries.results import find_result, get_results_feed
from prostate_cad.service.queues import jobs
from tests.support.job_queue import get_time_after


def test_find_result_has_no_current_version_while_study_is_pending(queue):
    study = queue.add_study()
    queue.run_next_job()
    first_document = queue.run_query(find_result, "1.1").document
    queue.run_command(jobs.schedule_job, study.id, get_time_after(0))
    with pytest.raises(NoCurrentResultError) as error_info:
        queue.run_query(find_result, "1.1")
    assert (error_info.value.status, queue.get_study().version) == ("queued", None)
    queue.run_next_job()
    assert json.loads(queue.run_query(find_result, "1.1").document)["version"] == 2
    assert queue.run_query(find_result, "1.1", 1).document == first_document


def test_find_result_raises_not_found_for_unknown_version(queue):
    queue.add_study()
    queue.run_next_job()
    for version in (-1, 0, 2, 2**80):
        with pytest.raises(NotFoundError):
            queue.run_query(find_result, "1.1", version)


def test_add_version_inserts_candidate_rows(queue):
    queue.add_study()
    queue.run_next_job()
    with queue.database.read() as session:
        row = session.scalars(select(Candidate)).one()
    assert (row.left_mm, row.posterior_mm, row.superior_mm, row.side) == (12, 2, 3, "left")


def test_feed_returns_each_version_once_with_current_flag(queue):
    queue.add_study()
    queue.run_next_job()
    queue.run_command(study_commands.request_analysis, "1.1")
    queue.run_next_job()
    cursor, entries = None, []
    for _ in range(4):
        page = queue.run_query(get_results_feed, cursor, limit=1)
        cursor, entries = page.next_cursor, entries + [(entry.version, entry.current) for entry in page.items]
    assert entries == [(1, False), (2, True)]


def test_feed_skips_no_result_after_latest_study_is_deleted(queue):
    queue.add_study("1.1")
    queue.run_next_job()
    cursor = queue.run_query(get_results_feed).next_cursor
    queue.run_command(study_commands.delete_study, "1.1")
    queue.add_study("1.2")
    queue.run_next_job()
    assert [entry.study_instance_uid for entry in queue.run_query(get_results_feed, cursor).items] == ["1.2"]


def test_feed_skips_no_result_when_commits_overlap(queue):
    queue.add_study("1.1")
    queue.add_study("1.2")
    slow_lease, fast_lease = queue.lease_job(), queue.lease_job()
    with ThreadPoolExecutor(1) as pool, queue.database.write() as session:
        queue.record_result(session, slow_lease)
        wait([pool.submit(queue.run_command, queue.record_result, fast_lease)], timeout=0.5)
        first_page = queue.run_query(get_results_feed)
    second_page = queue.run_query(get_results_feed, first_page.next_cursor)
    assert [entry.study_instance_uid for entry in first_page.items + second_page.items] == ["1.1", "1.2"]
