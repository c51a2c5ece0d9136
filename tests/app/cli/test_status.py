import json

from tests.support.command import run_cli
from tests.support.dashboard_data import PACS_URL, DashboardData


def run_status(gateway, *options):
    return run_cli("status", "--data-dir", gateway.database.data_dir, *options)


def test_status_prints_counts_and_exits_0_for_healthy_service(gateway, monkeypatch):
    monkeypatch.setenv("PROSTATE_CAD_MIN_FREE_BYTES", "0")
    dashboard_data = DashboardData(gateway)
    dashboard_data.add_completed_study()
    dashboard_data.add_worker()

    cli_result = run_status(gateway)

    assert cli_result.exit_code == 0
    for expected_text in ("1 done", "1 in the past hour", "worker: model model-7", f"{PACS_URL}: 1 waiting"):
        assert expected_text in cli_result.stdout


def test_status_prints_alerts_first_and_exits_1(gateway, monkeypatch):
    monkeypatch.setenv("PROSTATE_CAD_MIN_FREE_BYTES", "0")
    dashboard_data = DashboardData(gateway)
    dashboard_data.add_failed_study("1.1")
    dashboard_data.add_study("1.2", quiet_period_s=-3 * 3600)

    cli_result, json_result = run_status(gateway), run_status(gateway, "--json")

    assert cli_result.exit_code == json_result.exit_code == 1
    first_alert, *other_alerts = json.loads(json_result.stdout)["troubles"]
    assert cli_result.stdout.startswith(first_alert)
    assert first_alert.startswith("No worker is alive")
    assert other_alerts == ["A job has been waiting for 3 h.", "1 job failed in the past hour."]


def test_status_reports_wrong_data_directory_and_creates_no_files(tmp_path):
    cli_result = run_cli("status", "--data-dir", tmp_path)

    assert cli_result.exit_code == 2
    assert str(tmp_path) in cli_result.stderr
    assert not list(tmp_path.iterdir())
