"""Sign-in and sign-out routes, which set and delete the token cookie."""

import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse

from app.api.auth import COOKIE_NAME, require_same_origin, verify_token
from app.context import AppContext, AppContextDep
from app.dashboard.templating import render_page
from prostate_cad.service.access import tokens

router = APIRouter(prefix="/sign-in")

# Browsers interpret both //host and /\host as another origin.
_LOCAL_PATH_PATTERN = re.compile(r"/(?![/\\])[!-~]*")
_INVALID_LINK_MESSAGE = "The link has already been used or is more than an hour old. Sign in with a token."
_INVALID_TOKEN_MESSAGE = "The token is invalid. It may be mistyped, expired or revoked."


@router.get("")
def show_sign_in(request: Request, context: AppContextDep, link: str | None = None) -> Response:
    if link is None:
        return render_page(request, "sign_in.html", None, error_message=None)
    with context.database.write() as session:
        token = tokens.redeem_link_token(session, link)
    # A browser that prefetches the link requests it twice, so fall back to the cookie.
    token = token or request.cookies.get(COOKIE_NAME, "")
    return _start_session(request, context, token, _INVALID_LINK_MESSAGE)


@router.post("", dependencies=[Depends(require_same_origin)])
def sign_in(request: Request, context: AppContextDep, token: Annotated[str, Form()] = "") -> Response:
    return _start_session(request, context, token.strip(), _INVALID_TOKEN_MESSAGE)


@router.delete("", dependencies=[Depends(require_same_origin)], status_code=HTTPStatus.NO_CONTENT)
def sign_out(response: Response) -> None:
    response.delete_cookie(COOKIE_NAME)


def _start_session(request: Request, context: AppContext, token: str, error_message: str) -> Response:
    """Set the cookie and redirect, or show `error_message` if `token` is invalid."""
    if not verify_token(context, token):
        page = render_page(request, "sign_in.html", None, HTTPStatus.UNAUTHORIZED, error_message=error_message)
        page.headers["WWW-Authenticate"] = "Bearer"
        return page
    redirect_path = request.query_params.get("then", "")
    response = RedirectResponse(
        redirect_path if _LOCAL_PATH_PATTERN.fullmatch(redirect_path) else "/", HTTPStatus.SEE_OTHER
    )
    # Behind a TLS-terminating proxy, only the Origin header indicates HTTPS.
    is_secure = request.url.scheme == "https" or request.headers.get("origin", "")[:6] == "https:"
    # SameSite=Lax allows links from a reporting system to open a study. No GET request modifies a study.
    response.set_cookie(COOKIE_NAME, token, httponly=True, samesite="lax", secure=is_secure)
    return response
