"""The image route of each task, such as `/detect`, for a model's newest version or a named one."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from quantrt.errors import InputError
from quantrt.vision.decoders import Decoder
from quantrt.vision.frames import YuvFrame, raw_frame
from quantrt.vision.images import ImageError, Size, stored_size
from quantrt.vision.tasks import Task
from quantrt.vision.tiles import Tiling
from service.context import ServerContext, check_queue, run_jobs, start_deadline
from service.errors import Cause, RequestError
from service.http.replies import json_reply, model_headers
from service.http.schemas import (
    ERROR_REPLIES,
    IMAGE_BODY,
    JSON,
    ImageQuery,
    media_types,
    model_paths,
    query_model,
    reply_model,
    served_tasks,
)
from service.http.uploads import curl_hint, extract_images, is_image_file
from service.models.jobs import Content, ImageJob, Upload
from service.models.served import ServedModel


class DirectRoute(APIRoute):
    """A route that appears in `/docs`, but skips FastAPI's dependency handling."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_image_routes(app: FastAPI, context: ServerContext) -> None:
    for verb, task in served_tasks().items():
        files: dict[str, Any] = {kind: {} for kind in media_types(task).values() if kind != JSON}
        for path, described in model_paths("/v1", f"/{verb}", query_model(task)):
            app.router.add_api_route(
                path,
                _endpoint(context, task),
                methods=["POST"],
                route_class_override=DirectRoute,
                name=verb,
                summary=task.summary,
                description="A parameter that is left out takes its value from the model's spec.",
                tags=["images"],
                response_model=reply_model(task),
                responses={200: {"content": files}, **ERROR_REPLIES},
                openapi_extra=IMAGE_BODY | described,
            )


def _endpoint(context: ServerContext, task: Task) -> Callable[[Request], Awaitable[Response]]:
    query_type, media_type = query_model(task), media_types(task)

    async def endpoint(request: Request) -> Response:
        target = request.path_params["name"], request.path_params.get("version")
        query = query_type.of_query(request.query_params)
        # Reject what can be rejected before the body is read.
        served = context.repository.find(*target)
        decoder_for(served, task.verb, query)
        tiling_for(served, query)
        check_queue(context, served)
        list_error = None
        if media_type[query.format] != JSON:
            list_error = f"format={query.format} gives one file. Send one image in each request."
        async with context.bodies.read(request) as body:
            content_type = request.headers.get("content-type", "")
            content, slowest = await run_images(
                context, target, task, query, body, content_type, request.receive, list_error
            )
        headers = model_headers(slowest.served, slowest.watch.timing_ms)
        if isinstance(content, dict):
            return json_reply(content, headers=headers)
        return Response(content, headers=headers, media_type=media_type[query.format])

    return endpoint


async def run_images(
    context: ServerContext,
    target: tuple[str, str | None],
    task: Task,
    query: ImageQuery,
    body: bytes,
    content_type: str,
    client_gone: Callable[[], Awaitable[object]],
    list_error: str | None,
) -> tuple[Content, ImageJob]:
    """Run the images in `body`. Return the reply's content and the slowest job.

    If `list_error` is given, a list of images is rejected with that message.
    """
    deadline = start_deadline(context, query.timeout_s)
    images: Sequence[Upload]
    if query.raw:
        images, is_list, unpacking_ms = [await _raw_frame(context, query, body)], False, 0.0
    else:
        found, unpacking_ms = await unpack_body(context, body, content_type)
        is_list, images = isinstance(found, list), found if isinstance(found, list) else [found]
    if is_list and list_error:
        raise InputError(list_error)

    sizes: list[Size | None] = [None] * len(images)
    if tiling_for(context.repository.find(*target), query).tile:
        sizes = await context.in_pool(lambda: [_size_of(image) for image in images])

    def describe_unreadable(index: int, error: Exception) -> str:
        which, image = f"Image {index + 1}: " if is_list else "", images[index]
        return f"{which}{error}{curl_hint(image, content_type) if isinstance(image, bytes) else ''}"

    def make_jobs(served: ServedModel) -> Sequence[ImageJob]:
        shared = decoder_for(served, task.verb, query), query.format, context.settings, deadline
        each_ms, tiling = unpacking_ms / len(images), tiling_for(served, query)
        return [
            ImageJob(served, image, *shared, each_ms, partial(describe_unreadable, index), tiling, size_hw)
            for index, (image, size_hw) in enumerate(zip(images, sizes, strict=True))
        ]

    jobs = await run_jobs(context, target, make_jobs, client_gone)
    results = [job.future.result() for job in jobs]
    slowest = max(jobs, key=lambda job: job.watch.timing_ms["total"])
    return {"results": results} if is_list else results[0], slowest


def _size_of(image: Upload) -> Size | None:
    if not isinstance(image, bytes):
        return image.size_hw if isinstance(image, YuvFrame) else image.shape[:2]
    with suppress(ImageError):  # The job reports it.
        return stored_size(image)
    return None


async def _raw_frame(context: ServerContext, query: ImageQuery, body: bytes) -> Upload:
    assert query.raw and query.height and query.width
    size_hw, max_pixels = (query.height, query.width), context.settings.max_pixels
    read = partial(raw_frame, body, query.raw, size_hw, query.colorspace, max_pixels)
    return await context.in_pool(read) if query.raw == "bgr" else read()  # The others are only views.


async def unpack_body(
    context: ServerContext, body: bytes, content_type: str
) -> tuple[bytes | list[bytes], float]:
    """Return the image or images in `body`, and the milliseconds that unpacking took."""
    if is_image_file(body):
        return body, 0

    def timed() -> tuple[bytes | list[bytes], float]:
        started = time.perf_counter()
        return extract_images(body, content_type), 1000 * (time.perf_counter() - started)

    return await context.in_pool(timed)


def image_verb(served: ServedModel) -> str:
    """Return the last part of the model's image route. Raise InputError if it takes only tensors."""
    if served.task.verb:
        return served.task.verb
    if served.model.task:
        raise InputError(
            f"'{served.name}' has the task '{served.model.task}', which has no image route. "
            "Send tensors to its /v2 route."
        )
    raise InputError(
        f"'{served.name}' has no decoder, so it takes no images. "
        "Rebuild it with --preset or --config, or send tensors to its /v2 route."
    )


def decoder_for(served: ServedModel, verb: str | None, query: ImageQuery) -> Decoder:
    """Return the model's decoder with the query's overrides. Raise InputError if `verb` is not its route."""
    if image_verb(served) != verb:
        raise InputError(f"'{served.name}' is a {served.model.task} model. Use POST {served.route}")
    pipeline, options = served.model.pipeline, query.decoder_options()
    if "classes" in options:
        try:
            options["classes"] = pipeline.class_ids(options["classes"])
        except InputError as error:
            raise RequestError(Cause.BAD_PARAMETER, f"{error} /v1/models lists them.") from error
    return pipeline.decoder(**options)


def tiling_for(served: ServedModel, query: ImageQuery) -> Tiling:
    """Return the spec's tiles and region with the query's overrides."""
    try:
        return served.model.pipeline.tiling(tile=query.tile, tile_overlap=query.tile_overlap, roi=query.roi)
    except InputError as error:
        raise RequestError(Cause.BAD_PARAMETER, str(error)) from error
