"""The content of the dashboard pages, tested without a browser."""

import re
from datetime import date
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import update

from app.api.auth import COOKIE_NAME
from app.dashboard.labels import format_person_name
from prostate_cad.service.access import audit
from prostate_cad.service.db.tables import Series, Study
from tests.support.dashboard_data import PACS_URL
from tests.support.results import CANDIDATES, create_result
from tests.support.service import ADMIN_TOKEN

PAGE_PATHS = ["/", "/studies", "/jobs", "/deliveries", "/upload", "/audit"]


@pytest.fixture
def admin_client(anonymous_client):
    anonymous_client.cookies.set(COOKIE_NAME, ADMIN_TOKEN)
    return anonymous_client


def extract_text(response):
    assert response.status_code == 200, response.text
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())


def extract_study_uids(response):
    return re.findall(r'href="/studies/([\d.]+)"', response.text)


def add_study_per_status(dashboard_data):
    dashboard_data.add_completed_study("1.1")
    dashboard_data.fail_delivery()
    dashboard_data.add_failed_study("1.2")
    dashboard_data.add_study("1.3")
    dashboard_data.finish_next_job("not_analysed", "There is no axial T2.")
    dashboard_data.add_study("1.4")
    dashboard_data.lease_job()
    dashboard_data.add_study("1.5")
    dashboard_data.add_study("1.6", quiet_period_s=3600)
    return [f"/studies/1.{number}" for number in range(1, 7)]


def test_pages_show_empty_state_and_worker_error_for_empty_database(admin_client, dashboard_data):
    text_by_path = {path: extract_text(admin_client.get(path)) for path in PAGE_PATHS}

    assert "No study has arrived yet" in text_by_path["/"]
    for path in ("/", "/studies", "/jobs", "/upload"):
        assert text_by_path[path].count("No worker is alive") == 1


def test_overview_shows_counts_reasons_workers_and_deliveries(admin_client, dashboard_data):
    add_study_per_status(dashboard_data)
    dashboard_data.add_worker()

    overview_text = extract_text(admin_client.get("/"))

    assert "Receiving 1 Queued 1 Running 1 Done 1 Not analysed 1 Failed 1" in overview_text
    assert "Live workers 1 model model-7 Failed deliveries 1" in overview_text
    assert "3 in the past hour" in overview_text
    assert f"1 delivery to {PACS_URL} could not be completed" in overview_text
    assert "There is no axial T2." in overview_text


def test_pages_show_action_buttons_only_to_admin(admin_client, gateway, dashboard_data):
    paths = [*add_study_per_status(dashboard_data), "/studies", "/jobs", "/deliveries"]
    reader_headers = gateway.create_auth_headers("read")

    for path in paths:
        assert re.search(r'data-request="\w+ /api', admin_client.get(path).text)
        reader_response = admin_client.get(path, headers=reader_headers).raise_for_status()
        assert re.findall(r'data-request="([^"]*)', reader_response.text) == ["DELETE /sign-in"]


def test_pages_hide_studies_from_upload_role(anonymous_client, gateway, dashboard_data):
    dashboard_data.add_study_with_maps(create_result(), accession="ACC-1")
    anonymous_client.headers.update(gateway.create_auth_headers("upload"))

    home_response = anonymous_client.get("/", follow_redirects=True)

    assert home_response.url.path == "/upload"
    assert "ACC-1" not in extract_text(home_response)
    image_paths = [f"/studies/1.1/versions/1/{suffix}" for suffix in ("slices", "slices/1/t2", "sectors")]
    for path in ("/studies", "/studies/1.1", "/jobs", "/deliveries", "/audit", *image_paths):
        assert anonymous_client.get(path).status_code == 403


@pytest.mark.parametrize(
    ("search_parameters", "expected_uids"),
    [
        ({}, ["1.2", "1.1"]),
        ({"accession": " A1 "}, ["1.1"]),
        ({"patient_id": "P2"}, ["1.2"]),
        ({"date_from": "2024-02-01"}, ["1.2"]),
        ({"date_to": "2024-01-31"}, ["1.1"]),
        ({"status": "failed,not_analysed"}, ["1.1"]),
        ({"accession": "A1", "patient_id": "P2"}, []),
    ],
)
def test_study_search_applies_filters_and_ignores_blank_fields(
    admin_client, dashboard_data, search_parameters, expected_uids
):
    dashboard_data.add_failed_study("1.1", accession="A1", patient_id="P1", study_date=date(2024, 1, 31))
    dashboard_data.add_study("1.2", accession="A2", patient_id="P2", study_date=date(2024, 2, 1))
    blank_parameters = dict.fromkeys(["accession", "patient_id", "date_from", "date_to", "status"], "")

    response = admin_client.get("/studies", params=blank_parameters | search_parameters).raise_for_status()

    assert extract_study_uids(response) == expected_uids


def test_pagination_link_preserves_search_parameters(admin_client, dashboard_data):
    rows = [Study(study_instance_uid=f"1.{number}", patient_id="AB"[number % 2]) for number in range(104)]
    dashboard_data.run_command(lambda session: session.add_all(rows))

    first_page = admin_client.get("/studies?patient_id=A")
    next_page_url = re.search(r'href="([^"]*)" rel="next"', first_page.text)[1].replace("&amp;", "&")

    assert extract_study_uids(admin_client.get(next_page_url)) == ["1.2", "1.0"]


def test_study_page_shows_warnings_unused_reasons_and_downloads(admin_client, dashboard_data):
    dashboard_data.add_study_with_maps(create_result())
    dashboard_data.run_command(lambda session: session.execute(update(Series).values(unused_reason="It is coronal.")))

    response = admin_client.get("/studies/1.1")

    assert "Series «T2» is blurred." in extract_text(response)
    assert "It is coronal." in extract_text(response)
    download_urls = re.findall(r'href="(/api/[^"]*)', response.text)
    assert [admin_client.get(url).status_code for url in download_urls] == [200] * 8


def test_study_page_groups_dce_phase_series_into_one_row(admin_client, dashboard_data):
    study = dashboard_data.add_study()
    phase_columns = {"study_id": study.id, "description": "dynamic", "role": "dce", "instance_count": 16}
    phases = [Series(series_instance_uid=f"2.{number}", number=number, **phase_columns) for number in range(10, 55)]
    dashboard_data.run_command(lambda session: session.add_all(phases))

    assert "10\N{EN DASH}54 dynamic 45 series 720 DCE" in extract_text(admin_client.get("/studies/1.1"))


def test_study_page_distinguishes_no_candidates_from_no_result(admin_client, dashboard_data):
    dashboard_data.add_study_with_maps(create_result(candidates=()), "1.1")
    dashboard_data.add_failed_study("1.2")

    assert "No candidate was found" in extract_text(admin_client.get("/studies/1.1"))
    assert "No candidate" not in extract_text(admin_client.get("/studies/1.2"))
    assert "no current result. The disk was full." in extract_text(admin_client.get("/studies/1.2"))


def test_study_page_shows_old_version_only_on_request_with_warning(admin_client, dashboard_data):
    dashboard_data.add_completed_study()
    assert "not the current result" not in extract_text(admin_client.get("/studies/1.1?version=1"))

    dashboard_data.request_analysis()

    assert "left mid PZpl" not in extract_text(admin_client.get("/studies/1.1"))
    old_version_text = extract_text(admin_client.get("/studies/1.1?version=1"))
    assert "left mid PZpl" in old_version_text
    assert "Version 1 is not the current result" in old_version_text


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_text"),
    [
        ("/studies/9.9", 404, "No study has the requested"),
        ("/studies/1.1?version=99999999999999999999", 404, "does not exist; the latest version"),
        ("/studies/1.1/versions/1/slices", 404, "images are missing"),
        ("/studies?date_from=yesterday", 422, "date_from"),
        ("/jobs?cursor=x", 422, "cursor"),
        ("/unknown-path", 404, "There is no such page."),
    ],
)
def test_invalid_browser_request_returns_html_error_page(
    admin_client, dashboard_data, path, expected_status, expected_text
):
    dashboard_data.add_completed_study()

    response = admin_client.get(path)

    assert (response.status_code, response.headers["content-type"][:9]) == (expected_status, "text/html")
    assert expected_text in response.text


def test_render_slice_draws_left_candidate_on_right_of_image(admin_client, dashboard_data):
    dashboard_data.add_study_with_maps(create_result(CANDIDATES[:1]))
    slices_path = "/studies/1.1/versions/1/slices"

    base_image, overlay_image = (
        np.asarray(Image.open(BytesIO(admin_client.get(f"{slices_path}/10/t2?{query}").content)), int)
        for query in ("", "candidates=1")
    )

    _, changed_columns, _ = np.nonzero(abs(overlay_image - base_image) > 60)
    assert changed_columns.min() > base_image.shape[1] / 2
    for missing_slice_path in ("0/t2", "21/t2", "10/hbv"):
        assert admin_client.get(f"{slices_path}/{missing_slice_path}").status_code == 404


@pytest.mark.parametrize(
    ("dicom_name", "expected_name"),
    [
        ("Roe^Jan^Piet^^", "Roe, Jan Piet"),
        ("Roe", "Roe"),
        ("^Jan", "Jan"),
        ("^^=山田^太郎", "山田, 太郎"),
        ("Yamada^Tarou=山田^太郎", "Yamada, Tarou=山田, 太郎"),
        ("", ""),
    ],
)
def test_format_person_name_removes_component_separators(dicom_name, expected_name):
    assert format_person_name(dicom_name) == expected_name


def test_study_page_and_image_requests_are_audited(anonymous_client, gateway, dashboard_data):
    dashboard_data.add_completed_study()
    anonymous_client.headers.update(gateway.create_auth_headers("read"))

    anonymous_client.get("/studies/1.1")
    anonymous_client.get("/studies/1.1/versions/1/sectors")

    entries = dashboard_data.run_query(audit.list_entries, study_instance_uid="1.1").items
    assert [entry.action for entry in entries] == ["view_images", "read_study"]
