"""Tests of association negotiation, and of interrupted, stalled and non-DICOM connections."""

import socket
import ssl
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY
from pydicom import uid as uids
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode
from pynetdicom.pdu import A_ASSOCIATE_RQ

from app.listener import server
from app.listener.allowlist import build_allowlist
from prostate_cad.errors import UserError
from prostate_cad.settings import Settings
from tests.support.gateway import LocalGateway
from tests.support.images import create_image
from tests.support.servers import read_until_eof, wait_until

ASSOCIATE_AC_PDU, DATA_PDU, ABORT_PDU = b"\x02", b"\x04", b"\x07"
COMMAND_BIT, LAST_FRAGMENT_BIT = 1, 2


def open_connection(gateway):
    return socket.create_connection(("127.0.0.1", gateway.dicom_port), timeout=120)


def encode_fragment(control_header, content, context_id=1):
    item = struct.pack(">LBB", len(content) + 2, context_id, control_header) + content
    return struct.pack(">cxL", DATA_PDU, len(item)) + item


def encode_store_command(dataset):
    request = C_STORE()
    request.MessageID = 1
    request.AffectedSOPClassUID = dataset.SOPClassUID
    request.AffectedSOPInstanceUID = dataset.SOPInstanceUID
    message = C_STORE_RQ()
    message.primitive_to_message(request)
    message.command_set.CommandDataSetType = 1
    return encode_fragment(COMMAND_BIT | LAST_FRAGMENT_BIT, encode(message.command_set, True, True))


@pytest.fixture(scope="module")
def association_request(gateway):
    """An encoded A-ASSOCIATE-RQ whose presentation context 1 is MR in explicit VR."""
    contexts = [(uids.MRImageStorage, uids.ExplicitVRLittleEndian)]
    with gateway.open_association(contexts=contexts) as association:
        return A_ASSOCIATE_RQ(association.requestor.primitive).encode()


@contextmanager
def open_raw_association(gateway, association_request):
    with open_connection(gateway) as connection:
        connection.sendall(association_request)
        assert connection.recv(4096).startswith(ASSOCIATE_AC_PDU)
        yield connection


def get_rejection_count(reason):
    metric_name = "prostate_cad_associations_rejected_total"
    return REGISTRY.get_sample_value(metric_name, {"reason": reason}) or 0


def can_echo(gateway, **options):
    with gateway.open_association(**options) as association:
        return association.is_established and association.send_c_echo().Status == 0


def test_listener_rejects_and_counts_calling_ae_outside_allowlist(tmp_path):
    initial_count = get_rejection_count("caller_not_allowed")
    with LocalGateway(tmp_path, allowed_callers="PACS@127.0.0.0/8,REMOTE@10.0.0.5") as gateway:
        assert can_echo(gateway, ae_title="PACS")
        for ae_title in ("OTHER", "REMOTE"):
            with gateway.open_association(ae_title) as association:
                assert association.is_rejected

    assert get_rejection_count("caller_not_allowed") == initial_count + 2


@pytest.mark.parametrize(
    ("entry", "ae_title", "address", "is_allowed"),
    [
        ("PACS@10.0.1.0/24", "PACS", "10.0.1.200", True),
        ("PACS@10.0.1.0/24", "PACS", "10.0.2.1", False),
        ("PACS@10.0.1.0/24", "pacs", "10.0.1.1", False),
        ("PACS@10.0.1.7", "PACS", "::ffff:10.0.1.7", True),
        ("*@fd00::/64", "ANY", "fd00::9", True),
        ("*@fd00::/64", "ANY", "10.0.1.7", False),
        ("A@B C@10.0.1.7", "A@B C", "10.0.1.7", True),
    ],
)
def test_allowlist_entry_requires_matching_ae_title_and_address(entry, ae_title, address, is_allowed):
    [allowlist_entry] = build_allowlist(Settings(allowed_callers=entry))

    assert allowlist_entry.matches(ae_title, address) == is_allowed


@pytest.mark.parametrize(
    "settings",
    [
        {"host": "0.0.0.0"},
        {"host": "::"},
        {"allowed_callers": "PACS"},
        {"allowed_callers": "@10.0.0.1"},
        {"allowed_callers": "PACS@pacs.example"},
    ],
)
def test_build_allowlist_rejects_missing_or_malformed_entries(settings):
    with pytest.raises(UserError, match="PROSTATE_CAD_ALLOWED_CALLERS"):
        build_allowlist(Settings(**settings))


def test_listener_denies_access_when_allowlist_check_raises(gateway, monkeypatch):
    monkeypatch.setattr(gateway.listener, "is_allowed", lambda calling_ae: 1 / 0)

    assert not can_echo(gateway)


def test_listener_rejects_association_at_limit_unless_another_is_idle(tmp_path, association_request, monkeypatch):
    with (
        LocalGateway(tmp_path, max_associations=2) as gateway,
        open_raw_association(gateway, association_request) as idle_connection,
        open_raw_association(gateway, association_request),
    ):
        idle_connection.sendall(encode_store_command(create_image("1.2.3")) + encode_fragment(0, b"partial"))
        wait_until(gateway.list_staging_files)
        monkeypatch.setattr(server, "IDLE_THRESHOLD_S", 3600)
        with gateway.open_association() as association:
            assert association.is_rejected
            assert association.acceptor.primitive.reason_str == "Local limit exceeded"

        monkeypatch.setattr(server, "IDLE_THRESHOLD_S", 0)
        assert can_echo(gateway)
        assert read_until_eof(idle_connection) == b""


def test_association_limit_ignores_connections_without_complete_request(tmp_path, association_request):
    with LocalGateway(tmp_path, max_associations=1) as gateway, ExitStack() as stack:
        for prefix_length in range(20):
            stack.enter_context(open_connection(gateway)).sendall(association_request[:prefix_length])

        assert can_echo(gateway)


def test_listener_closes_idle_and_stalled_connections(tmp_path, association_request):
    with LocalGateway(tmp_path, idle_seconds=1) as gateway, ExitStack() as stack:
        prefixes = [
            b"",
            association_request[:20],
            association_request,
            association_request + encode_fragment(0, bytes(100))[:50],
        ]
        connections = [stack.enter_context(open_connection(gateway)) for _ in prefixes]
        for connection, prefix in zip(connections, prefixes, strict=True):
            connection.sendall(prefix)

        for connection in connections:
            assert DATA_PDU not in read_until_eof(connection)[:1]


def test_listener_aborts_on_http_request(gateway):
    with open_connection(gateway) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")

        assert read_until_eof(connection).startswith(ABORT_PDU)


def test_listener_closes_connection_on_oversized_pdu_length(gateway, association_request, caplog):
    with open_raw_association(gateway, association_request) as connection:
        connection.sendall(struct.pack(">cxL", DATA_PDU, 2**32 - 1))

        assert read_until_eof(connection) == b""
    assert "a PDU of 4294967295 bytes" in caplog.text


def test_listener_keeps_acknowledged_instances_after_disconnect_mid_instance(gateway, association_request, uid):
    complete_image, truncated_image = create_image(uid, 1), create_image(uid, 2, matrix_size=256)
    with open_raw_association(gateway, association_request) as connection:
        connection.sendall(
            encode_store_command(complete_image)
            + encode_fragment(LAST_FRAGMENT_BIT, encode(complete_image, False, True))
        )
        assert connection.recv(4096).startswith(DATA_PDU)
        connection.sendall(
            encode_store_command(truncated_image) + encode_fragment(0, encode(truncated_image, False, True)[:-100])
        )
        wait_until(lambda: any(path.stat().st_size for path in gateway.list_staging_files()))

    wait_until(lambda: not gateway.list_staging_files())
    assert gateway.get_study(uid)["instance_count"] == 1


@given(
    st.lists(
        st.builds(encode_fragment, st.integers(0, 3), st.binary(max_size=40), st.sampled_from([1, 1, 3]))
        | st.just(encode_store_command(create_image("1.2.3")))
        | st.binary(max_size=12),
        max_size=5,
    )
)
def test_listener_closes_connection_and_leaves_no_file_for_arbitrary_fragments(gateway, association_request, chunks):
    with open_raw_association(gateway, association_request) as connection:
        connection.sendall(b"".join(chunks))
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        read_until_eof(connection)

    wait_until(lambda: not gateway.list_staging_files())
    assert gateway.http.get("/studies/1.2.3").status_code == 404


def test_shutdown_waits_for_open_association(tmp_path, uid, monkeypatch):
    monkeypatch.setattr(server, "IDLE_THRESHOLD_S", 3600)
    with LocalGateway(tmp_path, drain_seconds=3600) as gateway:
        with gateway.open_association() as association:
            drain_thread = threading.Thread(target=gateway.listener.__exit__)
            drain_thread.start()
            wait_until(lambda: gateway.listener.socket.fileno() < 0)

            assert association.send_c_store(create_image(uid)).Status == 0
            assert drain_thread.is_alive()
        drain_thread.join()


def test_tls_requires_trusted_certificate_and_tolerates_stalled_handshake(tmp_path, certificate, uid):
    cert_path, key_path = certificate
    anonymous_context = ssl.create_default_context(cafile=cert_path)
    trusted_context = ssl.create_default_context(cafile=cert_path)
    trusted_context.load_cert_chain(cert_path, key_path)
    settings = {"dicom_tls_cert": cert_path, "dicom_tls_key": key_path, "dicom_tls_ca": cert_path}

    with LocalGateway(tmp_path, **settings) as gateway, open_connection(gateway):
        with gateway.open_association(tls_args=(trusted_context, "127.0.0.1")) as association:
            assert association.send_c_store(create_image(uid, matrix_size=600)).Status == 0
        assert not can_echo(gateway, tls_args=(anonymous_context, "127.0.0.1"))
        assert not can_echo(gateway)
