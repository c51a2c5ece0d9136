"""Browser tests of the dashboard."""

import re
from dataclasses import replace
from datetime import UTC, datetime

from playwright.sync_api import expect
from sqlalchemy import update

from app.api.auth import COOKIE_NAME
from prostate_cad.dicom.synthetic.study import DEFAULT_OPTIONS, write_study
from prostate_cad.service.access import tokens
from prostate_cad.service.db.tables import Series
from prostate_cad.service.queries import study_queries
from tests.support.browser import open_monitored_page
from tests.support.images import create_image_bytes, create_zip
from tests.support.receivers import HttpReceiver
from tests.support.results import CANDIDATES, create_result
from tests.support.servers import wait_until
from tests.support.service import ADMIN_TOKEN, Service

HTML_PAYLOAD = """<b id="injected">'"&amp;{{7*7}}</b>"""
RECORD_PROGRESS_SCRIPT = """() => {
    window.progressLabels = [];
    const recordLabel = (mutation) => progressLabels.push(mutation.addedNodes[0].textContent);
    new MutationObserver((mutations) => mutations.forEach(recordLabel))
        .observe(document.getElementById("progress-label"), { childList: true });
}"""


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def drop_paths(page, *paths):
    """Simulate a drop from a file manager, so that the browser enumerates the directories."""
    session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 600, "y": 250, "data": drag_data})


def expect_slice(page, number, roles=("t2", "adc")):
    expect(page.locator("output")).to_have_text(f"Slice {number} of 20")
    image_urls = page.locator("figure img").evaluate_all("images => images.map(image => image.src)")
    assert [re.search(r"/slices/(.*)\?", image_url)[1] for image_url in image_urls] == [
        f"{number}/{role}" for role in roles
    ]


def test_dashboard_supports_upload_viewing_and_retry_end_to_end(browser, tmp_path):
    directory = tmp_path / "export"
    write_study(directory / "DICOM" / "1")
    (directory / "README.txt").write_text("Exported by the scanner.")
    with Service(tmp_path, MAX_ATTEMPTS=1) as service, open_monitored_page(browser, service.url) as page:
        page.goto("/upload")
        page.get_by_label("Token").fill(ADMIN_TOKEN)
        click_button(page, "Sign in")
        page.get_by_label("PSA").fill("6.5")
        page.wait_for_load_state()
        drop_paths(page, directory)
        expect(page.locator("#upload-result")).to_contain_text("which has 80 images")
        expect(page.locator("#upload-result")).to_contain_text("Skipped 1 file (export/README.txt)")
        expect(page.get_by_label("PSA")).to_be_empty()
        expect(page.locator("#latest-studies .badge")).to_have_text("Done")
        wait_until(lambda: service.http.get(f"{service.url}/readyz").status_code == 200)

        page.get_by_role("link", name=DEFAULT_OPTIONS.accession_number).click()
        (candidate, *_) = service.wait_for_result(DEFAULT_OPTIONS.study_instance_uid)["candidates"]
        all_roles = ("t2", "adc", "hbv")
        expect(page.locator("output")).to_contain_text("Slice")
        page.keyboard.press("Home")
        expect_slice(page, 1, all_roles)
        page.get_by_role("button", name=candidate["sector"]).first.click()
        expect_slice(page, candidate["slice"], all_roles)
        expect(page.locator("#result")).to_contain_text("PSA: 6.5 ng/mL")
        expect(page.locator(".stage-timings").last).to_contain_text("Choosing series")

        (results_directory,) = service.data_dir.glob("studies/*/*/results")
        # Inject a fault: the existing path causes the write of version 2 to fail.
        (results_directory / "2").symlink_to(results_directory / "1")
        click_button(page, "Enter PSA")
        page.get_by_label("PSA").fill("8")
        click_button(page, "Save")
        expect(page.locator("h1 .badge")).to_have_text("Failed")
        expect(page.locator("slice-viewer")).to_have_count(0)
        (results_directory / "2").unlink()
        click_button(page, "Retry")
        expect(page.locator("#result")).to_contain_text("PSA: 8 ng/mL")
        expect_slice(page, candidate["slice"], all_roles)

        click_button(page, "Sign out")
        page.wait_for_url("**/sign-in")
        assert not page.context.cookies()
    assert re.search(r'^{"time": .*"job_id": 1, "message": "Job 1 started."}$', service.log, re.M)


def test_viewer_synchronizes_panes_and_toggles_overlays(page, dashboard_data):
    dashboard_data.add_study_with_maps(create_result([CANDIDATES[0], replace(CANDIDATES[1], slice=13)]))
    page.goto("/studies/1.1")
    expect_slice(page, 10)
    expect(page.locator("[data-role=hbv]")).to_contain_text("This study has no such image.")

    page.locator("[data-role=adc]").hover()
    page.mouse.wheel(0, 120)
    expect_slice(page, 9)
    for key, number in (("ArrowUp", 10), ("End", 20), ("ArrowUp", 20), ("PageDown", 15)):
        page.keyboard.press(key)
        expect_slice(page, number)
    page.get_by_role("button", name="right base TZa").click()
    expect_slice(page, 13)
    expect(page.locator("[data-rank='2']")).to_have_attribute("aria-current", "true")

    t2_image = page.locator("[data-role=t2] img")
    page.keyboard.press("h")
    expect(t2_image).to_have_attribute("src", re.compile(r"13/t2\?zones=1&candidates=1$"))
    page.get_by_label("Gland and").uncheck()
    page.get_by_role("checkbox", name="Candidates").uncheck()
    expect(t2_image).to_have_attribute("src", re.compile(r"13/t2\?$"))


def test_viewer_clears_panes_when_slice_fails_to_load(page, dashboard_data):
    dashboard_data.add_study_with_maps(create_result())
    page.route("**/slices/20/adc*", lambda route: route.abort())
    page.goto("/studies/1.1")
    expect_slice(page, 10)

    page.keyboard.press("End")
    expect(page.locator("[data-role=t2]")).to_contain_text("could not be loaded")
    expect(page.locator("figure img")).to_have_count(0)
    page.keyboard.press("ArrowDown")
    expect_slice(page, 19)


def test_pages_escape_html_in_dicom_values(page, dashboard_data):
    columns = dict.fromkeys(["patient_name", "patient_id", "accession", "description"], HTML_PAYLOAD)
    dashboard_data.add_study_with_maps(create_result(warnings=[HTML_PAYLOAD]), **columns)
    dashboard_data.fail_delivery(HTML_PAYLOAD)
    dashboard_data.add_failed_study("1.2", reason=HTML_PAYLOAD)
    dashboard_data.run_command(lambda session: session.execute(update(Series).values(description=HTML_PAYLOAD)))

    for path in ("/", "/studies", "/jobs", "/deliveries", "/upload", "/studies/1.1"):
        page.goto(path)
        expect(page.get_by_text(HTML_PAYLOAD).first).to_be_visible()
        assert page.locator("#injected").count() == 0
    expect(page.get_by_role("cell", name=HTML_PAYLOAD, exact=True)).to_be_visible()
    click_button(page, "Delete")
    expect(page.locator("#confirm-message")).to_contain_text(f"Delete the study of {HTML_PAYLOAD}")


def test_jobs_page_buttons_update_job_status(page, dashboard_data):
    dashboard_data.add_study(quiet_period_s=3600)
    page.goto("/jobs")

    for button_name, expected_badges in [
        ("Prioritize", ["Receiving", "Prioritized"]),
        ("Analyse now", ["Queued", "Prioritized"]),
        ("Cancel", ["Failed"]),
        ("Retry", ["Queued"]),
    ]:
        click_button(page, button_name)
        expect(page.locator("#jobs .badge")).to_have_text(expected_badges)


def test_study_page_resends_overrides_series_and_deletes_after_confirmation(page, dashboard_data):
    dashboard_data.add_completed_study()
    dashboard_data.fail_delivery()
    page.goto("/studies/1.1")

    click_button(page, "Send now")
    expect(page.locator("#details .badge.pending")).to_have_count(1)
    click_button(page, "Send again")
    expect(page.locator("#details .badge.dropped")).to_have_count(1)
    assert [delivery.status for delivery in dashboard_data.list_deliveries()] == ["dropped", "pending"]

    click_button(page, "Choose series")
    page.locator("[name=t2]").select_option("1.1.1")
    click_button(page, "Analyse with these series")
    expect(page.locator("h1 .badge")).to_have_text("Queued")

    click_button(page, "Delete")
    click_button(page, "Back")
    click_button(page, "Delete")
    assert dashboard_data.get_study().overrides == {"t2": "1.1.1"}
    page.locator("#confirm-button").click()
    page.wait_for_url("**/studies")
    assert not dashboard_data.run_query(study_queries.list_studies).items


def test_rejected_action_shows_reason(page, dashboard_data):
    dashboard_data.add_failed_study(images_removed=True)
    page.goto("/jobs")

    click_button(page, "Retry")

    expect(page.get_by_role("status")).to_contain_text("removed after their retention time")


def test_overview_refreshes_and_handles_network_loss_and_token_revocation(page, dashboard_data, gateway):
    secret = dashboard_data.run_command(tokens.create_token, "wall-display", "read")
    page.context.add_cookies([{"name": COOKIE_NAME, "value": secret, "url": gateway.url}])
    page.clock.install()
    page.goto("/")
    expect(page.locator("#overview > .banner")).to_contain_text("No worker is alive")

    dashboard_data.add_worker()
    page.clock.fast_forward(3000)
    expect(page.locator("#overview > .banner")).to_have_text("No problems detected.")

    page.context.set_offline(True)
    page.clock.fast_forward(3000)
    expect(page.locator("#stale-banner")).to_contain_text("The gateway is not responding.")

    dashboard_data.run_command(tokens.revoke_token, "wall-display")
    page.context.set_offline(False)
    page.clock.fast_forward(3000)
    page.wait_for_url("**/sign-in")


def test_timestamps_use_browser_time_zone(page, dashboard_data):
    dashboard_data.add_study(created_at=datetime(2025, 3, 4, 20, 30, tzinfo=UTC))

    page.goto("/studies")

    expect(page.locator("time")).to_have_text("2025-03-05 05:30:00")


def test_upload_page_sends_zip_and_large_directory_and_rejects_oversized_file(page, dashboard_data, tmp_path):
    directory, archive, oversized_file = tmp_path / "directory", tmp_path / "study.zip", tmp_path / "large"
    directory.mkdir()
    for number in range(105):
        (directory / str(number)).write_bytes(create_image_bytes("1.7", number))
    archive.write_bytes(create_zip({"a": create_image_bytes("1.8"), HTML_PAYLOAD: b"not DICOM"}))
    oversized_file.write_bytes(bytes(2**20 + 1))
    page.goto("/upload")
    result_panel = page.locator("#upload-result")
    page.evaluate(RECORD_PROGRESS_SCRIPT)

    drop_paths(page, directory, archive)
    expect(result_panel).to_contain_text("study 1.7, which has 105 images.")
    expect(result_panel).to_contain_text("study 1.8, which has 1 image.")
    expect(result_panel).to_contain_text(HTML_PAYLOAD)
    assert "Sending 106 files: 100%" in page.evaluate("progressLabels")

    page.get_by_label("Choose files").set_input_files(oversized_file)
    expect(result_panel).to_have_text("The files exceed the limit of 1 MiB per upload.")


def test_cross_origin_form_post_returns_403(page, dashboard_data, gateway):
    dashboard_data.add_failed_study()
    target_url = f"{gateway.url}/api/v1/studies/1.1/analyse"
    form = f'<form method="post" action="{target_url}"><button>Go</button></form>'.encode()
    # A different port on the same host is the worst case, because the browser sends the cookie.
    with HttpReceiver(lambda _: (200, form, ("Content-Type", "text/html"))) as cross_origin_server:
        cross_origin_page = page.context.new_page()
        cross_origin_page.goto(cross_origin_server.url)
        with cross_origin_page.expect_response(target_url) as response_info:
            click_button(cross_origin_page, "Go")

    assert response_info.value.status == 403
    assert dashboard_data.get_study().status == "failed"
