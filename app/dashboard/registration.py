"""Registration of the dashboard's routes, static files and HTML error handler."""

from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from app.api import error_handlers
from app.api.auth import NotAuthenticatedError
from app.dashboard import pages, sign_in, viewer
from app.dashboard.templating import render_page


def register_dashboard(app: FastAPI) -> None:
    """Add the dashboard to `app`. Call after `error_handlers.register_error_handlers`."""
    for module in (sign_in, pages, viewer):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("app.dashboard", "static")]))
    for error_type, handler in list(app.exception_handlers.items()):
        if handler is error_handlers.handle_api_error:
            app.add_exception_handler(error_type, _handle_page_error)


async def _handle_page_error(request: Request, error: Exception) -> Response:
    path, query = request.url.path, request.url.query
    if "text/html" not in request.headers.get("accept", "") or path.startswith("/api/"):
        return await error_handlers.handle_api_error(request, error)
    if isinstance(error, NotAuthenticatedError):
        requested_url = f"{path}?{query}" if query else path
        sign_in_query = "" if requested_url == "/" else f"?{urlencode({'then': requested_url})}"
        return RedirectResponse(f"/sign-in{sign_in_query}", HTTPStatus.SEE_OTHER)
    problem = error_handlers.build_problem(error)
    return render_page(request, "error.html", None, status_code=problem.status, problem=problem)
