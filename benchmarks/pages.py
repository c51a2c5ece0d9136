"""Dashboard response times with 100,000 studies in the database."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import BenchmarkContext, Measurement
from tests.support.gateway import LocalGateway
from tests.support.large_database import LARGE_DB_SIZE, PAGE_PATHS, populate_with_history, request_page
from tests.support.servers import Postgres


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _measure_page_times(context, "SQLite", None)
    with Postgres() as postgres:
        yield from _measure_page_times(context, "Postgres", postgres.create_database())


def _measure_page_times(context: BenchmarkContext, backend: str, database_url: str | None) -> Iterator[Measurement]:
    with LocalGateway(context.make_directory(f"pages-{backend}"), database_url=database_url) as gateway:
        populate_with_history(gateway.database, LARGE_DB_SIZE)
        for label, path in PAGE_PATHS.items():
            send_request = partial(request_page, gateway, path)
            send_request()  # The first request compiles the template.
            median_ms = 1000 * context.measure_median_s(send_request)
            yield Measurement(f"Dashboard: {label}, {LARGE_DB_SIZE:,} studies, {backend}", median_ms, "ms")
