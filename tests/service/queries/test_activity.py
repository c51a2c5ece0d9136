from sqlalchemy import update

from prostate_cad.service.db.tables import Job
from prostate_cad.service.queries import activity
from tests.support.job_queue import get_time_after
from tests.support.outbox import OutboxDriver


def test_count_outcomes_by_hour_groups_jobs_by_finish_time(database, database_settings):
    outbox = OutboxDriver(database, database_settings)
    outcomes = [("done", 0.1), ("done", 0.7), ("failed", 0.7), ("done", 23.5), ("done", 24.5)]
    for study_index, (status, hours_ago) in enumerate(outcomes):
        study = outbox.add_study(f"1.{study_index}")
        outbox.finish_next_job(status)
        with database.write() as session:
            statement = update(Job).filter_by(study_id=study.id)
            session.execute(statement.values(finished_at=get_time_after(-3600 * hours_ago)))
    newest_study = outbox.add_study("1.9")

    hourly_counts = outbox.run_query(activity.count_outcomes_by_hour)

    assert hourly_counts[0] == {"done": 2, "not_analysed": 0, "failed": 1}
    assert [sum(counts.values()) for counts in hourly_counts] == [3, *[0] * 22, 1]
    assert outbox.run_query(activity.get_last_arrival_time) == newest_study.created_at
