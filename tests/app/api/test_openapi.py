"""Conformance of the API to its OpenAPI schema, and the self-hosted Swagger UI."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from app.api.auth import COOKIE_NAME
from tests.support.browser import launch_chromium, open_monitored_page
from tests.support.dashboard_data import DashboardData
from tests.support.gateway import LocalGateway
from tests.support.outbox import OutboxDriver
from tests.support.service import ADMIN_TOKEN, TIMEOUT_S

PACS_URL = "dicom://PACS@127.0.0.1:1"  # Never contacted: no delivery sender runs.
NEGATIVE_MODE = schemathesis.GenerationMode.NEGATIVE
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with LocalGateway(tmp_path_factory.mktemp("gateway"), destinations=PACS_URL) as local_gateway:
        DashboardData(local_gateway).add_worker()  # Without a worker, /readyz returns 503.
        yield local_gateway


@pytest.fixture(scope="module")
def openapi_schema(gateway):
    schema = schemathesis.openapi.from_dict(gateway.http.get(f"{gateway.url}/openapi.json").json())
    schema.config.generation.update(modes=list(schemathesis.GenerationMode))
    return schema


def ensure_completed_study(gateway):
    """Create study 1.1 with a result, so that requests neither get 404 nor wait for an analysis."""
    if gateway.http.get("/studies/1.1/result").status_code != 200:
        gateway.http.delete("/studies/1.1")
        outbox = OutboxDriver(gateway.database, gateway.settings, PACS_URL)
        outbox.add_completed_study("1.1")


def test_responses_conform_to_schema_without_server_errors_for_generated_requests(gateway, openapi_schema):
    operations = [result.ok() for result in openapi_schema.get_all_operations()]
    assert len(operations) > 20
    for operation in operations:

        @settings(max_examples=12, suppress_health_check=list(HealthCheck))
        @given(case=operation.as_strategy() | operation.as_strategy(NEGATIVE_MODE), is_existing_study=st.booleans())
        def check_operation(case, is_existing_study):
            if is_existing_study and "study_instance_uid" in (case.path_parameters or {}):
                ensure_completed_study(gateway)
                case.path_parameters["study_instance_uid"] = "1.1"
            headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
            case.call_and_validate(base_url=gateway.url, headers=headers, checks=CHECKS, timeout=TIMEOUT_S)

        check_operation()


def test_docs_page_lists_routes_without_external_requests(gateway):
    with launch_chromium() as browser, open_monitored_page(browser, gateway.url) as page:
        page.context.add_cookies([{"name": COOKIE_NAME, "value": ADMIN_TOKEN, "url": gateway.url}])

        page.goto("/docs")
        page.get_by_text("Upload Studies").click()

        page.get_by_text("DICOM files or zip archives of DICOM files.").wait_for()
