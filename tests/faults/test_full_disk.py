"""Tests on a full file system, with `MIN_FREE_BYTES` set to 0 so that writes fail with ENOSPC."""

import errno
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.deployment import DEPLOYMENT_MODES, Deployment, get_runner_process, open_association, store_files
from tests.support.numbered_studies import T2_SERIES, NumberedStudy
from tests.support.programs import find_program


@pytest.fixture
def mount_namespace_pid(tmp_path):
    """The PID of a process whose mount namespace has a 64 MiB tmpfs at the data directory."""
    (tmp_path / "data").mkdir()
    script = "mount -t tmpfs -o size=64m tmpfs data && echo mounted && exec cat"
    command = [find_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this system does not permit mount namespaces")
        yield namespace_process.pid


def fill_disk(path):
    """Write to `path` until the file system is full."""
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        path.write_bytes(bytes(65 * 2**20))


def expire_leases(deployment, command_prefix):
    """Expire all leases. The embedded database is visible only inside the mount namespace."""
    if deployment.is_scaled:
        deployment.expire_leases()
    else:
        sqlite_command = [find_program("sqlite3"), "-cmd", ".timeout 120000", deployment.database.engine.url.database]
        expire_statement = "UPDATE jobs SET due_at = ready_at WHERE due_at IS NOT NULL"
        subprocess.run([*command_prefix, *sqlite_command, expire_statement], check=True)


@pytest.mark.parametrize("mode", DEPLOYMENT_MODES)
def test_full_disk_rejects_instances_and_loses_no_job(mode, mount_namespace_pid, tmp_path, fault_injector, study):
    command_prefix = [find_program("nsenter"), f"-t{mount_namespace_pid}", "-U", "-m", "--preserve-credentials"]
    padding_path = Path(f"/proc/{mount_namespace_pid}/root{tmp_path}/data/padding")
    rejected_study = NumberedStudy()
    settings = {"MAX_ATTEMPTS": 1000, "RETRY_SECONDS": 0.1}
    with Deployment(tmp_path, mode, command_prefix=command_prefix, **settings) as deployment:
        service = deployment.service
        fault_injector.inject_fault(study, "hang")
        service.upload_files(study.to_zip()).raise_for_status()
        fault_injector.wait_for_fault(study)
        fill_disk(padding_path)

        association = open_association(service)
        assert store_files(association, rejected_study.get_files(T2_SERIES)) == {0xA700}
        assert service.upload_files(rejected_study.to_zip(T2_SERIES)).status_code == httpx.codes.INSUFFICIENT_STORAGE
        fault_injector.clear_fault(study)
        get_runner_process(service).wait_for_log("Job 1: The disk was full")

        padding_path.unlink()
        # Recording the failure may also have failed with ENOSPC.
        expire_leases(deployment, command_prefix)
        assert store_files(association, rejected_study.get_files(T2_SERIES)) == {0}
        association.release()
        assert service.wait_for_result(study.uid)["version"] == 1
        assert service.wait_for_study(rejected_study.uid)["instance_count"] == len(rejected_study.get_files(T2_SERIES))
