"""The page at `/` and the API viewer at `/docs`. Neither loads anything from another host."""

from pathlib import Path

import fastapi_offline
from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles

_STATIC = Path(__file__).parents[1] / "static"
_SWAGGER_UI = Path(fastapi_offline.__file__).parent / "static"
_POLICY = "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; frame-ancestors 'none'"


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return _html("index.html", _POLICY)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return _html("docs.html", f"{_POLICY}; style-src 'self' 'unsafe-inline'")

    app.mount("/static/swagger", StaticFiles(directory=_SWAGGER_UI))
    app.mount("/static", StaticFiles(directory=_STATIC))


def _html(name: str, policy: str) -> Response:
    headers = {"Content-Security-Policy": policy}
    return Response((_STATIC / name).read_bytes(), headers=headers, media_type="text/html")
