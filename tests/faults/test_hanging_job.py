import pytest

from tests.support.deployment import (
    DEPLOYMENT_MODES,
    Deployment,
    get_analysis_processes,
    get_runner_process,
    has_exited,
)


@pytest.mark.parametrize("mode", DEPLOYMENT_MODES)
def test_hanging_job_is_killed_after_timeout(mode, tmp_path, fault_injector, study):
    with Deployment(tmp_path, mode, JOB_TIMEOUT_SECONDS=1, MAX_ATTEMPTS=1) as deployment:
        service = deployment.service
        fault_injector.inject_fault(study, "hang")
        deployment.wait_for_models()
        (analysis_process,) = get_analysis_processes(get_runner_process(service))
        service.upload_files(study.to_zip())
        failed_study = service.wait_for_study(study.uid)
        assert failed_study["status"] == "failed"
        assert failed_study["reason"].startswith("The analysis exceeded its time limit of 1 s.")
        assert has_exited(analysis_process.pid)
        deployment.wait_until(lambda: get_analysis_processes(get_runner_process(service)))
