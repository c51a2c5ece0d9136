"""The upload route, POST /studies."""

import socket
import struct
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.service.ingestion import service
from tests.support.gateway import LocalGateway
from tests.support.images import create_image_bytes, create_uid, create_zip
from tests.support.servers import read_until_eof, wait_until
from tests.support.service import ADMIN_TOKEN

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=boundary"}


def build_form_part(content, name="files"):
    header = f'--boundary\r\nContent-Disposition: form-data; name="{name}"; filename="f"\r\n\r\n'
    return header.encode() + content + b"\r\n"


def begin_upload(gateway, content_length, body=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), timeout=120)
    request_head = (
        f"POST /api/v1/studies HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n"
        f"Content-Type: {FORM_HEADERS['Content-Type']}\r\nContent-Length: {content_length}\r\n\r\n"
    )
    connection.sendall(request_head.encode() + body)
    return connection


def test_upload_queues_every_study_in_files_and_zips(gateway, uid):
    second_study_uid = create_uid()
    archive = create_zip({"a/1": create_image_bytes(uid, 2), "b/1": create_image_bytes(second_study_uid)})

    response = gateway.upload_files(create_image_bytes(uid, 1), archive)

    assert response.status_code == 202
    assert response.json() == {
        "studies": [
            {"study_instance_uid": uid, "status": "queued", "instance_count": 2},
            {"study_instance_uid": second_study_uid, "status": "queued", "instance_count": 1},
        ],
        "skipped": [],
        "warnings": [],
    }


def test_upload_stores_valid_files_and_reports_reason_per_skipped_file(gateway, uid):
    mixed_zip = create_zip(
        {"notes.txt": b"not DICOM", "nested.zip": create_zip({"a": b"b"}), "2": create_image_bytes(uid, 2)}
    )

    response_body = gateway.upload_files(
        ("notes.txt", b"not DICOM"),
        ("truncated.dcm", create_image_bytes(uid, 9)[:-10]),
        ("empty.zip", create_zip({})),
        ("valid.dcm", create_image_bytes(uid, 1)),
        ("truncated.zip", mixed_zip[:-30]),
        ("mixed.zip", mixed_zip),
    ).json()

    expected_reasons = {
        "notes.txt": "not a DICOM file",
        "truncated.dcm": "truncated",
        "empty.zip": "empty",
        "truncated.zip": "damaged",
        "mixed.zip/notes.txt": "not a DICOM file",
        "mixed.zip/nested.zip": "archive inside an archive",
    }
    assert [skipped_file["name"] for skipped_file in response_body["skipped"]] == list(expected_reasons)
    for skipped_file in response_body["skipped"]:
        assert expected_reasons[skipped_file["name"]] in skipped_file["reason"]
    assert response_body["studies"][0]["instance_count"] == 2
    assert gateway.list_staging_files() == []


def test_upload_never_uses_file_name_or_uid_in_paths(tmp_path, uid):
    names = ["../../marker", f"{tmp_path}/marker", "..\\marker"]
    archive = create_zip({name: create_image_bytes(uid, number) for number, name in enumerate(names)})
    path_traversal_image = create_image_bytes(uid, 7).replace(uid.encode(), b"../marker".ljust(len(uid), b"r"))

    with LocalGateway(tmp_path) as gateway:
        response_body = gateway.upload_files(
            archive, (names[0], create_image_bytes(uid, 5)), path_traversal_image
        ).json()

    assert response_body["studies"][0]["instance_count"] == 4
    assert "not a valid UID" in response_body["skipped"][0]["reason"]
    assert not [path for path in tmp_path.rglob("*") if "marker" in path.name or uid in path.name]


def test_upload_stores_psa_with_study(gateway, uid):
    gateway.upload_files(create_image_bytes(uid), psa_ng_ml="6.5")

    assert gateway.get_study(uid)["psa_ng_ml"] == 6.5


def test_upload_ignores_psa_with_warning_for_multiple_studies(gateway, uid):
    response_body = gateway.upload_files(
        create_image_bytes(uid), create_image_bytes(create_uid()), psa_ng_ml="6.5"
    ).json()

    assert "2 studies" in response_body["warnings"][0]
    assert gateway.get_study(uid)["psa_ng_ml"] is None


@pytest.mark.parametrize("psa_field", ["high", "6,5", "-1", "nan", "inf", "1" * 500, ["1", "2"]])
def test_upload_returns_422_and_stores_nothing_for_invalid_psa(gateway, uid, psa_field):
    assert gateway.upload_files(create_image_bytes(uid), psa_ng_ml=psa_field).status_code == 422
    assert gateway.http.get(f"/studies/{uid}").status_code == 404


@pytest.mark.parametrize(
    ("headers", "body", "expected_status", "expected_detail"),
    [
        ({"Content-Type": "application/zip"}, b"PK", 415, "multipart/form-data"),
        (FORM_HEADERS, b"--boundary--\r\n", 422, "no file"),
        (FORM_HEADERS, build_form_part(b"", name="file") + b"--boundary--", 422, "named files"),
        (FORM_HEADERS, build_form_part(create_image_bytes("1.2.3")), 400, "ends before"),
        (FORM_HEADERS, b"--boundary\r\nno colon\r\n\r\n", 400, "malformed"),
    ],
    ids=["wrong_media_type", "no_file", "unknown_field", "truncated", "malformed"],
)
def test_upload_rejects_invalid_form_with_reason(gateway, headers, body, expected_status, expected_detail):
    response = gateway.http.post("/studies", headers=headers, content=body)

    assert response.status_code == expected_status
    assert expected_detail in response.json()["detail"]
    assert gateway.list_staging_files() == []


def test_upload_leaves_no_files_after_client_disconnect(gateway, uid):
    with begin_upload(gateway, 10**7, build_form_part(create_image_bytes(uid)) + build_form_part(bytes(2**21))):
        wait_until(gateway.list_staging_files)

    wait_until(lambda: not gateway.list_staging_files())
    assert gateway.http.get(f"/studies/{uid}").status_code == 404


def test_gateway_closes_stalled_and_idle_connections(tmp_path):
    with LocalGateway(tmp_path, idle_seconds=1) as gateway:
        address = ("127.0.0.1", urlsplit(gateway.url).port)
        with begin_upload(gateway, 1000) as stalled_connection, socket.create_connection(address) as idle_connection:
            assert read_until_eof(stalled_connection)[:12] in (b"HTTP/1.1 408", b"")
            assert idle_connection.recv(4096) == b""


def test_upload_returns_413_before_body_for_oversized_content_length(gateway):
    with begin_upload(gateway, 9 * 2**30) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_upload_limit_applies_to_chunked_body_and_uncompressed_zip_size(tmp_path):
    with LocalGateway(tmp_path, max_upload_bytes=2**20) as gateway:
        chunks = iter([build_form_part(bytes(2**21)), b"--boundary--"])
        for response in (
            gateway.http.post("/studies", headers=FORM_HEADERS, content=chunks),
            gateway.upload_files(create_zip({"zeros": bytes(2**21)})),
        ):
            assert response.status_code == 413
            assert "limit of 1 MiB" in response.json()["detail"]
        assert gateway.list_staging_files() == []


def test_upload_skips_oversized_image_and_reports_limit(gateway, uid):
    [skipped_file] = gateway.upload_files(create_image_bytes(uid, Rows=65535, Columns=65535)).json()["skipped"]

    assert "limit of 512,000,000" in skipped_file["reason"]


def test_upload_skips_zip_entry_larger_than_declared_size(gateway):
    packed_size = struct.pack("<L", 2**24)
    understated_zip = create_zip({"zeros": bytes(2**24)}).replace(packed_size, struct.pack("<L", 100))

    [skipped_file] = gateway.upload_files(understated_zip).json()["skipped"]

    assert "damaged" in skipped_file["reason"]


def test_upload_returns_507_for_insufficient_free_space(gateway, uid, monkeypatch):
    monkeypatch.setattr(service, "get_free_bytes", lambda directory: 2**20)
    large_image = create_image_bytes(uid, matrix_size=1000)

    for file_content in (large_image, create_zip({"compressible.dcm": large_image})):
        assert gateway.upload_files(file_content).status_code == 507

    assert gateway.http.get(f"/studies/{uid}").status_code == 404
    assert gateway.list_staging_files() == []


@st.composite
def mutate_bytes(draw, original_bytes):
    content = bytearray(original_bytes)
    for byte_index in draw(st.lists(st.integers(0, len(content) - 1), max_size=4)):
        content[byte_index] = draw(st.sampled_from([0, 1, 0x2F, 0x5C, 0x7F, 0xFE, 0xFF]))
    return bytes(content[: draw(st.none() | st.integers(0, len(content)))])


@given(
    st.lists(
        mutate_bytes(create_image_bytes("1.2.4")) | mutate_bytes(create_zip({"a": create_image_bytes("1.2.4")})),
        min_size=1,
        max_size=8,
    )
)
def test_upload_stores_or_skips_every_corrupt_file(gateway, files):
    response = gateway.upload_files(*files)

    assert response.status_code in (202, 413, 507)
    if response.status_code == 202:
        assert response.json()["studies"] or len(response.json()["skipped"]) >= len(files)
    assert gateway.list_staging_files() == []
