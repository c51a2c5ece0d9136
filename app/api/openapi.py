"""The OpenAPI schema and a self-hosted Swagger UI."""

from importlib.resources import files
from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

from app.api import error_handlers
from app.api.auth import authenticate_request

router = APIRouter(dependencies=[Depends(authenticate_request)], include_in_schema=False)

# Swagger UI requires an inline script. This is safe because the page has no user-supplied content.
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'"


@router.get("/openapi.json")
def get_openapi_schema(request: Request) -> JSONResponse:
    return JSONResponse(build_openapi_schema(request.app))


@router.get("/docs")
def get_docs_page() -> HTMLResponse:
    page = get_swagger_ui_html(
        openapi_url="/openapi.json",
        title="prostate-cad API",
        swagger_js_url="/docs/swagger-ui-bundle.js",
        swagger_css_url="/docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )
    page.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    return page


@router.get("/docs/{name}")
def get_docs_asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> FileResponse:
    path = files("fastapi_offline") / "static" / name
    return FileResponse(str(path), headers={"Cache-Control": "private, max-age=3600"})


def build_openapi_schema(app: FastAPI) -> dict[str, Any]:
    schema = app.openapi()
    schema["components"]["schemas"]["Problem"] = error_handlers.Problem.model_json_schema()
    return schema
