"""Profiling of a warm analysis, in a separate process to isolate its peak memory."""

import gc
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import BenchmarkContext
from prostate_cad.analysis import analyse_study
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.imaging.scan import Role
from prostate_cad.results.document import Result
from prostate_cad.service.storage.result_files import ResultFiles
from prostate_cad.timing import StageTimer
from tests.support.memory import get_peak_rss_mib


@dataclass(frozen=True)
class AnalysisProfile:
    headers_s: float
    """Header parsing time. The service parses headers during ingestion."""
    report_s: float
    """Time from the parsed headers to the JSON result and the SR."""
    objects_s: float
    peak_mib: float
    dce_voxel_count: int
    result: Result


def profile_analysis(
    context: BenchmarkContext, study_directory: Path, repeat_count: int = 1, model_dir: Path | None = None
) -> AnalysisProfile:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Same as the CLI.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_profile_repeatedly, context, study_directory, repeat_count, model_dir).result()


def _profile_repeatedly(
    context: BenchmarkContext, study_directory: Path, repeat_count: int, model_dir: Path | None
) -> AnalysisProfile:
    bundle = Bundle.load(model_dir)
    _profile_single_run(context, study_directory, bundle)
    gc.freeze()
    profiles = [_profile_single_run(context, study_directory, bundle) for _ in range(repeat_count)]
    return sorted(profiles, key=lambda profile: profile.report_s)[repeat_count // 2]


def _profile_single_run(context: BenchmarkContext, study_directory: Path, bundle: Bundle) -> AnalysisProfile:
    timer, result_files = StageTimer(), ResultFiles(context.temp_directory / "result")
    with timer("headers_s"), open_study(study_directory) as study:
        instances = study.instances
    with timer("report_s"):
        selection = select_series(instances, bundle.sequences)
        analysis = analyse_study(selection, bundle)
        result_files.save(analysis.result, analysis.maps, selection)
    result = analysis.result
    del analysis  # A worker builds the objects from the saved maps only.
    with timer("objects_s"):
        result_files.build_objects()
    shutil.rmtree(result_files.directory)
    pixel_layouts = (source.header.pixels for source in selection.get_sources(Role.DCE))
    dce_voxel_count = sum(layout.rows * layout.columns for layout in pixel_layouts)
    peak_mib = get_peak_rss_mib(os.getpid())
    return AnalysisProfile(**timer.durations_s, peak_mib=peak_mib, dce_voxel_count=dce_voxel_count, result=result)
