"""The FastAPI application."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from quantrt import __version__
from service.context import Context
from service.failures import handle_failures
from service.guard import Guard
from service.page import add_pages
from service.picture_routes import add_picture_routes
from service.status_routes import probe_routes, status_routes
from service.stopping import Farewell
from service.stream_route import stream_route
from service.tracing import Tracing
from service.v2.infer import add_infer_routes
from service.v2.metadata import metadata_routes
from service.v2.repository import repository_routes

_SHOWN_HEADERS = (
    "Inference-Header-Content-Length",
    "Quantrt-Backend",
    "Quantrt-Model",
    "Quantrt-Model-Version",
    "Retry-After",
    "Server-Timing",
    "X-Request-Id",
)


def create_app(context: Context) -> FastAPI:
    app = FastAPI(
        title="quantrt",
        summary="Images in, boxes and masks out.",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        # Newer FastAPI exports OpenTelemetry when the environment says so; older ones ignore this.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # The busy routes go first and straight on the app, where they are found soonest.
    add_picture_routes(app, context)
    add_infer_routes(app, context)
    for routes in (stream_route, status_routes, metadata_routes, repository_routes, probe_routes):
        app.include_router(routes(context))
    add_pages(app)
    # From the inside out: a refusal by the guard is a failure, and has the headers of the outer two.
    app.add_middleware(Guard, settings=context.settings)
    handle_failures(app, context)
    if origins := context.settings.cors_origins:
        allowed = {"allow_origins": origins, "allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, expose_headers=_SHOWN_HEADERS, **allowed)  # type: ignore[arg-type]
    app.add_middleware(Tracing, access_log=context.settings.access_log)
    if context.settings.stop_delay:
        app.add_middleware(Farewell, stopping=context.stopping)
    if context.settings.api_key:
        _describe_key(app)
    return app


def _describe_key(app: FastAPI) -> None:
    """Gives `/docs` its Authorize button."""
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]
    app.openapi = lambda: schema  # type: ignore[method-assign]
