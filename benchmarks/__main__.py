"""`python -m benchmarks [PART ...]` prints a table of measurements and their baselines."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkContext

BENCHMARK_NAMES = (
    "analysis",
    "commands",
    "inputs",
    "ingestion",
    "postgres",
    "lookups",
    "pages",
    "training",
    "viewer",
    "workers",
)
# Orthanc listens on all interfaces, so `ingestion` runs in a namespace with only loopback.
_NETWORK_NAMESPACE_COMMAND = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmark_names", metavar="PART", nargs="*", help=f"any of {', '.join(BENCHMARK_NAMES)} (default: all)"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--temp-directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown_names := set(options.benchmark_names) - set(BENCHMARK_NAMES):
        parser.error(f"unknown part: {unknown_names.pop()}")
    if not (data_directory := os.environ.get("PROSTATE_CAD_TEST_DATA")):
        parser.error("PROSTATE_CAD_TEST_DATA must be set to the real data directory")

    if options.temp_directory:
        context = BenchmarkContext(Path(data_directory), options.temp_directory, options.repeats)
        for measurement in import_module(f"benchmarks.{options.benchmark_names[0]}").run_benchmark(context):
            print(measurement.to_markdown(), flush=True)
        return
    print("| Measurement | prostate-cad | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="prostate-cad-benchmark-") as temp_directory:
        for benchmark_name in options.benchmark_names or BENCHMARK_NAMES:
            command = [sys.executable, "-m", "benchmarks", benchmark_name, "--temp-directory", temp_directory]
            command += ["--repeats", str(options.repeats)]
            subprocess.run(
                [*_NETWORK_NAMESPACE_COMMAND, *command] if benchmark_name == "ingestion" else command, check=True
            )


main()
