"""API response times with 100,000 studies in the database, compared with 1,000 studies."""

import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds
from tests.support.gateway import LocalGateway
from tests.support.large_database import (
    LARGE_DB_SIZE,
    SMALL_DB_SIZE,
    STUDIES_PER_FAILURE,
    get_study_date,
    populate_database,
)
from tests.support.servers import Postgres

REQUESTS_PER_REPEAT = 20


# Each function takes the number of a completed study.
PATH_BUILDERS = {
    "API: lookup by accession number": lambda study_number: f"/studies?accession=A{study_number}",
    "API: lookup by date": lambda study_number: "/studies?date_from={0}&date_to={0}".format(
        get_study_date(study_number)
    ),
    "API: one result": lambda study_number: f"/studies/2.25.{study_number}/result",
    "API: a page of studies": lambda study_number: f"/studies?cursor={study_number + 100}",
    "API: a page of failed jobs": lambda study_number: "/jobs?status=failed",
}


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _compare_database_sizes(context, "SQLite", lambda: None)
    with Postgres(fsync=True) as postgres:
        yield from _compare_database_sizes(context, "Postgres", postgres.create_database)


def _compare_database_sizes(context: BenchmarkContext, backend: str, create_database_url) -> Iterator[Measurement]:
    rng = random.Random(0)
    with ExitStack() as exit_stack:
        gateways = {}
        for study_count in (SMALL_DB_SIZE, LARGE_DB_SIZE):
            gateway = LocalGateway(
                context.make_directory(f"{backend}-{study_count}"), database_url=create_database_url()
            )
            gateways[study_count] = exit_stack.enter_context(gateway)
            populate_database(gateway.database, study_count)
        for label, build_path in PATH_BUILDERS.items():
            times_ms = {study_count: [] for study_count in gateways}
            # Alternate between the databases, so that varying machine load affects both equally.
            for study_count in [SMALL_DB_SIZE, LARGE_DB_SIZE] * REQUESTS_PER_REPEAT * context.repeat_count:
                study_number = rng.randrange(1, study_count, STUDIES_PER_FAILURE)
                send_request = partial(_request_path, gateways[study_count], build_path(study_number))
                times_ms[study_count].append(1000 * measure_seconds(send_request))
            small_db_ms, large_db_ms = (
                statistics.median(times_ms[study_count]) for study_count in (SMALL_DB_SIZE, LARGE_DB_SIZE)
            )
            yield Measurement(
                f"{label}, {LARGE_DB_SIZE:,} studies, {backend}",
                large_db_ms,
                "ms",
                f"{SMALL_DB_SIZE:,} studies",
                small_db_ms,
                2,
            )


def _request_path(gateway: LocalGateway, path: str) -> None:
    response_body = gateway.http.get(path).raise_for_status().json()
    assert response_body.get("items") or response_body.get("candidates"), path
