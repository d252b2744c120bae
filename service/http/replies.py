"""HTTP replies, and the status of each error.

Every error is `{"error": "..."}`, which is KServe's format and the only one that `tritonclient` reads.
"""

import asyncio
import traceback
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote

import orjson
from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from quantrt.console import printable
from quantrt.errors import InputError, QuantrtError, describe_invalid
from quantrt.vision.images import ImageError
from service.context import ServerContext
from service.errors import Cause, RequestError
from service.models.served import ServedModel
from service.telemetry.logs import log, trace

_STATUSES = {
    Cause.BAD_REQUEST: 400,
    Cause.BAD_IMAGE: 400,
    Cause.UNAUTHORIZED: 401,
    Cause.FORBIDDEN: 403,
    Cause.NOT_FOUND: 404,
    Cause.SLOW_UPLOAD: 408,
    Cause.TOO_LARGE: 413,
    Cause.BAD_PARAMETER: 422,
    Cause.QUEUE_FULL: 429,
    Cause.CLIENT_GONE: 499,  # nginx's number. It reaches only the log and the metrics.
    Cause.BACKEND: 500,
    Cause.INTERNAL: 500,
    Cause.UNAVAILABLE: 503,
    Cause.DEADLINE: 504,
}
_HEADERS = {
    Cause.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    Cause.SLOW_UPLOAD: {"Connection": "close"},
    Cause.QUEUE_FULL: {"Retry-After": "1"},
    Cause.UNAVAILABLE: {"Retry-After": "5"},
}
_DISCARD_TIMEOUT_S = 5


class HttpError(RequestError):
    """A RequestError with the status and headers of its cause."""

    # These defaults hide the read-only properties that _released.py gives the base class.
    status = 500
    headers: Mapping[str, str] = {}

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.status, self.headers = _STATUSES[cause], dict(_HEADERS.get(cause, {}))


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")


def model_headers(served: ServedModel, timing_ms: Mapping[str, float]) -> dict[str, str]:
    """Return the headers of an inference reply."""
    return {
        # Headers carry only ASCII safely, and a model's name is a folder's name.
        "Quantrt-Model": quote(served.name, safe=""),
        "Quantrt-Model-Version": quote(served.location.number, safe=""),
        "Quantrt-Backend": served.model.backend.name,
        "Server-Timing": ", ".join(f"{stage};dur={ms}" for stage, ms in timing_ms.items()),
    }


def add_error_handlers(app: FastAPI, context: ServerContext) -> None:
    async def reply(request: Request, error: Exception) -> Response:
        failure = report_error(context, request.scope, error)
        if failure.cause is not Cause.SLOW_UPLOAD:
            await discard_body(request)
        return json_reply({"error": printable(str(failure))}, failure.status, failure.headers)

    def catch_the_rest(app: ASGIApp) -> ASGIApp:
        """A handler for Exception would answer outside the other middleware, and close the connection."""

        async def catching(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            except Exception as error:
                if scope["type"] != "http":
                    raise
                await (await reply(Request(scope, receive), error))(scope, receive, send)

        return catching

    for kind in (RequestError, HTTPException, ValidationError, QuantrtError, ClientDisconnect):
        app.add_exception_handler(kind, reply)
    app.add_middleware(catch_the_rest)


def report_error(context: ServerContext, scope: Scope, error: Exception) -> HttpError:
    """Count and log a failure, and return what the client is told."""
    failure = _explain_routing(scope, error) if isinstance(error, HTTPException) else to_http_error(error)
    name = scope.get("path_params", {}).get("name")
    is_inference = (
        name is not None and scope.get("method") != "GET" and "/v2/repository/" not in scope["path"]
    )
    state = scope.setdefault("state", {})
    state["cause"] = failure.cause.value
    record_failure(context, failure, error, name, state.get("request_id"), is_inference=is_inference)
    return failure


def record_failure(
    context: ServerContext,
    failure: HttpError,
    error: BaseException,
    name: str | None,
    request_id: str | None,
    *,
    is_inference: bool,
) -> None:
    """Count `failure` under the model `name`, and log the `error` behind it if the server is at fault."""
    label = name if name is not None and context.repository.knows(name) else ""
    context.metrics.record_error(label, failure, is_inference=is_inference)
    if failure.status == 500:
        detail = trace(error) if failure.cause is Cause.INTERNAL else str(error)
        log("request_failed", "error", request_id=request_id, model=name, error=detail)
    # Its frames hold the body and refer back to the error, so they would wait for the cycle collector.
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = error.__cause__ = None


def to_http_error(error: Exception) -> HttpError:
    if isinstance(error, RequestError):
        return HttpError(error.cause, str(error))
    if isinstance(error, ValidationError):
        return HttpError(Cause.BAD_PARAMETER, f"The parameter {describe_invalid(error)}.")
    if isinstance(error, InputError):
        return HttpError(Cause.BAD_IMAGE if isinstance(error, ImageError) else Cause.BAD_REQUEST, str(error))
    if isinstance(error, QuantrtError):
        return HttpError(Cause.BACKEND, str(error))
    if isinstance(error, ClientDisconnect):
        return HttpError(Cause.CLIENT_GONE, "The client left before its upload ended.")
    if isinstance(error, MemoryError):
        return HttpError(
            Cause.UNAVAILABLE, "The server is short of memory. Try again, or send a smaller image."
        )
    return HttpError(Cause.INTERNAL, "The server failed on this request. Its log has the cause.")


def _explain_routing(scope: Scope, error: HTTPException) -> HttpError:
    path, headers = scope["path"], dict(error.headers or {})
    if error.status_code == 404:
        fix = "See /v1/models for each model's route, and /docs for all."
        return HttpError(Cause.NOT_FOUND, f"There is no route {path}. {fix}")
    wrong_method = f"{path} does not take {scope['method']}. Use {headers.get('Allow', 'GET')}."
    failure = HttpError(Cause.BAD_REQUEST, wrong_method if error.status_code == 405 else error.detail)
    failure.status, failure.headers = error.status_code, headers
    return failure


async def discard_body(request: Request) -> None:
    """Let a client like urllib finish sending: if its connection closed first, it would see only a reset."""

    async def discard() -> None:
        async for _ in request.stream():
            pass

    if request.headers.get("connection", "").lower() == "close" and "expect" not in request.headers:
        # Starlette raises RuntimeError for a body that has been read already.
        with suppress(RuntimeError, ClientDisconnect, asyncio.TimeoutError):
            await asyncio.wait_for(discard(), _DISCARD_TIMEOUT_S)
