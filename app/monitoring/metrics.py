"""Prometheus metrics. Gauges come from the database, so they cover every worker and gateway."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from app.monitoring.checks import list_model_versions
from app.monitoring.health import HealthReport
from prostate_cad import __version__
from prostate_cad.service.queues.workers import WorkerSummary
from prostate_cad.settings import Settings


def render_metrics(settings: Settings, health: HealthReport) -> bytes:
    """Return the gauges, followed by this process's counters, in the Prometheus text format."""
    return generate_latest(_GaugeCollector(settings, health)) + generate_latest(REGISTRY)


def get_worker_state(worker: WorkerSummary) -> str:
    return "broken" if worker.problem else "ready" if worker.model_version else "loading"  # Public labels.


@dataclass(frozen=True)
class _GaugeCollector(Collector):
    settings: Settings
    health: HealthReport

    def collect(self) -> Iterator[Metric]:
        yield from _collect_throughput_metrics(self.health)
        yield from _collect_resource_metrics(self.settings, self.health)


def _collect_throughput_metrics(health: HealthReport) -> Iterator[Metric]:
    yield _build_labelled_gauge("status", "studies", "Stored studies.", health.counts)
    yield _build_labelled_gauge(
        "status", "finished_last_hour", "Jobs finished in the past hour.", health.outcomes_by_hour[0]
    )
    yield _build_gauge("oldest_waiting_seconds", "Age of the oldest queued job.", health.oldest_waiting_s or 0)
    yield _build_gauge(
        "time_to_result_seconds",
        "Median time from ready to done, over the last 100 studies of the past day.",
        health.median_time_to_result_s,
    )
    yield _build_gauge(
        "last_arrival_timestamp_seconds",
        "Time at which reception of the newest study started.",
        health.last_arrival_at.timestamp() if health.last_arrival_at else None,
    )
    gauge = GaugeMetricFamily("prostate_cad_deliveries", "Incomplete deliveries.", labels=["destination", "state"])
    for backlog in health.backlogs:
        for state, count in backlog.model_dump(exclude={"destination"}).items():
            gauge.add_metric([backlog.destination, state], count)
    yield gauge


def _collect_resource_metrics(settings: Settings, health: HealthReport) -> Iterator[Metric]:
    state_counts = Counter(ready=0, loading=0, broken=0)
    state_counts.update(map(get_worker_state, health.workers))
    check_results = {check.name: check.passed for check in health.checks}
    model_versions = dict.fromkeys(list_model_versions(health.workers), 1)
    yield _build_labelled_gauge("state", "workers", "Live workers.", state_counts)
    yield _build_labelled_gauge("check", "check_passed", "Results of the /readyz checks.", check_results)
    yield _build_gauge("disk_free_bytes", "Free disk space in the data directory.", health.free_bytes)
    yield _build_gauge("disk_reserve_bytes", "Free space below which studies are rejected.", settings.min_free_bytes)
    yield _build_labelled_gauge("version", "model_info", "Models that workers have loaded.", model_versions)
    yield _build_labelled_gauge("version", "build_info", "The gateway's version.", {__version__: 1})


def _build_gauge(name: str, description: str, value: float | None) -> Metric:
    """Return a gauge, with no sample if `value` is None."""
    return GaugeMetricFamily(f"prostate_cad_{name}", description, value)


def _build_labelled_gauge(label: str, name: str, description: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"prostate_cad_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
