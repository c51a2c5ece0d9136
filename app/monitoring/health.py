"""A snapshot of service health, shared by the dashboard, `prostate-cad status` and `/metrics`."""

from collections.abc import Iterator
from datetime import datetime

from app.monitoring.checks import CheckResult, get_worker_error, run_readiness_checks
from app.monitoring.formatting import format_count, format_duration
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import Status
from prostate_cad.service.queries import activity
from prostate_cad.service.queries.delivery_queries import Backlog, list_backlogs
from prostate_cad.service.queries.overview import Overview, build_overview
from prostate_cad.service.storage.files import get_free_bytes
from prostate_cad.settings import Settings

QUEUE_WAIT_THRESHOLD_S = 600


class HealthReport(Overview):
    troubles: list[str]
    """Alerts for an administrator, most severe first. The field name is a public JSON key."""
    checks: list[CheckResult]
    outcomes_by_hour: list[dict[Status, int]]
    """Job counts by outcome, most recent hour first."""
    last_arrival_at: datetime | None
    backlogs: list[Backlog]
    free_bytes: int


def build_health_report(settings: Settings, database: Database) -> HealthReport:
    with database.read() as session:
        health = HealthReport(
            **dict(build_overview(session)),
            outcomes_by_hour=activity.count_outcomes_by_hour(session),
            last_arrival_at=activity.get_last_arrival_time(session),
            backlogs=list_backlogs(session, settings),
            free_bytes=get_free_bytes(database.data_dir),
            checks=[],
            troubles=[],
        )
    # Outside the transaction, because the broker check can block until its timeout.
    health.checks.extend(run_readiness_checks(settings, database))
    health.troubles.extend(dict.fromkeys(_collect_alerts(settings, health)))
    return health


def _collect_alerts(settings: Settings, health: HealthReport) -> Iterator[str]:
    if worker_error := get_worker_error(settings, health.workers):
        yield worker_error
    yield from (check.detail for check in health.checks if not check.passed)
    yield from (worker.problem for worker in health.workers if worker.problem)
    if health.oldest_waiting_s and health.oldest_waiting_s > QUEUE_WAIT_THRESHOLD_S:
        yield f"A job has been waiting for {format_duration(health.oldest_waiting_s)}."
    if failed_count := health.outcomes_by_hour[0][Status.FAILED]:
        yield f"{format_count(failed_count, 'job')} failed in the past hour."
    for backlog in health.backlogs:
        if undelivered_count := backlog.retrying + backlog.failed:
            delivery_count_text = format_count(undelivered_count, "delivery", "deliveries")
            yield f"{delivery_count_text} to {backlog.destination} could not be completed."
