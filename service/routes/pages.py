"""The page at `/` and the API viewer at `/docs`. Neither loads anything from another host."""

import asyncio
from functools import partial
from pathlib import Path

import cv2
import fastapi_offline
import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from quantrt.demo.scenes import make_scene
from quantrt.errors import InputError
from quantrt.vision.draw import to_jpeg
from quantrt.vision.images import decode_scaled
from service.context import ServerContext
from service.errors import Cause, RequestError
from service.http.uploads import extract_images
from service.models.served import SAMPLE_PATH

_STATIC = Path(__file__).parents[1] / "static"
_SWAGGER_UI = Path(fastapi_offline.__file__).parent / "static"
_POLICY = "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; frame-ancestors 'none'"
_PREVIEW_SIDE, _MAX_PREVIEWS = 2048, 4


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return _html("index.html", _POLICY)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return _html("docs.html", f"{_POLICY}; style-src 'self' 'unsafe-inline'")

    app.mount("/static/swagger", StaticFiles(directory=_SWAGGER_UI))
    app.mount("/static", StaticFiles(directory=_STATIC))


def add_page_images(app: FastAPI, context: ServerContext) -> None:
    """Add the routes that give the page its images. They are no part of the API."""
    previews = asyncio.Semaphore(_MAX_PREVIEWS)  # They share the workers, but no model's queue limits them.

    @app.get(SAMPLE_PATH, include_in_schema=False)
    def sample() -> Response:
        return Response(to_jpeg(make_scene(np.random.default_rng()).rgb), media_type="image/jpeg")

    @app.post("/v1/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        async with context.bodies.read(request) as body:
            if previews.locked():
                raise RequestError(Cause.QUEUE_FULL, "The server is busy with other images. Try again.")
            content_type, max_pixels = request.headers.get("content-type", ""), context.settings.max_pixels
            async with previews:
                jpeg = await context.in_pool(partial(_preview, body, content_type, max_pixels))
        return Response(jpeg, media_type="image/jpeg")


def _preview(body: bytes, content_type: str, max_pixels: int) -> bytes:
    """Return the image as a model sees it, as a JPEG that any browser shows."""
    if isinstance(image := extract_images(body, content_type), list):
        raise InputError("Send one image in each request.")
    rgb = decode_scaled(image, max_pixels)[0]
    if (longest := max(rgb.shape)) > _PREVIEW_SIDE:
        size_wh = [max(1, side * _PREVIEW_SIDE // longest) for side in rgb.shape[1::-1]]
        rgb = cv2.resize(rgb, size_wh, interpolation=cv2.INTER_AREA)
    return to_jpeg(rgb)


def _html(name: str, policy: str) -> Response:
    headers = {"Content-Security-Policy": policy}
    return Response((_STATIC / name).read_bytes(), headers=headers, media_type="text/html")
