"""Ingestion times on Postgres, which cannot run as root in the `ingestion` part's namespace."""

import statistics
from collections.abc import Iterator

from benchmarks.harness import BenchmarkContext, Measurement
from benchmarks.ingestion import SENDER_COUNT, measure_c_store_s, run_service
from tests.support.servers import Postgres


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    study_directories = context.study_directories[: context.repeat_count]
    labels = {
        1: "C-STORE of a study, Postgres",
        SENDER_COUNT: "C-STORE of a study, Postgres, split among eight senders",
    }
    with Postgres(fsync=True) as postgres:
        for sender_count, label in labels.items():
            with run_service(context, DATABASE_URL=postgres.create_database()) as service:
                durations_s = [
                    measure_c_store_s(service.dicom_port, directory, sender_count=sender_count)
                    for directory in study_directories
                ]
            yield Measurement(label, statistics.median(durations_s))
