"""HTTP response times of the dashboard's viewer for real results."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds, zip_directory
from tests.support.memory import get_peak_rss_mib
from tests.support.service import Service

_OVERLAYS = {"zones": True, "candidates": True, "heat": True}


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    open_times_s, slice_times_s = [], []
    with Service(context.make_directory("viewer")) as service:
        for study_directory in context.study_directories:
            [stored_study] = service.upload_files(zip_directory(study_directory)).raise_for_status().json()["studies"]
            path = f"/studies/{stored_study['study_instance_uid']}"
            service.http.get(f"{path}/result/objects?wait=300").raise_for_status()
            open_s, *study_slice_times_s = _measure_viewer_times(service, service.url + path)
            open_times_s.append(open_s)
            slice_times_s += study_slice_times_s
        peak_mib = get_peak_rss_mib(service.gateway.popen.pid)
    yield Measurement("Viewer: opening the first study after startup", 1000 * open_times_s[0], "ms")
    yield Measurement("Viewer: opening a later study", 1000 * statistics.median(open_times_s[1:]), "ms")
    yield Measurement("Viewer: rendering another slice", 1000 * statistics.median(slice_times_s), "ms")
    yield Measurement("Viewer: peak memory of the gateway", peak_mib, "MiB", limit=300)


def _measure_viewer_times(service: Service, page_url: str) -> list[float]:
    """Return the time to open a study, followed by the time to fetch each slice, in seconds."""
    slices_url, stack = f"{page_url}/versions/1/slices", {}

    def fetch_slice(slice_number: int) -> None:
        for role in stack["roles"]:
            service.http.get(f"{slices_url}/{slice_number}/{role}", params=_OVERLAYS).raise_for_status()

    def open_study() -> None:
        service.http.get(page_url).raise_for_status()
        stack.update(service.http.get(slices_url).raise_for_status().json())
        fetch_slice(stack["mid_gland"])

    open_s = measure_seconds(open_study)
    slice_numbers = range(1, len(stack["ranks_by_slice"]) + 1)
    return [open_s, *(measure_seconds(partial(fetch_slice, slice_number)) for slice_number in slice_numbers)]
