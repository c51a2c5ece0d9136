"""The soak benchmark, which sends studies under random fault injection and checks the results.

python -m benchmarks.soak [--form embedded|scaled] [--studies 200] [--senders 8] [--faults 72]
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.deployment import DEPLOYMENT_MODES
from tests.support.soak import find_memory_leaks, run_soak_test


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--form", dest="mode", choices=DEPLOYMENT_MODES, default="scaled")
    for name, default in (("studies", 200), ("senders", 8), ("faults", 72), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="prostate-cad-soak-"))
    print(f"Data and logs are in {directory}, which is removed if the test passes.", flush=True)
    report = run_soak_test(
        directory,
        options.mode,
        options.studies,
        options.senders,
        options.faults,
        options.seed,
        log_progress=lambda line: print(line, flush=True),
    )
    report.violations += find_memory_leaks(report.memory_mib)
    print(f"Faults: {report.fault_counts.total()}, {dict(report.fault_counts)}")
    print(f"Interrupted work: {report.failed_transfer_count} transfer attempts and {report.retry_count} runs.")
    print(f"{report.acknowledged_count} instances acknowledged, {report.version_count} result versions.")
    if report.violations:
        sys.exit("\n".join(report.violations))
    shutil.rmtree(directory)
    print("Passed: no missing instances, unfinished studies, duplicate results or memory leaks.")


if __name__ == "__main__":
    main()
