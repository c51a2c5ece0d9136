"""Run times of `train` and `evaluate`, and of analysis with the litjens and viswanath recipes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds, run_command
from benchmarks.warm import profile_analysis
from tests.support.programs import CLI_EXECUTABLE

# The smallest training set for all sequences: three cases with cancer and three without.
_MINIMAL_CASE_NAMES = [f"ProstateX-{number:04}" for number in (0, 12, 15, 3, 7, 9)]


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    case_names = [case.name for case in (context.data_directory / "cases").iterdir()]
    all_cases_directory, minimal_cases_directory = (
        _link_cases(context, "all", case_names),
        _link_cases(context, "minimal", _MINIMAL_CASE_NAMES),
    )
    for command in (["train", "--no-report"], ["evaluate"]):
        run_training = partial(_run_training_command, context.make_directory(command[0]), *command, all_cases_directory)
        yield Measurement(f"`{' '.join(command)}`, {len(case_names)} cases", measure_seconds(run_training))
        yield Measurement("- Repeated with its cache", measure_seconds(run_training))
    for recipe in ("litjens", "viswanath"):
        directory = context.make_directory(recipe)
        run_training = partial(
            _run_training_command, directory, "train", minimal_cases_directory, "--no-report", "--recipe", recipe
        )
        yield Measurement(f"`train --no-report --recipe {recipe}`, six cases", measure_seconds(run_training))
        profile = profile_analysis(context, context.study_directories[1], model_dir=directory / "out")
        assert "dce" in profile.result.series
        yield Measurement("- One study to JSON and SR with that bundle, warm", profile.report_s)
        yield Measurement("- Peak memory of that analysis", profile.peak_mib, "MiB", limit=1024)


def _run_training_command(directory: Path, *arguments: object) -> None:
    run_command(CLI_EXECUTABLE, *arguments, "--out", directory / "out", "--cache", directory / "cache")


def _link_cases(context: BenchmarkContext, name: str, case_names: list[str]) -> Path:
    """Create a dataset of symlinks. DICOM studies are pre-extracted, to exclude bzip2 time."""
    case_paths_by_subdirectory = {
        "cases": (context.data_directory / "cases").iterdir(),
        "dicom": context.study_directories,
    }
    for subdirectory, case_paths in case_paths_by_subdirectory.items():
        for case_path in case_paths:
            if case_path.name in case_names:
                (context.make_directory(f"{name}/{subdirectory}") / case_path.name).symlink_to(case_path.resolve())
    for table_name in ("cases.csv", "findings.csv"):
        (context.make_directory(name) / table_name).symlink_to((context.data_directory / table_name).resolve())
    return context.make_directory(name)
