import pytest

from app.api.auth import COOKIE_NAME
from prostate_cad.service.access import tokens
from tests.support.service import ADMIN_TOKEN


def test_sign_in_redirects_to_requested_page(anonymous_client):
    form_response = anonymous_client.get("/studies?status=failed", follow_redirects=True)
    assert form_response.url.path == "/sign-in"

    response = anonymous_client.post(form_response.url, data={"token": f" {ADMIN_TOKEN}\n"}, follow_redirects=True)

    assert (response.status_code, response.url.raw_path) == (200, b"/studies?status=failed")


@pytest.mark.parametrize("redirect_target", ["//a.invalid", "/\\a.invalid", "https://a.invalid", "/\t/a"])
def test_sign_in_ignores_external_redirect_target(anonymous_client, redirect_target):
    response = anonymous_client.post("/sign-in", params={"then": redirect_target}, data={"token": ADMIN_TOKEN})

    assert response.headers["location"] == "/"


@pytest.mark.parametrize(("origin", "is_secure"), [("http://cad", False), ("https://cad", True)])
def test_sign_in_sets_cookie_security_attributes(anonymous_client, origin, is_secure):
    response = anonymous_client.post("/sign-in", data={"token": ADMIN_TOKEN}, headers={"Origin": origin})

    attributes = set(response.headers["set-cookie"].split("; "))
    assert {"HttpOnly", "SameSite=lax"} <= attributes
    assert ("Secure" in attributes) == is_secure


@pytest.mark.parametrize("token", ["", "mistyped"])
def test_sign_in_returns_401_with_message_for_invalid_token(anonymous_client, token):
    response = anonymous_client.post("/sign-in", data={"token": token})

    assert response.status_code == 401
    assert "token is invalid" in response.text
    assert COOKIE_NAME not in anonymous_client.cookies


@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_sign_in_and_sign_out_return_403_for_cross_site_request(anonymous_client, method):
    cross_site_headers = {"Sec-Fetch-Site": "cross-site"}

    response = anonymous_client.request(method, "/sign-in", data={"token": ADMIN_TOKEN}, headers=cross_site_headers)

    assert response.status_code == 403
    assert "set-cookie" not in response.headers


def test_sign_in_link_is_valid_for_one_browser_only(anonymous_client, dashboard_data):
    link = f"/sign-in?link={dashboard_data.run_command(tokens.create_link_token)}"

    for _ in range(2):
        assert anonymous_client.get(link, follow_redirects=True).url.path == "/"
    anonymous_client.cookies.clear()

    assert "The link has already been used" in anonymous_client.get(link).text
    assert anonymous_client.get("/").headers["location"] == "/sign-in"
