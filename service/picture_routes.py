"""`/detect` and `/segment`, for a model's newest version or for one that is named."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response

from quantrt.errors import InputError
from service.context import Context
from service.dispatch import check_room, dispatch, issue_ticket
from service.jobs import Answer
from service.pictures import Order
from service.replies import model_reply
from service.routing import DirectRoute
from service.schemas import ERROR_REPLIES, PICTURE_BODY, model_paths
from service.tasks import TASKS, Task
from service.uploads import Upload, is_bare_picture, unpack

_JSON_FORMATS = ("json", "polygons")


def add_picture_routes(app: FastAPI, context: Context) -> None:
    by_verb: dict[str, Task] = {}
    for task in TASKS.values():
        if by_verb.setdefault(task.verb, task) is not task:
            continue
        for path, described in model_paths("/v1", f"/{task.verb}", task.parameters):
            app.router.add_api_route(
                path,
                _endpoint(context, task),
                methods=["POST"],
                route_class_override=DirectRoute,
                name=task.verb,
                summary=task.summary,
                description="A parameter that is left out takes its value from the model's spec.",
                tags=["pictures"],
                response_model=task.reply,
                responses={200: {"content": {kind: {} for kind in task.media_types}}, **ERROR_REPLIES},
                openapi_extra=PICTURE_BODY | described,
            )


def _endpoint(context: Context, task: Task) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return await _answer(context, task, request)

    return endpoint


async def _answer(context: Context, task: Task, request: Request) -> Response:
    target = request.path_params["name"], request.path_params.get("version")
    parameters = task.parameters.of_query(request.query_params)
    order = partial(Order.of, task=task, parameters=parameters, settings=context.settings)
    # Whatever can be refused is refused before the body is read.
    check_room(context, order(context.repository.find(*target)).served)
    async with context.bodies.read(request) as body:
        ticket = issue_ticket(context, parameters.timeout_s)
        upload = await unpacked(context, body, request.headers.get("content-type", ""))
        if upload.several and parameters.format not in _JSON_FORMATS:
            raise InputError(f"format={parameters.format} gives one file. Send one image in each request.")
        outcome = await dispatch(
            context, target, lambda served: order(served).jobs(upload, ticket), request.receive
        )
    if upload.several:
        return model_reply(Answer({"results": [answer.content for answer in outcome.answers]}), outcome)
    return model_reply(outcome.answers[0], outcome)


async def unpacked(context: Context, body: bytes, content_type: str) -> Upload:
    if is_bare_picture(body):
        return Upload([body], content_type)
    return await context.in_pool(lambda: unpack(body, content_type))
