"""A WebSocket for camera frames. While one frame is worked on, only the newest other one is kept."""

import asyncio
from contextlib import suppress
from typing import Any

import orjson
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from quantrt.errors import InputError
from service.context import Context
from service.dispatch import dispatch, issue_ticket
from service.failures import explain, report
from service.guard import STREAM_PROTOCOL
from service.picture_routes import unpacked
from service.pictures import Order, task_of
from service.refusals import Cause, Refusal
from service.schemas import Parameters, model_paths
from service.served import ServedModel

MAX_STREAMS = 64
_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013


def stream_route(context: Context) -> APIRouter:
    router, streams = APIRouter(), set[_Stream]()

    async def stream(socket: WebSocket) -> None:
        offered = STREAM_PROTOCOL in socket.scope.get("subprotocols", ())
        await socket.accept(STREAM_PROTOCOL if offered else None)
        one = _Stream(context, socket)
        streams.add(one)
        # Starlette raises RuntimeError for a message to a client that has just left.
        with suppress(WebSocketDisconnect, RuntimeError):
            try:
                if len(streams) > MAX_STREAMS:
                    raise Refusal(Cause.QUEUE_FULL, f"This server has {MAX_STREAMS} streams open already.")
                await one.run()
            except (Refusal, InputError, ValidationError) as error:
                refusal = explain(error)
                await one.send({"error": str(refusal), "status": refusal.status})
                await socket.close(
                    _TRY_AGAIN_LATER if "Retry-After" in refusal.headers else _POLICY_VIOLATION
                )
            finally:
                streams.discard(one)

    for path, _ in model_paths("/v1", "/stream"):
        router.add_api_websocket_route(path, stream)
    return router


class _Stream:
    def __init__(self, context: Context, socket: WebSocket) -> None:
        self._context = context
        self._socket = socket
        self._target = socket.path_params["name"], socket.path_params.get("version")
        self._newest = b""
        self._received = self._answered = 0
        self._changed, self._closed = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        parameters = self._parameters(self._context.repository.find(*self._target))
        reader = asyncio.create_task(self._read())
        try:
            while await self._changed.wait() and not self._closed.is_set():
                self._changed.clear()
                frame, self._newest = self._newest, b""
                self._answered += 1
                numbers = {"frame": self._received - 1, "dropped": self._received - self._answered}
                await self.send(numbers | await self._answer(frame, parameters))
        finally:
            reader.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        await self._socket.send_text(orjson.dumps(message).decode())

    def _parameters(self, served: ServedModel) -> Parameters:
        task = task_of(served)
        parameters = task.parameters.of_query(self._socket.query_params)
        if parameters.format in ("png", "overlay"):
            raise InputError(f"A stream answers in JSON, so it has no format={parameters.format}.")
        self._task = Order.of(served, task, parameters, self._context.settings).task
        return parameters

    async def _read(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if self._changed.is_set():
                    self._context.metrics.record_dropped_frame(self._target[0])
                self._newest = message.get("bytes") or (message.get("text") or "").encode()
                self._received += 1
                self._changed.set()
        finally:
            self._closed.set()
            self._changed.set()

    async def _answer(self, frame: bytes, parameters: Parameters) -> dict[str, Any]:
        """A bad frame gets an error, and the stream goes on."""
        context, ticket = self._context, issue_ticket(self._context, parameters.timeout_s)
        try:
            with context.bodies.account() as take:
                take(len(frame))
                upload = await unpacked(context, frame, "")
                if upload.several:
                    raise InputError("Send one image in each message.")
                outcome = await dispatch(
                    context,
                    self._target,
                    lambda served: Order.of(served, self._task, parameters, context.settings).jobs(
                        upload, ticket
                    ),
                    self._closed.wait,
                )
        except Exception as error:
            refusal = report(context, self._socket.scope, error)
            return {"error": str(refusal), "status": refusal.status}
        content = outcome.answers[0].content
        assert isinstance(content, dict)
        return content
