"""The delivery routes. No delivery sender runs in these tests, so nothing is sent."""

import pytest

from tests.support.gateway import LocalGateway
from tests.support.outbox import OutboxDriver

PACS_URL, SECOND_PACS_URL = "dicom://PACS@127.0.0.1:1", "dicom://OTHER@127.0.0.1:2"


@pytest.fixture
def gateway(tmp_path):
    with LocalGateway(tmp_path, destinations=f"{PACS_URL},{SECOND_PACS_URL}") as local_gateway:
        outbox = OutboxDriver(local_gateway.database, local_gateway.settings, PACS_URL, SECOND_PACS_URL)
        outbox.add_completed_study("1.1")
        yield local_gateway


def test_retry_cancel_and_resend_update_deliveries_and_are_audited(gateway):
    deliveries = gateway.http.get("/deliveries?study_instance_uid=1.1&status=pending").json()["items"]
    path_by_destination = {delivery["destination"]: f"/deliveries/{delivery['id']}" for delivery in deliveries}

    assert gateway.http.post(f"{path_by_destination[PACS_URL]}/retry").status_code == 202
    assert gateway.http.post(f"{path_by_destination[SECOND_PACS_URL]}/cancel").json()["status"] == "dropped"
    assert gateway.http.post(f"{path_by_destination[SECOND_PACS_URL]}/retry").status_code == 409
    [new_delivery] = gateway.http.post("/studies/1.1/send", params={"destination": SECOND_PACS_URL}).json()

    assert (new_delivery["destination"], new_delivery["status"]) == (SECOND_PACS_URL, "pending")
    entries = gateway.http.get("/audit?study_instance_uid=1.1&limit=3").json()["items"]
    assert [entry["action"] for entry in entries] == ["send_again", "cancel_delivery", "retry_delivery"]


def test_resend_result_returns_404_for_unconfigured_destination(gateway):
    response = gateway.http.post("/studies/1.1/send", params={"destination": PACS_URL + "0"})

    assert response.status_code == 404
    assert len(gateway.http.get("/deliveries").json()["items"]) == 2
