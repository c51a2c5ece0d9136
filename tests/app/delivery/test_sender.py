import json
import socket
import ssl
import threading

import pytest
from pydicom import uid

from app.delivery.sender import check_destination, run_delivery_senders
from app.delivery.transport import DeliveryError
from prostate_cad.destinations import parse_destination
from prostate_cad.service.queues import deliveries
from prostate_cad.settings import Settings
from tests.support.images import PATIENT_NAME
from tests.support.outbox import RESULT_SOP_CLASSES
from tests.support.pacs import read_documented_snippet
from tests.support.receivers import DicomReceiver, HttpReceiver, build_stow_response, parse_stow_request
from tests.support.servers import wait_until

SECONDARY_CAPTURE = uid.SecondaryCaptureImageStorage


def attempt_delivery(outbox, address=None):
    """Make one delivery attempt and return the latest delivery."""
    outbox.make_deliveries_due()
    assert outbox.create_sender(address).send_next_delivery()
    return outbox.list_deliveries()[-1]


def deliver_new_study(outbox):
    outbox.add_completed_study()
    return attempt_delivery(outbox)


def accept_stow_request(request):
    return 200, build_stow_response(request)


@pytest.fixture
def unresponsive_port():
    """A port that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_c_store_sends_configured_object_types_in_implicit_vr(create_outbox):
    with DicomReceiver(transfer_syntax=uid.ImplicitVRLittleEndian) as pacs:
        delivery = deliver_new_study(create_outbox(f"{pacs.url}?objects=sc+sr"))
    assert pacs.stored_sop_classes == [uid.Comprehensive3DSRStorage, SECONDARY_CAPTURE, SECONDARY_CAPTURE]
    assert (delivery.status, delivery.objects_stored, delivery.error) == ("delivered", 3, None)


def test_c_store_defers_failed_sop_class_and_treats_warning_as_stored(create_outbox):
    with DicomReceiver() as pacs:
        pacs.status_callback = lambda dataset: 0xA700 if dataset.SOPClassUID == SECONDARY_CAPTURE else 0xB000
        outbox = create_outbox(pacs.url)
        delivery = deliver_new_study(outbox)
        assert (delivery.status, delivery.objects_stored) == ("pending", 4)
        assert "Secondary Capture Image Storage failed with status 0xA700" in delivery.error
        pacs.status_callback = lambda dataset: 0
        assert attempt_delivery(outbox).status == "delivered"
    assert sorted(pacs.stored_sop_classes) == sorted(RESULT_SOP_CLASSES)


def test_c_store_reports_rejected_sop_class_or_calling_ae(create_outbox):
    with DicomReceiver(sop_classes=[]) as pacs:
        outbox = create_outbox(f"{pacs.url}?objects=rtstruct")
        assert "does not accept RT Structure Set Storage" in deliver_new_study(outbox).error
        pacs.ae.require_calling_aet = ["OTHER_AE"]
        assert "Calling AE title not recognised" in attempt_delivery(outbox).error


def test_c_store_counts_no_instance_as_stored_after_abort(create_outbox):
    with DicomReceiver() as pacs:
        pacs.status_callback = lambda dataset: pacs.ae.active_associations[0].abort() or 0xC000
        delivery = deliver_new_study(create_outbox(pacs.url))
    assert (delivery.status, delivery.objects_stored) == ("pending", 0)
    assert "aborted the association" in delivery.error


def test_delivery_stops_before_next_instance_on_new_input(create_outbox):
    with DicomReceiver() as pacs:
        outbox = create_outbox(pacs.url)
        pacs.status_callback = lambda dataset: outbox.request_analysis() or 0
        delivery = deliver_new_study(outbox)
        assert (len(pacs.stored_datasets), delivery.attempts, delivery.error) == (1, 0, None)
        assert delivery.waiting_for == "the study to be analysed again"
        pacs.status_callback = lambda dataset: 0
        outbox.run_next_job()
        assert attempt_delivery(outbox).status == "delivered"
    assert [dataset.SeriesNumber for dataset in pacs.stored_datasets] == [1] + [2] * len(RESULT_SOP_CLASSES)


def test_blocked_delivery_renews_lease_and_delays_no_other_destination(create_outbox):
    unblock_event = threading.Event()
    with DicomReceiver() as slow_pacs, DicomReceiver() as fast_pacs:
        slow_pacs.status_callback = lambda dataset: 0 if unblock_event.wait(120) else 0xC000
        outbox = create_outbox(slow_pacs.url, fast_pacs.url, lease_seconds=0.6, delivery_timeout_seconds=120)
        outbox.add_completed_study()
        with run_delivery_senders(outbox.database, outbox.settings):
            wait_until(lambda: outbox.list_deliveries()[1].status == "delivered")
            first_expiry = wait_until(lambda: outbox.list_lease_expiries()[0])
            wait_until(lambda: outbox.list_lease_expiries()[0] > first_expiry)
            unblock_event.set()
            wait_until(lambda: outbox.list_deliveries()[0].status == "delivered")
    assert slow_pacs.stored_sop_classes == fast_pacs.stored_sop_classes == RESULT_SOP_CLASSES


def test_delivery_sends_each_instance_once_and_retries_with_two_gateways(create_outbox):
    statuses = iter([0xA700] * 3)
    with DicomReceiver() as pacs:
        pacs.status_callback = lambda dataset: next(statuses, 0)
        outbox = create_outbox(pacs.url, delivery_retry_seconds=0.05)
        for study_uid in ("1.1", "1.2", "1.3"):
            outbox.add_completed_study(study_uid)
        with (
            run_delivery_senders(outbox.database, outbox.settings),
            run_delivery_senders(outbox.database, outbox.settings),
        ):
            wait_until(lambda: len(outbox.list_deliveries(statuses=["delivered"])) == 3)
    assert len({dataset.SOPInstanceUID for dataset in pacs.stored_datasets}) == len(pacs.stored_datasets) == 18


def test_delivery_stays_pending_and_hides_details_after_internal_error(create_outbox, closed_port):
    outbox = create_outbox(f"dicom://PACS@127.0.0.1:{closed_port}")
    outbox.add_completed_study()
    next(outbox.database.data_dir.rglob("sr.dcm")).unlink()
    delivery = attempt_delivery(outbox)
    assert delivery.status == "pending"
    assert delivery.error == f"Internal error. See the log for delivery {delivery.id}."


@pytest.mark.parametrize(
    ("url_template", "authorization"),
    [("http://cad:pw@{}/rs", "Basic Y2FkOnB3"), ("http://{}/rs/?token=a+b", "Bearer a+b")],
)
def test_stow_posts_each_instance_with_credentials_and_ignores_proxy(
    create_outbox, monkeypatch, closed_port, url_template, authorization
):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("no_proxy", "")
    with HttpReceiver(accept_stow_request) as server:
        delivery = deliver_new_study(create_outbox(url_template.format(server.url.removeprefix("http://"))))
    assert (delivery.status, delivery.destination) == ("delivered", f"{server.url}/rs")
    assert [parse_stow_request(request).SOPClassUID for request in server.requests] == RESULT_SOP_CLASSES
    assert {(request.path, request.headers["Authorization"]) for request in server.requests} == {
        ("/rs/studies", authorization)
    }


@pytest.mark.parametrize(
    ("response_callback", "expected_error"),
    [
        (lambda request: (202, build_stow_response(request, "00081198")), "HTTP 202"),
        (lambda request: (200, build_stow_response(request, "00081198")), "was not stored"),
        (lambda request: (200, b"<html>Please log in</html>"), "was not stored"),
        (lambda request: (409, PATIENT_NAME.encode()), "HTTP 409"),
        (lambda request: (307, b"", ("Location", "/redirected")), "HTTP 307"),
        (lambda request: (503, b""), "HTTP 503"),
    ],
)
def test_stow_counts_no_instance_as_stored_without_confirmation(create_outbox, response_callback, expected_error):
    with HttpReceiver(response_callback) as server:
        delivery = deliver_new_study(create_outbox(server.url))
    assert (delivery.status, delivery.objects_stored) == ("pending", 0)
    assert expected_error in delivery.error
    assert PATIENT_NAME not in delivery.error
    assert {request.path for request in server.requests} == {"/studies"}


@pytest.mark.parametrize("protocol", ["dicom", "web"])
def test_tls_verifies_peer_and_host_name_and_presents_client_certificate(create_outbox, certificate, protocol):
    cert_path, key_path = certificate
    tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert_path)
    tls_context.load_cert_chain(cert_path, key_path)
    tls_context.verify_mode = ssl.CERT_REQUIRED
    ca_settings = {"delivery_ca_file": cert_path}
    mutual_tls_settings = ca_settings | {"delivery_cert_file": cert_path, "delivery_key_file": key_path}
    peer = (
        DicomReceiver(tls_context=tls_context)
        if protocol == "dicom"
        else HttpReceiver(accept_stow_request, tls_context)
    )
    with peer:
        assert "CERTIFICATE_VERIFY_FAILED" in deliver_new_study(create_outbox(peer.url)).error
        assert attempt_delivery(create_outbox(peer.url, **ca_settings)).objects_stored == 0
        mismatched_destination = parse_destination(peer.url.replace("127.0.0.1", "localhost"))
        with pytest.raises(DeliveryError, match="mismatch"):
            check_destination(mismatched_destination, Settings(**mutual_tls_settings))
        assert attempt_delivery(create_outbox(peer.url, **mutual_tls_settings)).status == "delivered"


def test_run_delivery_senders_rejects_invalid_certificate_file(create_outbox, tmp_path, closed_port):
    (tmp_path / "ca.pem").write_text("not PEM")
    url = f"dicoms://PACS@127.0.0.1:{closed_port}"
    outbox = create_outbox(url, delivery_ca_file=tmp_path / "ca.pem")
    with pytest.raises(DeliveryError, match="PEM"), run_delivery_senders(outbox.database, outbox.settings):
        pass


def test_check_destination_passes_for_reachable_destination_and_stores_nothing():
    with DicomReceiver() as pacs, HttpReceiver(lambda request: (204, b"")) as server:
        for url in (pacs.url, server.url):
            check_destination(parse_destination(url), Settings())
        assert (pacs.stored_datasets, [request.command for request in server.requests]) == ([], ["GET"])
        server.response_callback = lambda request: (401, b"")
        with pytest.raises(DeliveryError, match="401"):
            check_destination(parse_destination(server.url), Settings())


@pytest.mark.parametrize(
    ("url_template", "port_fixture", "expected_error"),
    [
        ("dicom://PACS@127.0.0.1:{}", "closed_port", "Connection refused"),
        ("dicom://PACS@127.0.0.1:{}", "unresponsive_port", "no association"),
        ("http://cad:secret@127.0.0.1:{}", "closed_port", "Connection refused"),
        ("http://127.0.0.1:{}", "unresponsive_port", "Timeout"),
    ],
)
def test_check_destination_reports_cause_of_failure(request, url_template, port_fixture, expected_error):
    destination = parse_destination(url_template.format(request.getfixturevalue(port_fixture)))
    with pytest.raises(DeliveryError, match=expected_error) as exc_info:
        check_destination(destination, Settings(delivery_timeout_seconds=0.3))
    assert "secret" not in str(exc_info.value)


def test_webhook_retry_reuses_id_and_passes_documented_signature_check(create_outbox):
    snippet_globals = {}
    exec(read_documented_snippet("python"), snippet_globals)
    is_signature_valid = snippet_globals["is_genuine"]
    with HttpReceiver(lambda request: (500, b"")) as server:
        secret = Settings(webhook_secret="s3crét").webhook_secret
        outbox = create_outbox(webhook_url=f"{server.url}/hook?key=1", webhook_secret=secret)
        outbox.add_completed_study(accession="A7")
        assert "HTTP 500" in attempt_delivery(outbox, deliveries.WEBHOOK_ADDRESS).error
        server.response_callback = lambda request: (204, b"")
        assert attempt_delivery(outbox, deliveries.WEBHOOK_ADDRESS).status == "delivered"
    failed_request, accepted_request = server.requests
    assert (accepted_request.path, accepted_request.body) == ("/hook?key=1", failed_request.body)
    expected_fields = {"id": failed_request.headers["Webhook-Id"], "status": "done", "accession": "A7"}
    assert expected_fields.items() <= json.loads(accepted_request.body).items()
    assert is_signature_valid(accepted_request.headers, accepted_request.body, "s3crét")
    assert not is_signature_valid(accepted_request.headers, accepted_request.body.replace(b"A7", b"A8"), "s3crét")
    assert not is_signature_valid(accepted_request.headers, accepted_request.body, "wrong-secret")
