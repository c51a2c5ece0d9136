"""Authentication, authorization, auditing and protection of patient identifiers."""

import logging
import math
import re
import ssl
from datetime import timedelta

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy.exc import OperationalError

from app.api.auth import COOKIE_NAME
from prostate_cad.service.access import audit, tokens
from prostate_cad.service.queries import study_queries
from tests.support.gateway import LocalGateway
from tests.support.images import ACCESSION_NUMBER, PATIENT_ID, PATIENT_NAME, create_image_bytes
from tests.support.servers import wait_until
from tests.support.service import ADMIN_TOKEN, NO_KEEP_ALIVE

PUBLIC_PATHS = {"/healthz", "/readyz", "/sign-in", "/static"}
UPLOAD_ROUTES = {
    ("POST", "/api/v1/studies"),
    ("POST", "/api/v1/dicomweb/studies"),
    ("POST", "/api/v1/dicomweb/studies/1"),
    ("PUT", "/api/v1/studies/1/psa"),
}


def list_routes(gateway):
    """Return (method, path) for every route, with 1 substituted for each path parameter."""
    routes = [
        (method, re.sub(r"{[^}]*}", "1", route.path))
        for route in iter_route_contexts(gateway.app.routes)
        for method in route.methods or ["GET"]
    ]
    assert len(routes) > 20
    return routes


def get_status_by_route(gateway, headers):
    with httpx.Client(
        base_url=gateway.url, headers=headers, trust_env=False, timeout=120, limits=NO_KEEP_ALIVE
    ) as client:
        return {route: client.request(*route).status_code for route in list_routes(gateway)}


@pytest.mark.parametrize(
    "authorization_header", [None, "Bearer wrong", f"Basic {ADMIN_TOKEN}", "Bearer", b"Bearer \xe9"]
)
def test_non_public_routes_return_401_without_valid_token(gateway, authorization_header):
    status_by_route = get_status_by_route(
        gateway, {"Authorization": authorization_header} if authorization_header else {}
    )

    assert {path for (_, path), status in status_by_route.items() if status != 401} == PUBLIC_PATHS


def test_read_token_gets_403_on_mutating_and_admin_routes(gateway):
    status_by_route = get_status_by_route(gateway, gateway.create_auth_headers("read"))

    protected_routes = {route for route in status_by_route if route[1] not in PUBLIC_PATHS}
    forbidden_routes = {route for route in protected_routes if status_by_route[route] == 403}
    mutating_routes = {(method, path) for method, path in protected_routes if method != "GET"}
    assert forbidden_routes == mutating_routes | {("GET", path) for path in ("/api/v1/audit", "/audit", "/upload")}


def test_upload_token_is_limited_to_upload_routes(gateway):
    status_by_route = get_status_by_route(gateway, gateway.create_auth_headers("upload"))

    allowed_routes = {route for route, status in status_by_route.items() if status != 403}
    assert {route for route in allowed_routes if route[1].startswith("/api/")} == UPLOAD_ROUTES


def test_401_response_is_problem_document_with_bearer_challenge(gateway):
    response = gateway.http.get("/studies", headers={"Authorization": ""})

    assert response.headers["www-authenticate"] == "Bearer"
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json().keys() == {"type", "title", "status", "detail"}
    assert response.json()["status"] == 401


def test_expired_token_returns_401(gateway):
    with gateway.database.write() as session:
        secret = tokens.create_token(session, "expired", "admin", lifetime=timedelta(0))

    assert gateway.http.get("/jobs", headers={"Authorization": f"Bearer {secret}"}).status_code == 401


def test_link_token_is_not_bearer_token_and_is_redeemable_once(gateway):
    with gateway.database.write() as session:
        link_token = tokens.create_link_token(session)
        assert tokens.find_token(session, link_token) is None

        session_token = tokens.redeem_link_token(session, link_token)

        assert tokens.find_token(session, session_token).role == "admin"
        assert tokens.redeem_link_token(session, link_token) is None
        assert tokens.redeem_link_token(session, session_token) is None


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, 404),
        ({"Origin": "http://cad.example", "Host": "cad.example"}, 404),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://cad.example:81", "Host": "cad.example"}, 403),
        ({"Origin": "null"}, 403),
        ({}, 403),
    ],
)
def test_cookie_authorizes_mutation_only_from_same_origin(gateway, headers, expected_status):
    cookie_headers = {"Authorization": "", "Cookie": f"{COOKIE_NAME}={ADMIN_TOKEN}"}

    assert gateway.http.delete("/studies/1.2", headers=cookie_headers | headers).status_code == expected_status


def test_oversized_non_upload_body_returns_413_before_authentication(gateway):
    response = gateway.http.put("/studies/1/psa", headers={"Authorization": ""}, json=" " * 2**17)

    assert response.status_code == 413


def test_audit_log_retains_actors_and_actions_after_study_deletion(gateway, uid, monkeypatch):
    monkeypatch.setattr(audit, "READ_DEDUPLICATION_WINDOW_S", math.inf)
    with gateway.database.write() as session:
        reporting_headers = {"Authorization": f"Bearer {tokens.create_token(session, 'reporting', 'read')}"}
    gateway.upload_files(create_image_bytes(uid))
    for _ in range(2):
        gateway.http.get(f"/studies/{uid}", headers=reporting_headers)
    gateway.http.delete(f"/studies/{uid}", headers=reporting_headers)
    gateway.http.put(f"/studies/{uid}/psa", json={"psa_ng_ml": 4})
    gateway.http.delete(f"/studies/{uid}")

    entries = gateway.http.get("/audit", params={"study_instance_uid": uid}).json()["items"]

    admin_name = "PROSTATE_CAD_ADMIN_TOKEN"
    assert [(entry["actor"], entry["action"]) for entry in reversed(entries)] == [
        (admin_name, "send"),
        ("reporting", "read_study"),
        (admin_name, "set_psa"),
        (admin_name, "delete"),
    ]


def test_access_log_contains_route_patterns_and_no_patient_identifiers(gateway, uid, caplog):
    caplog.set_level(logging.DEBUG, "app")

    gateway.upload_files((f"{PATIENT_NAME}.dcm", create_image_bytes(uid)))
    gateway.http.get("/studies", params={"patient_id": PATIENT_ID, "accession": ACCESSION_NUMBER})
    gateway.http.get(f"/{PATIENT_ID}")
    gateway.http.get(f"/studies/{uid}/result")
    gateway.http.get("/jobs")

    wait_until(lambda: "/jobs 200" in caplog.text)  # Requests are logged after the response.
    wait_until(lambda: "/studies/{study_instance_uid}/result 409" in caplog.text)
    for sensitive_value in (PATIENT_NAME, PATIENT_ID, ACCESSION_NUMBER, uid, ADMIN_TOKEN):
        assert sensitive_value not in caplog.text


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(KeyError("internal text"), 500), (OperationalError("", None, OSError("internal text")), 503)],
)
def test_error_response_omits_internal_error_message(gateway, monkeypatch, error, expected_status):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(study_queries, "get_study_detail", raise_error)

    response = gateway.http.get("/studies/1.2")

    assert response.status_code == response.json()["status"] == expected_status
    assert "internal text" not in response.text


def test_api_requires_tls_when_certificate_is_configured(tmp_path, certificate):
    certificate_path, key_path = certificate
    ssl_context = ssl.create_default_context(cafile=certificate_path)
    with LocalGateway(tmp_path, verify=ssl_context, tls_cert=certificate_path, tls_key=key_path) as gateway:
        assert gateway.url.startswith("https://")
        assert gateway.http.get("/studies").status_code == 200
        with pytest.raises(httpx.TransportError):
            gateway.http.get(gateway.url.replace("https", "http") + "/healthz")
