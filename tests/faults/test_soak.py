"""A short soak run, which also tests two gateways and two runners operating concurrently."""

import pytest

from tests.support.soak import find_memory_leaks, run_soak_test


# These seeds select SIGKILL of the gateway and of the process that runs jobs.
@pytest.mark.parametrize(("mode", "seed"), [("embedded", 6), ("scaled", 52)])
def test_soak_reports_no_violations_under_random_faults(mode, seed, tmp_path):
    report = run_soak_test(tmp_path, mode, study_count=3, sender_count=3, fault_count=2, seed=seed)
    assert report.violations == []
    assert (report.acknowledged_count, report.fault_counts.total()) == (240, 2)


def test_find_memory_leaks_reports_sustained_growth_but_not_warm_up():
    memory_mib = [
        {"stable": min(100 * round_index, 300), "leaking": 100 + 10 * round_index} for round_index in range(12)
    ]
    assert list(find_memory_leaks(memory_mib)) == ["The memory of the leaking process grew from 150 to 210 MiB."]
