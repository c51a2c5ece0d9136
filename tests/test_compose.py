"""Tests of the Compose file. Its commands run on the host, so no Docker engine is required."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.numbered_studies import NumberedStudy
from tests.support.programs import CLI_EXECUTABLE, find_program
from tests.support.servers import Postgres, Redis, wait_until
from tests.support.service import Service, build_environment

PROJECT_ROOT = Path(__file__).parents[1]
DOCKERFILE = (PROJECT_ROOT / "Dockerfile").read_text()
REQUIRED_VARIABLES = {
    "POSTGRES_PASSWORD": "first",
    "REDIS_PASSWORD": "second",
    "PROSTATE_CAD_ALLOWED_CALLERS": "STORESCU@127.0.0.1",
}


def run_compose_config(directory, variables):
    shutil.copy(PROJECT_ROOT / "docker-compose.yml", directory)
    (directory / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    # The Compose plugin's executable, which also runs standalone.
    command = [find_program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, env={}, capture_output=True, text=True)


def get_dockerfile_instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


@pytest.mark.parametrize("missing_name", REQUIRED_VARIABLES)
def test_compose_config_fails_without_required_variable(tmp_path, missing_name):
    process = run_compose_config(
        tmp_path, {name: REQUIRED_VARIABLES[name] for name in REQUIRED_VARIABLES.keys() - {missing_name}}
    )
    assert process.returncode != 0
    assert missing_name in process.stderr


def test_compose_publishes_only_gateway_on_loopback(tmp_path):
    services = json.loads(run_compose_config(tmp_path, REQUIRED_VARIABLES).stdout)["services"]
    published_ports = {
        (name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())
    }
    assert published_ports == {("gateway", "127.0.0.1")}
    assert services["gateway"]["volumes"] == services["worker"]["volumes"]
    assert int(get_dockerfile_instruction("USER")) != 0


def test_container_commands_and_health_checks_succeed(tmp_path):
    process = run_compose_config(tmp_path, REQUIRED_VARIABLES | {"PROSTATE_CAD_QUIET_SECONDS": "0.3"})
    services = json.loads(process.stdout)["services"]
    gateway_config, worker_config, postgres_config, redis_config = map(
        services.get, ("gateway", "worker", "postgres", "redis")
    )
    assert gateway_config["environment"] == worker_config["environment"]
    assert json.loads(get_dockerfile_instruction("ENTRYPOINT")) == [Path(CLI_EXECUTABLE).name]
    postgres = Postgres(postgres_config["environment"]["POSTGRES_PASSWORD"])
    redis = Redis(REQUIRED_VARIABLES["REDIS_PASSWORD"], options=redis_config["command"][1:])
    with postgres, redis:
        # The Postgres image creates a database named after POSTGRES_USER.
        postgres.create_database(postgres_config["environment"]["POSTGRES_USER"])
        assert run_health_check(postgres_config, ["--port", str(postgres.port)]) == 0
        assert run_health_check(redis_config, ["-p", str(redis.port)]) == 0
        settings = {
            name.removeprefix("PROSTATE_CAD_"): value.replace("@postgres:5432", f"@127.0.0.1:{postgres.port}").replace(
                "@redis:6379", f"@127.0.0.1:{redis.port}"
            )
            for name, value in gateway_config["environment"].items()
        }
        service = Service(tmp_path, **settings)
        service.gateway.command = [CLI_EXECUTABLE, *gateway_config["command"]]
        # The worker starts later, so that it cannot poll the job before the notification.
        worker_process = service.workers.pop()
        worker_process.command = [CLI_EXECUTABLE, *worker_config["command"]]
        study = NumberedStudy()
        with service, redis.create_client() as client:
            service.send_dicom(*study.write(tmp_path / "study"))
            wait_until(lambda: client.llen("prostate_cad"))
            service.workers.append(worker_process)
            worker_process.start()
            assert service.wait_for_result(study.uid)["candidates"][0]["side"] == "left"
            worker_process.wait_for_log("Task prostate_cad.run_ready_jobs.* succeeded")
            assert run_image_health_check(service) == 0
        assert run_image_health_check(service) != 0


def run_health_check(container_config, port_option):
    _, name, *arguments = container_config["healthcheck"]["test"]
    command = [find_program(name), *port_option, *arguments]
    return subprocess.run(command, env=container_config["environment"]).returncode


def run_image_health_check(service):
    path_variable = {"PATH": f"{Path(CLI_EXECUTABLE).parent}{os.pathsep}{os.defpath}"}
    command = ["sh", "-c", get_dockerfile_instruction("HEALTHCHECK").partition(" CMD ")[2]]
    variables = build_environment(**service.settings) | path_variable
    return subprocess.run(command, env=variables, capture_output=True).returncode
