"""Upgrade from release 0.1.0: schema 0001, its data directory and bundle format 1.

The release wrote the fixture: see `generate_fixture.py`. If a test here fails, add a migration or
a reader for the stored format. Do not regenerate the fixture with later code.
"""

import json
import re
import shutil
import sqlite3
import tarfile
from contextlib import closing
from io import BytesIO
from unittest.mock import ANY

import psycopg
import pytest
from pydicom import dcmread

from prostate_cad import __version__
from prostate_cad.dicom.parsing.header import Header
from tests.support.command import run_cli
from tests.support.databases import postgres  # noqa: F401
from tests.support.receivers import DicomReceiver, HttpReceiver
from tests.support.servers import wait_until
from tests.support.service import Service
from tests.upgrade.snapshots import (
    ARCHIVE_PATH,
    RECIPES,
    SQLITE_FILE_NAME,
    VERSIONS,
    fetch_json,
    fetch_response,
    fetch_version_snapshot,
    get_identity,
    read_prediction,
)

LIKELIHOOD_TOLERANCE = 0.02
"""Floating-point results vary between CPUs and library versions."""
GREY_LEVEL_TOLERANCE = 4
NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)?")


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def database_url(backend, request):
    """The URL of an empty Postgres database, or an empty string for SQLite."""
    if backend == "sqlite":
        yield ""
        return
    server = request.getfixturevalue("postgres")
    url = server.create_database()
    yield url
    server.drop_database(url)


@pytest.mark.parametrize("recipe", RECIPES)
def test_detect_reproduces_release_prediction_with_release_bundle(recipe, fixture_directory, tmp_path):
    expected_prediction = read_json(fixture_directory / "predictions.json")[recipe]
    options = ["--model-dir", fixture_directory / "bundles" / recipe, "--out", tmp_path]

    command_result = run_cli("detect", fixture_directory / "study", *options)

    assert command_result.exit_code == 0, command_result.stderr
    actual_prediction = read_prediction(tmp_path)
    assert_same_prediction(actual_prediction["result"], expected_prediction["result"])
    assert actual_prediction["likelihood_sum"] == pytest.approx(expected_prediction["likelihood_sum"], rel=0.02)


def test_service_resumes_from_release_data(backend, database_url, fixture_directory, tmp_path):
    expected_state = read_json(fixture_directory / backend / "expected.json")
    with DicomReceiver() as destination, HttpReceiver(lambda _: (204, b"")) as webhook:
        service = Service(
            tmp_path,
            DATABASE_URL=database_url,
            MODEL_DIR=fixture_directory / "bundles/default",
            DESTINATIONS=destination.url,
            WEBHOOK_URL=webhook.url,
            WEBHOOK_SECRET="webhook-secret-of-the-tests",
        )
        restore_backup(fixture_directory / backend, service.data_dir, database_url, destination.url)
        with service:
            assert_token_authenticates(service, expected_state)
            assert_listings_match(service, expected_state)
            assert_versions_match(service, expected_state)
            assert_pending_deliveries_complete(service, destination, webhook, expected_state)
            assert_headers_load_completely(service.data_dir, database_url)
            assert_resend_creates_no_version(service, fixture_directory / "study", expected_state)
            assert_stored_instances_are_analysable(service, expected_state)


def read_json(path):
    return json.loads(path.read_text())


def connect_database(data_directory, database_url):
    if database_url:
        return closing(psycopg.connect(database_url, autocommit=True))
    return closing(sqlite3.connect(data_directory / SQLITE_FILE_NAME))


def restore_backup(backup_directory, data_directory, database_url, destination_url):
    """Restore schema 0001, with its pending deliveries due and addressed to `destination_url`."""
    shutil.copytree(backup_directory / "data", data_directory)
    table = "public.deliveries" if database_url else "deliveries"
    script = f"""{(backup_directory / "database.sql").read_text()}
        UPDATE {table} SET destination = '{destination_url}' WHERE destination <> 'webhook';
        UPDATE {table} SET due_at = '2000-01-01 00:00:00.000000';
    """
    with connect_database(data_directory, database_url) as connection:
        if database_url:
            connection.execute(script)
        else:
            connection.executescript(script)


def drop_new_fields(actual, expected):
    """Return `actual` without the keys that `expected` lacks, since a release may add fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_new_fields(actual[key], expected[key]) for key in actual if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_new_fields, actual, expected))
    return actual


def assert_contains(actual, expected):
    assert drop_new_fields(actual, expected) == expected


def assert_same_prediction(actual, expected):
    assert_contains(actual["model"], expected["model"])
    assert_contains(actual["series"], expected["series"])
    assert actual["likelihood"] == pytest.approx(expected["likelihood"], abs=LIKELIHOOD_TOLERANCE)
    assert_contains(
        actual["gland"], {name: pytest.approx(value, rel=0.02) for name, value in expected["gland"].items()}
    )
    # Lower-ranked candidates near the reporting threshold may vary between CPUs.
    actual_candidate, expected_candidate = actual["candidates"][0], expected["candidates"][0]
    assert actual_candidate["position_mm"] == pytest.approx(expected_candidate["position_mm"], abs=1)
    assert actual_candidate["volume_ml"] == pytest.approx(expected_candidate["volume_ml"], rel=0.1)


def assert_token_authenticates(service, expected_state):
    headers = {"Authorization": f"Bearer {expected_state['token']}"}
    assert service.http.get("/studies", headers=headers).status_code == 200
    assert service.http.get("/audit", headers=headers).status_code == 403


def assert_listings_match(service, expected_state):
    for path, expected_response in expected_state["responses"].items():
        # Cursors are opaque, so their format may change.
        cursor = {"next_cursor": ANY} if "next_cursor" in expected_response else {}
        assert_contains(fetch_json(service, path), expected_response | cursor)
    audit_entries = fetch_json(service, "/audit", limit=1000)["items"]
    assert_contains(audit_entries[-len(expected_state["audit_entries"]) :], expected_state["audit_entries"])


def assert_versions_match(service, expected_state):
    """Compare both versions. Version 2 was stored with only its SR, so its objects are built."""
    for version, expected_snapshot in zip(VERSIONS, expected_state["versions"], strict=True):
        snapshot = fetch_version_snapshot(service, expected_state["study_uid"], version)
        assert_contains(snapshot["result"], expected_snapshot["result"])
        assert_contains(snapshot["stack"], expected_snapshot["stack"])
        assert snapshot["objects"] == expected_snapshot["objects"]
        if version == 1:
            assert snapshot["file_digests"] == expected_snapshot["file_digests"]
        # The report's phrasing may change, but not its values.
        expected_numbers = set(NUMBER_PATTERN.findall(expected_snapshot["text"]))
        assert expected_numbers <= set(NUMBER_PATTERN.findall(snapshot["text"]))
        for role, thumbnail in expected_snapshot["thumbnails"].items():
            assert snapshot["thumbnails"][role] == pytest.approx(thumbnail, abs=GREY_LEVEL_TOLERANCE)


def assert_pending_deliveries_complete(service, destination, webhook, expected_state):
    wait_until(
        lambda: len(fetch_json(service, "/deliveries", status="delivered")["items"]) == 2,
        get_diagnostics=lambda: service.log,
    )
    expected_uids = set(expected_state["versions"][-1]["objects"]) - set(expected_state["delivered_uids"])
    assert sorted(dataset.SOPInstanceUID for dataset in destination.stored_datasets) == sorted(expected_uids)
    notifications = [json.loads(request.body) for request in webhook.requests]
    assert_contains(notifications, [expected_state["notification"]])


def assert_headers_load_completely(data_directory, database_url):
    """Detect a renamed optional field, which `Header` would silently replace with its default."""
    with connect_database(data_directory, database_url) as connection:
        rows = connection.execute("SELECT header FROM instances").fetchall()
    assert rows
    for (header_json,) in rows:
        reserialized_json = Header.from_json(header_json).to_json()
        assert_contains(json.loads(reserialized_json), json.loads(header_json))


def assert_resend_creates_no_version(service, study_directory, expected_state):
    study_before_resend = service.get_study(expected_state["study_uid"])
    service.send_dicom(study_directory)
    assert service.wait_for_study(expected_state["study_uid"]) == study_before_resend


def assert_stored_instances_are_analysable(service, expected_state):
    study_uid, expected_snapshot = expected_state["study_uid"], expected_state["versions"][-1]
    service.http.post(f"/studies/{study_uid}/analyse").raise_for_status()
    latest_version = service.wait_for_result(study_uid)["version"]
    # The package version is part of a result's fingerprint.
    assert latest_version == (2 if __version__ == "0.1.0" else 3)

    service.http.put(f"/studies/{study_uid}/psa", json={"psa_ng_ml": 9.0}).raise_for_status()
    result = service.wait_for_result(study_uid)
    assert (result["version"], result["psa_ng_ml"]) == (latest_version + 1, 9.0)
    assert_same_prediction(result, expected_snapshot["result"])
    report = dcmread(BytesIO(fetch_response(service, f"/studies/{study_uid}/result/sr").content))
    expected_summary = next(iter(expected_snapshot["objects"].values()))
    assert_contains(expected_summary, get_identity(report))
    assert report.PredecessorDocumentsSequence
