import re

import pytest
from sqlalchemy import text

from tests.support.command import run_cli
from tests.support.gateway import LocalGateway
from tests.support.receivers import DicomReceiver
from tests.support.servers import reserve_port


@pytest.fixture
def run_doctor(tmp_path, monkeypatch):
    """A function that runs `doctor` and returns its exit code and the failed checks' details."""

    def run_doctor_with_settings(**settings):
        for name, value in ({"DATA_DIR": tmp_path / "data", "MIN_FREE_BYTES": 0} | settings).items():
            monkeypatch.setenv(f"PROSTATE_CAD_{name}", str(value))
        cli_result = run_cli("doctor")
        assert len(cli_result.stdout.splitlines()) >= 5
        return cli_result.exit_code, dict(re.findall(r"^FAILED +(\S+) +(.*)", cli_result.stdout, re.MULTILINE))

    return run_doctor_with_settings


def test_doctor_passes_before_first_startup_and_creates_no_files(run_doctor, tmp_path):
    with DicomReceiver() as pacs:
        assert run_doctor(DESTINATIONS=pacs.url, SERVICE_HOST="set by Kubernetes") == (0, {})

    assert not list(tmp_path.iterdir())
    assert not pacs.stored_datasets


def test_doctor_reports_all_failures_without_passwords(run_doctor, tmp_path):
    closed_address = f"127.0.0.1:{reserve_port()}"
    (tmp_path / "file").touch()

    exit_code, failed_checks = run_doctor(
        QUIET_SECOND=5,
        DATABASE_URL=f"postgresql://cad:hunter2@{closed_address}/cad",
        BROKER_URL=f"redis://:hunter2@{closed_address}/0",
        DATA_DIR=tmp_path / "file" / "data",
        MODEL_DIR=tmp_path,
        DESTINATIONS=f"dicom://PACS@{closed_address},http://cad:hunter2@{closed_address}/web",
    )

    assert exit_code == 1
    assert list(failed_checks) == [
        *("settings", "database", "broker", "disk", "model"),
        *(f"dicom://PACS@{closed_address}", f"http://{closed_address}/web"),
    ]
    assert "Did you mean PROSTATE_CAD_QUIET_SECONDS?" in failed_checks["settings"]
    assert "hunter2" not in str(failed_checks)


def test_doctor_reports_certificate_without_key(run_doctor, certificate, tmp_path):
    cert_path, key_path = certificate

    assert "PROSTATE_CAD_TLS_CERT" in run_doctor(TLS_CERT=cert_path, MODEL_DIR=tmp_path)[1]["settings"]
    assert "settings" not in run_doctor(TLS_KEY=key_path)[1]


def test_doctor_reports_database_from_later_release(run_doctor, tmp_path):
    with LocalGateway(tmp_path) as gateway:
        assert "database" not in run_doctor(MODEL_DIR=tmp_path)[1]
        with gateway.database.write() as session:
            session.execute(text("UPDATE alembic_version SET version_num = 'future'"))

        assert "later release" in run_doctor()[1]["database"]
