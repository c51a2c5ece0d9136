"""Tests of the backup and restore commands, run verbatim from docs/operations.md."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.deployment import DEPLOYMENT_MODES, Deployment
from tests.support.numbered_studies import NumberedStudy
from tests.support.programs import find_program
from tests.support.service import build_environment

OPERATIONS_PAGE = (Path(__file__).parents[2] / "docs/operations.md").read_text()
_BACKUP_SECTION = OPERATIONS_PAGE.partition("## Backup and restore")[2].partition("\n## ")[0]
_SCRIPTS = re.findall(r"```sh\n(.*?)```", _BACKUP_SECTION, re.DOTALL)
SCRIPTS_BY_MODE = {"embedded": _SCRIPTS[:2], "scaled": _SCRIPTS[2:]}


@pytest.mark.parametrize("mode", DEPLOYMENT_MODES)
def test_restore_recovers_results_images_and_job_from_backup_during_job(mode, tmp_path, fault_injector, study):
    find_program("sqlite3" if mode == "embedded" else "pg_dump")
    backup_script, restore_script = SCRIPTS_BY_MODE[mode]
    running_study = NumberedStudy()
    with Deployment(tmp_path, mode) as deployment:
        service = deployment.service

        def run_script(script):
            environment = build_environment(**service.settings) | {"BACKUP": str(tmp_path / "backup")}
            subprocess.run(["sh", "-euc", script], env=environment, check=True)

        service.upload_files(study.to_zip())
        result = service.wait_for_result(study.uid)
        report = service.http.get(f"/studies/{study.uid}/result/sr").content
        fault_injector.inject_fault(running_study, "hang")
        service.upload_files(running_study.to_zip())
        fault_injector.wait_for_fault(running_study)
        run_script(backup_script)

        for process in (service.gateway, *service.workers):
            process.kill()
        deployment.database.close()
        shutil.rmtree(service.data_dir)
        if deployment.is_scaled:
            url = service.settings["DATABASE_URL"]
            deployment.postgres.drop_database(url)
            deployment.postgres.create_database(url.rpartition("/")[2])
        fault_injector.clear_fault(running_study)

        run_script(restore_script)
        deployment.expire_leases()
        with service:
            assert service.wait_for_result(study.uid) == result
            assert service.http.get(f"/studies/{study.uid}/result/sr").content == report
            assert deployment.read_stored_files(study.uid) == study.get_files()
            assert service.wait_for_result(running_study.uid)["likelihood"] == result["likelihood"]
