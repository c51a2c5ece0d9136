"""Shared benchmark utilities: the real studies, timing functions and table rows."""

import statistics
import subprocess
import tarfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.support.images import create_zip


@dataclass(frozen=True)
class Measurement:
    label: str
    value: float
    unit: str = "s"
    baseline_label: str = ""
    baseline_value: float | None = None
    """The baseline's measured value, in `unit`."""
    limit: float | None = None
    """The target: the maximum ratio to the baseline or, without a baseline, the maximum value."""

    def to_markdown(self) -> str:
        compared_value = self.value / self.baseline_value if self.baseline_value else self.value
        baseline_text = (
            f"{self.baseline_label}: {_format_value(self.baseline_value)} {self.unit}" if self.baseline_value else ""
        )
        ratio_text = f"{compared_value:.3f}" if self.baseline_value else ""
        target_text = ""
        if self.limit is not None:
            unit_suffix = "" if self.baseline_value else f" {self.unit}"
            target_text = f"{self.limit:.4g}{unit_suffix}: {'met' if compared_value <= self.limit else 'missed'}"
        value_text = f"{_format_value(self.value)} {self.unit}"
        return f"| {self.label} | {value_text} | {baseline_text} | {ratio_text} | {target_text} |"


@dataclass(frozen=True)
class BenchmarkContext:
    data_directory: Path
    """The directory of real data."""
    temp_directory: Path
    repeat_count: int

    @cached_property
    def study_directories(self) -> list[Path]:
        """One directory per complete DICOM study, each with about 900 files."""
        directories = []
        for archive in sorted((self.data_directory / "dicom").glob("*.tar.bz2")):
            directories.append(self.temp_directory / "studies" / archive.name.removesuffix(".tar.bz2"))
            if not directories[-1].exists():
                with tarfile.open(archive) as tar:
                    tar.extractall(directories[-1], filter="data")
        return directories

    def make_directory(self, name: str) -> Path:
        (self.temp_directory / name).mkdir(parents=True, exist_ok=True)
        return self.temp_directory / name

    def measure_median_s(self, run_workload: Callable[[], object]) -> float:
        return statistics.median(measure_seconds(run_workload) for _ in range(self.repeat_count))


def _format_value(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def measure_seconds(run_workload: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    run_workload()
    return time.perf_counter() - start_s


def run_command(*command: object) -> None:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def zip_directory(directory: Path) -> bytes:
    files = [path for path in directory.rglob("*") if path.is_file()]
    return create_zip({str(path.relative_to(directory)): path.read_bytes() for path in files})
