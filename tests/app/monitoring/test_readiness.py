import shutil

import pytest

from app.monitoring.checks import run_readiness_checks
from prostate_cad.service.db.database import Database
from prostate_cad.settings import Settings
from tests.support.dashboard_data import DashboardData
from tests.support.servers import Redis, reserve_port


def get_failed_checks(gateway, database=None, **overrides):
    settings = Settings(data_dir=gateway.settings.data_dir, **{"min_free_bytes": 0} | overrides)
    checks = run_readiness_checks(settings, database or gateway.database)
    return {check.name: check.detail for check in checks if not check.passed}


@pytest.fixture
def dashboard_data(gateway):
    return DashboardData(gateway)


def test_readyz_requires_no_token_and_omits_failure_details(gateway, dashboard_data):
    def get_readiness():
        return gateway.http.get(f"{gateway.url}/readyz", headers={"Authorization": ""})

    dashboard_data.add_worker(model_version=None, error="No model is loaded. /srv/bundle is corrupt.")
    passing_checks = {"database": "ok", "broker": "ok", "disk": "ok"}
    assert get_readiness().status_code == 503
    assert get_readiness().json() == {"status": "failing", "checks": passing_checks | {"model": "failing"}}

    dashboard_data.add_worker()
    assert get_readiness().status_code == 200


@pytest.mark.parametrize(
    ("worker_options", "expected_detail"),
    [
        ({"ttl_s": -1}, "No worker is alive"),
        ({"model_version": None}, "still loading"),
        ({"model_version": None, "error": "The bundle is corrupt."}, "The bundle is corrupt."),
    ],
)
def test_model_check_fails_without_loaded_model_in_embedded_mode(
    gateway, dashboard_data, worker_options, expected_detail
):
    dashboard_data.add_worker(**worker_options)

    assert expected_detail in get_failed_checks(gateway)["model"]


def test_disk_check_fails_below_min_free_bytes(gateway, dashboard_data):
    dashboard_data.add_worker()
    disk_total_bytes = shutil.disk_usage(gateway.database.data_dir).total

    assert get_failed_checks(gateway, min_free_bytes=disk_total_bytes + 1).keys() == {"disk"}


def test_readiness_requires_broker_and_bundle_but_no_worker_in_scaled_mode(gateway, dashboard_data, tmp_path):
    with Redis() as redis:
        assert get_failed_checks(gateway, broker_url=redis.url) == {}
        assert get_failed_checks(gateway, broker_url=redis.url, model_dir=tmp_path).keys() == {"model"}

    failed_checks = get_failed_checks(gateway, broker_url=redis.url)
    assert failed_checks.keys() == {"broker"}
    assert redis.password not in failed_checks["broker"]


def test_database_check_reports_connection_error_without_password(gateway):
    url = f"postgresql://cad:hunter2@127.0.0.1:{reserve_port()}/cad"
    database = Database(Settings(data_dir=gateway.settings.data_dir, database_url=url))

    detail = get_failed_checks(gateway, database)["database"]

    assert "refused" in detail
    assert "hunter2" not in detail
