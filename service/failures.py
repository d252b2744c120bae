"""Every failure as `{"error": "..."}`: KServe's shape, and the only one that `tritonclient` reads."""

import traceback

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from quantrt.console import printable
from quantrt.errors import InputError, QuantrtError
from quantrt.vision.images import ImageError
from service.bodies import discard_body
from service.context import Context
from service.logs import log, trace
from service.refusals import Cause, Refusal
from service.replies import json_reply


def handle_failures(app: FastAPI, context: Context) -> None:
    async def reply(request: Request, error: Exception) -> Response:
        refusal = report(context, request.scope, error)
        if refusal.cause is not Cause.SLOW_UPLOAD:
            await discard_body(request)
        return json_reply({"error": printable(str(refusal))}, refusal.status, refusal.headers)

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

    for kind in (Refusal, HTTPException, ValidationError, QuantrtError, ClientDisconnect):
        app.add_exception_handler(kind, reply)
    app.add_middleware(catch_the_rest)


def report(context: Context, scope: Scope, error: Exception) -> Refusal:
    """Count and log a failure, and return what the client is told."""
    refusal = _explain_routing(scope, error) if isinstance(error, HTTPException) else explain(error)
    name = scope.get("path_params", {}).get("name")
    is_inference = (
        name is not None and scope.get("method") != "GET" and "/v2/repository/" not in scope["path"]
    )
    label = name if name is not None and context.repository.knows(name) else ""
    context.metrics.record_error(label, refusal, is_inference=is_inference)
    state = scope.setdefault("state", {})
    state["cause"] = refusal.cause.value
    if refusal.status == 500:
        detail = trace(error) if refusal.cause is Cause.INTERNAL else str(error)
        log("request_failed", "error", request_id=state.get("request_id"), model=name, error=detail)
    # Its frames hold the body and refer back to the error, so they would wait for the cycle collector.
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return refusal


def explain(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValidationError):
        return Refusal(Cause.BAD_PARAMETER, _explain_parameter(error))
    if isinstance(error, InputError):
        return Refusal(Cause.BAD_PICTURE if isinstance(error, ImageError) else Cause.BAD_REQUEST, str(error))
    if isinstance(error, QuantrtError):
        return Refusal(Cause.BACKEND, str(error))
    if isinstance(error, ClientDisconnect):
        return Refusal(Cause.CLIENT_GONE, "The client left before its upload ended.")
    if isinstance(error, MemoryError):
        return Refusal(
            Cause.UNAVAILABLE, "The server is short of memory. Try again, or send a smaller image."
        )
    return Refusal(Cause.INTERNAL, "The server failed on this request. Its log has the cause.")


def _explain_routing(scope: Scope, error: HTTPException) -> Refusal:
    path, headers = scope["path"], dict(error.headers or {})
    if error.status_code == 404:
        fix = "See /v1/models for each model's route, and /docs for all."
        return Refusal(Cause.NOT_FOUND, f"There is no route {path}. {fix}")
    wrong_method = f"{path} does not take {scope['method']}. Use {headers.get('Allow', 'GET')}."
    refusal = Refusal(Cause.BAD_REQUEST, wrong_method if error.status_code == 405 else error.detail)
    refusal.status, refusal.headers = error.status_code, headers
    return refusal


def _explain_parameter(error: ValidationError) -> str:
    first = error.errors()[0]
    name = first["loc"][0]
    if first["type"] == "extra_forbidden":
        return f"This route has no parameter '{name}'. See /docs for those it has."
    return f"Cannot set {name} to '{str(first['input'])[:80]}': {first['msg']}."
