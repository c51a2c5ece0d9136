"""The FastAPI application factory."""

from fastapi import FastAPI

from app.api import administration, deliveries, error_handlers, health, jobs, openapi, results, stow, studies, uploads
from app.api.middleware import RequestLimitsMiddleware
from app.context import AppContext
from app.dashboard.registration import register_dashboard
from prostate_cad import NOTICE, __version__

API_ROOT = "/api/v1"


def create_app(context: AppContext) -> FastAPI:
    app = FastAPI(
        title="prostate-cad",
        version=__version__,
        description=f"Computer-aided detection of prostate cancer in MRI. {NOTICE}",
        openapi_url=None,  # The built-in route has no authentication; see `app.api.openapi`.
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context
    for route_module in (uploads, stow, studies, results, jobs, deliveries, administration):
        app.include_router(route_module.router, prefix=API_ROOT, responses=error_handlers.ERROR_RESPONSES)
    app.include_router(health.router)
    app.include_router(openapi.router)
    app.add_middleware(RequestLimitsMiddleware, idle_timeout_s=context.settings.idle_seconds)
    error_handlers.register_error_handlers(app)
    register_dashboard(app)
    return app
