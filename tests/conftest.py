"""Shared fixtures, and hooks that turn skipped tests into failures in CI."""

import os
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Hypothesis also samples constants from the loaded project modules, which would make its examples
# depend on the test order.
providers._get_local_constants = providers.Constants


def _fail_skipped_test_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped tests are not allowed in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skipped_test_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skipped_test_in_ci((yield))


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real, labelled data."""
    directory = os.environ.get("PROSTATE_CAD_TEST_DATA")
    if not directory:
        pytest.skip("PROSTATE_CAD_TEST_DATA is not set to the real data directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def unpack_archive(real_data_directory, pytestconfig):
    """A function that extracts a real data archive, such as `dicom/ProstateX-0005`.

    The returned directory is a shared cache and must not be modified.
    """

    def extract_archive(name):
        archive = real_data_directory / f"{name}.tar.bz2"
        cache_directory = pytestconfig.cache.mkdir("real-data")
        directory = cache_directory / f"{Path(name).name}-{archive.stat().st_size}"
        with FileLock(f"{directory}.lock"):
            if not directory.exists():
                with tarfile.open(archive) as tar:
                    tar.extractall(f"{directory}.partial", filter="data")
                Path(f"{directory}.partial").rename(directory)
        return directory

    return extract_archive
