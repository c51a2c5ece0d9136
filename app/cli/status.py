from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import BrokerUrlOption, DatabaseUrlOption, DataDirOption
from app.monitoring.formatting import format_duration, format_size
from prostate_cad.errors import UserError

if TYPE_CHECKING:
    from app.monitoring.health import HealthReport


def show_status(
    data_dir: DataDirOption = None,
    database_url: DatabaseUrlOption = None,
    broker_url: BrokerUrlOption = None,
    should_print_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show the queue, workers and deliveries. Exit 1 if there is an alert."""
    from app.monitoring import checks
    from app.monitoring.health import build_health_report
    from prostate_cad.service.db.database import Database
    from prostate_cad.settings import get_env_name, load_settings

    settings = load_settings(data_dir=data_dir, database_url=database_url, broker_url=broker_url)
    with closing(Database(settings)) as database:
        if checks.is_sqlite_file_missing(database) or not database.data_dir.is_dir():
            raise UserError(
                f"No service data is accessible in {database.data_dir}. "
                f"Run this command as the service's user, with the same {get_env_name('data_dir')}."
            )
        with checks.translate_database_error():
            health = build_health_report(settings, database)
    if should_print_json:
        typer.echo(health.model_dump_json(indent=2))
    else:
        for alert in health.troubles:
            typer.secho(alert, fg="red")
        typer.echo("" if health.troubles else "No problems detected.\n")
        for label, text in _format_status_rows(health):
            typer.echo(f"{label:16}{text}")
    raise typer.Exit(1 if health.troubles else 0)


def _format_status_rows(health: "HealthReport") -> Iterator[tuple[str, str]]:
    last_arrival_at, median_s = health.last_arrival_at, health.median_time_to_result_s
    yield "Studies", ", ".join(f"{count:,} {status}" for status, count in health.counts.items())
    if last_arrival_at:
        yield "Last arrival", f"{format_duration((datetime.now(UTC) - last_arrival_at).total_seconds())} ago"
    if health.oldest_waiting_s is not None:
        yield "Longest wait", format_duration(health.oldest_waiting_s)
    last_hour_count, last_day_count = health.finished_last_hour, health.finished_last_day
    yield "Finished", f"{last_hour_count:,} in the past hour, {last_day_count:,} in the past day"
    if median_s is not None:
        yield "Time to result", f"{format_duration(median_s)} (median)"
    for worker in health.workers:
        model_status = f"model {worker.model_version}" if worker.model_version else "loading its model"
        yield "Worker", f"{worker.name}: {worker.problem or model_status}"
    for backlog in health.backlogs:
        counts_text = f"{backlog.waiting} waiting, {backlog.retrying} retrying, {backlog.failed} failed"
        yield "Deliveries", f"{backlog.destination}: {counts_text}"
    yield "Free disk", format_size(health.free_bytes)
