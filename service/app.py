"""The FastAPI application."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from quantrt import __version__
from service.context import ServerContext
from service.http.middleware import AccessControl, CloseWhenStopping, RequestLogging
from service.http.replies import add_error_handlers
from service.routes.deepstack import add_deepstack_route
from service.routes.images import add_image_routes
from service.routes.kserve.infer import add_infer_routes
from service.routes.kserve.metadata import metadata_routes
from service.routes.kserve.repository import repository_routes
from service.routes.pages import add_page_images, add_pages
from service.routes.status import probe_routes, status_routes
from service.routes.stream import stream_route

_SHOWN_HEADERS = (
    "Inference-Header-Content-Length",
    "Quantrt-Backend",
    "Quantrt-Model",
    "Quantrt-Model-Version",
    "Retry-After",
    "Server-Timing",
    "X-Request-Id",
)


def create_app(context: ServerContext) -> FastAPI:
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
    add_image_routes(app, context)
    add_infer_routes(app, context)
    add_deepstack_route(app, context)
    for routes in (stream_route, status_routes, metadata_routes, repository_routes, probe_routes):
        app.include_router(routes(context))
    add_pages(app)
    add_page_images(app, context)
    # From the inside out: an access error gets the usual JSON body, and the CORS and request id headers.
    app.add_middleware(AccessControl, settings=context.settings)
    add_error_handlers(app, context)
    if origins := context.settings.cors_origins:
        allowed = {"allow_origins": origins, "allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, expose_headers=_SHOWN_HEADERS, **allowed)  # type: ignore[arg-type]
    app.add_middleware(RequestLogging, access_log=context.settings.access_log)
    if context.settings.stop_delay:
        app.add_middleware(CloseWhenStopping, stopping=context.stopping)
    if context.settings.api_key:
        _describe_key(app)
    return app


def _describe_key(app: FastAPI) -> None:
    """Add the Authorize button to `/docs`."""
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]
    app.openapi = lambda: schema  # type: ignore[method-assign]
