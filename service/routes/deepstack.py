"""DeepStack's object detection route, which Frigate and other video recorders call."""

import math
from typing import Any

from fastapi import FastAPI, Request, Response
from python_multipart.exceptions import FormParserError

from quantrt.console import some
from quantrt.errors import InputError
from quantrt.files import decode_text
from service.context import BodyBudget, ServerContext
from service.errors import Cause, RequestError
from service.http.middleware import DEEPSTACK_PATH, ApiKey
from service.http.replies import discard_body, json_reply, model_headers, report_error
from service.http.schemas import ERROR_REPLIES, ImageQuery, query_model, served_tasks
from service.http.uploads import find_boundary, split_form
from service.routes.images import DirectRoute, run_images

_VERB = "detect"
# Frigate copies the results into an array of 20 rows, and its detector crashes on more.
_MAX_DETECTIONS = 20
_FIELDS = {
    "image": {"type": "string", "format": "binary"},
    "min_confidence": {"type": "number", "minimum": 0, "maximum": 1},
    "api_key": {"type": "string"},
}
_FORM = {"schema": {"type": "object", "required": ["image"], "properties": _FIELDS}}


def add_deepstack_route(app: FastAPI, context: ServerContext) -> None:
    key = ApiKey(context.settings.api_key)
    # The key is inside the body here, so clients without one must not use up the other routes' budget.
    unverified_bodies = BodyBudget(context.settings)

    async def answer(request: Request) -> Response:
        verified = key.is_in(request.scope)
        async with (context.bodies if verified else unverified_bodies).read(request) as body:
            try:
                form = await context.in_pool(lambda: _form(body, request.headers.get("content-type", "")))
            except InputError:
                if verified:
                    raise
                form = {}
            if not verified and not key.matches(form.get("api_key", b"").strip()):
                fix = "Send it in the form field 'api_key', or as 'X-API-Key: KEY'."
                raise RequestError(Cause.UNAUTHORIZED, f"The API key is missing or wrong. {fix}")
            return await _detect(context, request, form)

    async def endpoint(request: Request) -> Response:
        try:
            return await answer(request)
        except Exception as error:
            failure = report_error(context, request.scope, error)
        if failure.cause is not Cause.SLOW_UPLOAD:
            await discard_body(request)
        return json_reply({"success": False, "error": str(failure)}, failure.status, failure.headers)

    app.router.add_api_route(
        DEEPSTACK_PATH,
        endpoint,
        methods=["POST"],
        route_class_override=DirectRoute,
        name="deepstack",
        summary="Detect objects, as DeepStack does",
        description="Runs the only detector, or --deepstack-model. The query parameters of /detect apply.",
        tags=["DeepStack"],
        responses=ERROR_REPLIES,
        openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": _FORM}}},
    )


async def _detect(context: ServerContext, request: Request, form: dict[str, bytes]) -> Response:
    name = request.path_params["name"] = _detector_name(context)  # The metrics count errors under it.
    if not form.get("image"):
        raise InputError("The form has no image. Send the file in the field 'image'.")
    task = served_tasks()[_VERB]
    query = _with_form(query_model(task).of_query(request.query_params), form)
    one_image = "Send one image file in the field 'image'."
    content, job = await run_images(
        context, (name, None), task, query, form["image"], "", request.receive, one_image
    )
    assert isinstance(content, dict)
    predictions = [_prediction(each) for each in content["detections"]]
    reply = {"success": True, "predictions": predictions, "duration": round(job.watch.timing_ms["total"])}
    return json_reply(reply, headers=model_headers(job.served, job.watch.timing_ms))


def _form(body: bytes, content_type: str) -> dict[str, bytes]:
    fix = "Send a multipart form with the file in the field 'image'."
    if not (boundary := find_boundary(body, content_type)):
        raise InputError(f"The body is not a form. {fix}")
    try:
        return dict(split_form(body, boundary))
    except FormParserError as error:
        raise InputError(f"The multipart body is malformed ({error}). {fix}") from error


def _with_form(query: ImageQuery, form: dict[str, bytes]) -> ImageQuery:
    if query.format != "json":
        raise RequestError(Cause.BAD_PARAMETER, "This route answers only in DeepStack's JSON. Remove format.")
    fields = {"max_detections": _MAX_DETECTIONS, **query.model_dump(exclude_unset=True)}
    if text := decode_text(form.get("min_confidence", b"")[:100], "replace").strip():
        try:
            threshold = float(text)
        except ValueError:
            threshold = math.nan
        if not 0 <= threshold <= 1:
            raise RequestError(Cause.BAD_PARAMETER, f"min_confidence must be from 0 to 1, not '{text}'.")
        fields["score_threshold"] = threshold
    return query.model_validate(fields)


def _detector_name(context: ServerContext) -> str:
    if context.settings.deepstack_model:
        return context.settings.deepstack_model
    if not context.repository.started:
        raise RequestError(Cause.UNAVAILABLE, "Models are loading. Wait for /v2/health/ready to answer 200.")
    names = sorted({each.name for each in context.repository if each.task.verb == _VERB})
    if not names:
        raise RequestError(Cause.NOT_FOUND, "No detection model is loaded. See /v1/models.")
    if len(names) > 1:
        raise InputError(f"There are several detectors: {some(names)}. Choose one with --deepstack-model.")
    return names[0]


def _prediction(detection: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = detection["box"]
    return {
        "label": detection["label"],
        "confidence": detection["score"],
        # Rounded outwards, so that no box becomes empty.
        "x_min": math.floor(left),
        "y_min": math.floor(top),
        "x_max": math.ceil(right),
        "y_max": math.ceil(bottom),
    }
