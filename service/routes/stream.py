"""A WebSocket for camera frames. While one frame is processed, only the newest waiting one is kept."""

import asyncio
from contextlib import suppress
from typing import Any

import orjson
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from quantrt.errors import InputError
from quantrt.files import decode_text
from quantrt.vision.tasks import Task
from service.context import ServerContext
from service.errors import Cause, RequestError
from service.http.middleware import STREAM_PROTOCOL
from service.http.replies import report_error, to_http_error
from service.http.schemas import JSON, ImageQuery, media_types, model_paths, query_model, served_tasks
from service.routes.images import decoder_for, image_verb, run_images, tiling_for

MAX_STREAMS = 64
_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013


def stream_route(context: ServerContext) -> APIRouter:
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
                    raise RequestError(
                        Cause.QUEUE_FULL, f"This server has {MAX_STREAMS} streams open already."
                    )
                await one.run()
            except (RequestError, InputError, ValidationError) as error:
                failure = to_http_error(error)
                await one.send({"error": str(failure), "status": failure.status})
                await socket.close(
                    _TRY_AGAIN_LATER if "Retry-After" in failure.headers else _POLICY_VIOLATION
                )
            finally:
                streams.discard(one)

    for path, _ in model_paths("/v1", "/stream"):
        router.add_api_websocket_route(path, stream)
    return router


class _Stream:
    def __init__(self, context: ServerContext, socket: WebSocket) -> None:
        self._context = context
        self._socket = socket
        self._target = socket.path_params["name"], socket.path_params.get("version")
        self._newest = b""
        self._received = self._answered = 0
        self._changed, self._closed = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        task, query = self._check_request()
        reader = asyncio.create_task(self._read())
        try:
            while await self._changed.wait() and not self._closed.is_set():
                self._changed.clear()
                frame, self._newest = self._newest, b""
                self._answered += 1
                numbers = {"frame": self._received - 1, "dropped": self._received - self._answered}
                await self.send(numbers | await self._answer(frame, task, query))
        finally:
            reader.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        await self._socket.send_text(decode_text(orjson.dumps(message)))

    def _check_request(self) -> tuple[Task, ImageQuery]:
        served = self._context.repository.find(*self._target)
        task = served_tasks()[image_verb(served)]
        query = query_model(task).of_query(self._socket.query_params)
        if media_types(task)[query.format] != JSON:
            raise InputError(f"A stream answers in JSON, so it has no format={query.format}.")
        decoder_for(served, task.verb, query)
        tiling_for(served, query)
        return task, query

    async def _read(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if self._changed.is_set():
                    self._context.metrics.record_dropped_frame(self._target[0])
                self._newest = bytes(message.get("bytes") or (message.get("text") or "").encode())
                self._received += 1
                self._changed.set()
        finally:
            self._closed.set()
            self._changed.set()

    async def _answer(self, frame: bytes, task: Task, query: ImageQuery) -> dict[str, Any]:
        """A bad frame gets an error, and the stream goes on."""
        context, list_error = self._context, "Send one image in each message."
        try:
            with context.bodies.account() as take:
                take(len(frame))
                content, _ = await run_images(
                    context, self._target, task, query, frame, "", self._closed.wait, list_error
                )
        except Exception as error:
            failure = report_error(context, self._socket.scope, error)
            return {"error": str(failure), "status": failure.status}
        assert isinstance(content, dict)
        return content
