"""Per-stage timing of real studies in a warm service, from the first byte to the result."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.imaging.scan import MrSequence
from tests.support.memory import get_peak_rss_mib
from tests.support.service import Service

_SEND_LABEL = "C-STORE from storescu"
_ANALYSIS_LABEL = "Stored study to JSON and SR, warm"
_OBJECTS_LABEL = "All five object types, after JSON and SR"
_UNET_LABEL = "PI-CAI baseline U-Net"


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    unet_s = peers.measure_median_s("unet", context.repeat_count)
    with Service(context.make_directory("analysis"), QUIET_SECONDS=3600) as service:
        studies = [_list_study_files(study_directory) for study_directory in context.study_directories]
        _measure_stage_durations(service, *studies[0][:2])  # Warm-up run.
        with_dce_s = _measure_stage_medians(service, [(uid, files) for uid, files, _ in studies], context.repeat_count)
        without_dce_s = _measure_stage_medians(
            service, [(uid, files) for uid, _, files in studies], context.repeat_count
        )
        processes = psutil.Process(service.gateway.popen.pid).children(recursive=True)
        peak_mib = max(get_peak_rss_mib(process.pid) for process in processes)
    yield Measurement(
        "First byte to JSON and SR, excluding the quiet period", with_dce_s[_SEND_LABEL] + with_dce_s[_ANALYSIS_LABEL]
    )
    yield Measurement(_SEND_LABEL, with_dce_s.pop(_SEND_LABEL))
    yield Measurement(f"{_ANALYSIS_LABEL}, with DCE", with_dce_s.pop(_ANALYSIS_LABEL), "s", _UNET_LABEL, unet_s, 0.5)
    objects_s = with_dce_s.pop(_OBJECTS_LABEL)
    yield from (Measurement(f"- {stage}", duration_s) for stage, duration_s in with_dce_s.items())
    yield Measurement(f"{_ANALYSIS_LABEL}, without DCE", without_dce_s[_ANALYSIS_LABEL], "s", _UNET_LABEL, unet_s, 0.25)
    yield Measurement(_OBJECTS_LABEL, objects_s, limit=2)
    yield Measurement("Peak memory of the analysis process", peak_mib, "MiB", limit=1024)


def _list_study_files(study_directory: Path) -> tuple[str, list[Path], list[Path]]:
    """Return the study's UID, all of its files, and its files without DCE."""
    with open_study(study_directory) as study:
        full_selection = select_series(study.instances)
        selection_without_dce = select_series(study.instances, frozenset({MrSequence.T2, MrSequence.DIFFUSION}))
        dce_paths = {instance.path for instance in full_selection.instances} - {
            instance.path for instance in selection_without_dce.instances
        }
        paths = [instance.path for instance in study.instances]
        return full_selection.study_instance_uid, paths, [path for path in paths if path not in dce_paths]


def _measure_stage_medians(
    service: Service, studies: list[tuple[str, list[Path]]], repeat_count: int
) -> dict[str, float]:
    durations_s = defaultdict(list)
    for run_index in range(max(repeat_count, len(studies))):
        for stage, duration_s in _measure_stage_durations(service, *studies[run_index % len(studies)]).items():
            durations_s[stage].append(duration_s)
    return {stage: statistics.median(stage_durations_s) for stage, stage_durations_s in durations_s.items()}


def _measure_stage_durations(service: Service, study_uid: str, files: list[Path]) -> dict[str, float]:
    def request_analysis() -> None:
        service.http.post(f"/studies/{study_uid}/analyse").raise_for_status()
        service.wait_for_result(study_uid)
        service.http.get(f"/studies/{study_uid}/result/sr").raise_for_status()

    durations_s = {
        _SEND_LABEL: measure_seconds(lambda: service.send_dicom(*files)),
        _ANALYSIS_LABEL: measure_seconds(request_analysis),
        _OBJECTS_LABEL: measure_seconds(
            lambda: service.http.get(f"/studies/{study_uid}/result/zip").raise_for_status()
        ),
    }
    (done_event,) = (event for event in service.get_study(study_uid)["timeline"] if event["kind"] == "done")
    service.http.delete(f"/studies/{study_uid}").raise_for_status()
    return durations_s | done_event["stage_seconds"]
