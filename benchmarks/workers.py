"""Queue throughput on real studies with two Celery workers, compared with one worker."""

import statistics
from collections.abc import Iterator

from sqlalchemy import func, select

from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds, zip_directory
from prostate_cad.service.db.tables import Event
from prostate_cad.service.queries import study_queries
from tests.support.deployment import Deployment
from tests.support.service import CliProcess

# Each of the three studies runs twice, so that the jobs divide evenly between two workers.
RUNS_PER_STUDY = 2


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    with Deployment(context.make_directory("workers"), "scaled") as deployment:
        service = deployment.service
        for study_directory in context.study_directories:
            service.upload_files(zip_directory(study_directory)).raise_for_status()
        study_uids = [
            study.study_instance_uid for study in deployment.queue_driver.run_query(study_queries.list_studies).items
        ]
        _wait_for_object_events(deployment, len(study_uids))
        one_worker_s = _measure_seconds_per_study(deployment, study_uids, context.repeat_count)

        service.workers.append(CliProcess(deployment.directory, ["worker"], service.settings))
        service.workers[-1].start()
        service.workers[-1].wait_for_log("is ready, with model")
        two_workers_s = _measure_seconds_per_study(deployment, study_uids, context.repeat_count)
    yield Measurement(
        "Time per queued study, including all five object types, two workers",
        two_workers_s,
        "s",
        "One worker",
        one_worker_s,
    )


def _measure_seconds_per_study(deployment: Deployment, study_uids: list[str], repeat_count: int) -> float:
    def process_queue() -> None:
        """Requeue each study when it finishes, by setting a new PSA, which forces a full analysis."""
        expected_count = _count_object_events(deployment) + RUNS_PER_STUDY * len(study_uids)
        for uid in study_uids * RUNS_PER_STUDY:
            request_body = {"psa_ng_ml": deployment.service.wait_for_result(uid)["version"]}
            # Use the API, so that the gateway notifies a worker immediately.
            deployment.service.http.put(f"/studies/{uid}/psa", json=request_body).raise_for_status()
        _wait_for_object_events(deployment, expected_count)

    median_s = statistics.median(measure_seconds(process_queue) for _ in range(repeat_count))
    return median_s / RUNS_PER_STUDY / len(study_uids)


def _count_object_events(deployment: Deployment) -> int:
    with deployment.database.read() as session:
        return session.scalar(select(func.count()).where(Event.kind == "objects"))


def _wait_for_object_events(deployment: Deployment, expected_count: int) -> None:
    deployment.wait_until(lambda: _count_object_events(deployment) >= expected_count)
