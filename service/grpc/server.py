"""The gRPC server: its port, and the key, limits, errors and log of each call."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from quantrt.console import printable
from quantrt.errors import InputError
from service.context import ServerContext
from service.errors import Cause, RequestError
from service.grpc.infer import infer
from service.grpc.messages import message_class, split_field
from service.grpc.methods import METHODS
from service.http.connections import MAX_HEADER_BYTES, listen
from service.http.middleware import ApiKey, missing_key, request_id_from
from service.http.replies import record_failure, to_http_error
from service.telemetry.logs import log

SERVICE = "inference.GRPCInferenceService"
MAX_STREAMS = MAX_UPLOADS = 64
# A stream reads ahead by this many requests, so that they can share a batch. Further ones wait in the client.
MAX_PIPELINED = 8

_INFER, _STREAM = "ModelInfer", "ModelStreamInfer"
_RAW_INPUT_CONTENTS = 7
_PROBES = ("ServerLive", "ServerReady")
_MAX_DETAILS = 600  # Clients drop a call whose trailers, once escaped, are over 8 kB.
_CODES = {
    Cause.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Cause.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    Cause.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Cause.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Cause.SLOW_UPLOAD: grpc.StatusCode.DEADLINE_EXCEEDED,
    Cause.QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Cause.CLIENT_GONE: grpc.StatusCode.CANCELLED,
    Cause.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Cause.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
}


@dataclass
class _Request:
    """What the metrics and the log know of a request."""

    model: str | None = None
    id: str = ""


class GrpcServer:
    """Start and stop it on the event loop that serves HTTP. `started` tells other threads how that went."""

    def __init__(self, context: ServerContext, host: str, port: int) -> None:
        listen(host, port, "--grpc-port").close()  # gRPC's own error would not say why it cannot listen.
        self.started: Future[None] = Future()
        self.port = port
        self._context, self._host = context, f"[{host}]" if ":" in host else host
        self._key = ApiKey(context.settings.api_key)
        self._server: Any = None
        self._stopping = asyncio.Event()
        self._open = {"uploads": 0, "streams": 0}
        self._unsent: dict[object, tuple[int, float]] = {}  # The size of each reply, and when it was ready.

    @property
    def address(self) -> str:
        return f"{self._host}:{self.port}"

    async def start(self) -> None:
        try:
            self._server = self._listen()
            await self._server.start()
        except Exception as error:
            fix = "Check --grpc-port, --tls-cert and --tls-key."
            self.started.set_exception(InputError(f"Cannot serve gRPC on {self.address} ({error}). {fix}"))
        else:
            self.started.set_result(None)

    async def stop(self) -> None:
        """Take no more calls, and finish those under way."""
        self._stopping.set()
        if self._server:
            await self._server.stop(self._context.settings.drain_timeout)

    def _listen(self) -> Any:
        settings = self._context.settings
        # Every method is declared as taking a stream, which is the same on the wire.
        # The handler then runs before the message is read, and can check the key and time the upload.
        unary: dict[str, Callable[[Any], Any]] = {name: partial(self._unary, name) for name in METHODS}
        unary[_INFER] = self._unary_infer
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(self._handler(answer))
            for name, answer in unary.items()
        } | {_STREAM: grpc.stream_stream_rpc_method_handler(self._handler(self._stream))}
        options = {
            "grpc.so_reuseport": 0,  # Otherwise a second server would silently share the port.
            # With probing, each call may send megabytes before it is read or refused. Without, 64 KiB.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.max_frame_size": 1 << 20,
            "grpc.max_receive_message_length": settings.max_body_bytes,
            "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
            "grpc.server_handshake_timeout_ms": round(1000 * settings.upload_timeout),
        }
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)], options=list(options.items())
        )
        if settings.tls_cert:
            pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
            self.port = server.add_secure_port(self.address, grpc.ssl_server_credentials([pair]))
        else:
            self.port = server.add_insecure_port(self.address)
        return server

    def _handler(self, answer: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
        async def handle(_: object, call: Any) -> Any:
            try:
                return await answer(call)
            except RequestError as error:
                code, details = _CODES.get(error.cause, grpc.StatusCode.INTERNAL), str(error)
            return await call.abort(code, printable(details)[:_MAX_DETAILS])

        return handle

    async def _unary(self, method: str, call: Any) -> bytes:
        with self._reported(method, call):
            if method not in _PROBES:
                self._check_key(call)
            # Probes need no key, so they must neither hold memory nor be refused for others' uploads.
            data = b"" if method in _PROBES else await self._upload(call)
            with _parsing(f"{method}Request") as request_type:
                message = request_type.FromString(data)
            fields = await METHODS[method](self._context, message)
            return bytes(ParseDict(fields, message_class(f"{method}Response")()).SerializeToString())

    async def _unary_infer(self, call: Any) -> bytes:
        with self._reported(_INFER, call) as request:
            self._check_key(call)
            self._check_unsent()
            reply = await self._infer(await self._upload(call), request, streamed=False)
            self._unsent[key := object()] = len(reply), time.monotonic()
            call.add_done_callback(lambda _: self._unsent.pop(key))
            return reply

    def _check_unsent(self) -> None:
        """Replies that clients are slow to read stay in memory. A dead client's stop counting in time."""
        settings = self._context.settings
        oldest = time.monotonic() - settings.upload_timeout
        if sum(size for size, ready in self._unsent.values() if ready > oldest) >= settings.max_held_bytes:
            raise RequestError(Cause.QUEUE_FULL, "Too many replies are waiting to be read. Try again.")

    async def _upload(self, call: Any) -> bytes:
        timeout_s = self._context.settings.upload_timeout
        with self._counted("uploads", MAX_UPLOADS):
            try:
                data = await asyncio.wait_for(call.read(), timeout_s)
            except asyncio.TimeoutError:
                problem = f"The request did not arrive in {timeout_s:g} s."
                raise RequestError(Cause.SLOW_UPLOAD, f"{problem} Raise --upload-timeout.") from None
        if not isinstance(data, bytes):
            raise InputError("The call has no message, or one over --max-body-mib.")
        return data

    async def _infer(self, data: bytes, request: _Request, *, streamed: bool) -> bytes:
        with _parsing("ModelInferRequest") as request_type:
            rest, raw = split_field(data, _RAW_INPUT_CONTENTS)
            message = request_type.FromString(rest)
        request.model, request.id = message.model_name, message.id
        with self._context.bodies.account() as take:
            take(len(data))
            return await infer(self._context, message, raw, streamed=streamed)

    async def _stream(self, call: Any) -> None:
        """Answer in the order of the requests. A request that fails gets an error, and the stream goes on."""
        with self._reported(_STREAM, call):
            self._check_key(call)
            with self._counted("streams", MAX_STREAMS):
                await self._answer_stream(call)
        if self._stopping.is_set():
            raise RequestError(Cause.UNAVAILABLE, "The server is stopping. Open a new stream.")

    async def _answer_stream(self, call: Any) -> None:
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        room = asyncio.Semaphore(min(MAX_PIPELINED, self._context.settings.max_queue))

        async def read() -> None:
            while await room.acquire() and isinstance(data := await call.read(), bytes):
                answers.put_nowait(asyncio.create_task(self._answer_in_stream(call, data)))

        reader, stopping = asyncio.create_task(read()), asyncio.create_task(self._stopping.wait())
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        stopping.add_done_callback(lambda _: reader.cancel())
        try:
            while answer := await answers.get():
                await call.write(await answer)
                room.release()
        finally:
            stopping.cancel()
            while not answers.empty():
                if answer := answers.get_nowait():
                    answer.cancel()

    async def _answer_in_stream(self, call: Any, data: bytes) -> bytes:
        try:
            with self._reported(_INFER, call) as request:
                return await self._infer(data, request, streamed=True)
        except RequestError as error:
            fields = {"error_message": printable(str(error)), "infer_response": {"id": request.id}}
            return bytes(message_class("ModelStreamInferResponse")(**fields).SerializeToString())

    def _check_key(self, call: Any) -> None:
        if not self._key.is_in({"headers": _headers(call)}):
            raise missing_key()

    @contextmanager
    def _counted(self, what: str, limit: int) -> Iterator[None]:
        if self._open[what] >= limit:
            raise RequestError(Cause.QUEUE_FULL, f"This server has {limit} {what} open already. Try again.")
        self._open[what] += 1
        try:
            yield
        finally:
            self._open[what] -= 1

    @contextmanager
    def _reported(self, method: str, call: Any) -> Iterator[_Request]:
        """Count and log the block's outcome. Any failure leaves it as a RequestError."""
        request, started, failure = _Request(), time.perf_counter(), None
        request_id = request_id_from(dict(_headers(call)).get(b"x-request-id", b""))
        client = call.peer().partition(":")[2].rpartition(":")[0]
        try:
            yield request
        except (Exception, asyncio.CancelledError) as error:
            failure = to_http_error(_explain(error, call))
            # A stream that its client cancels has not failed: each open request counts for itself.
            if method != _STREAM or failure.cause is not Cause.CLIENT_GONE:
                record_failure(
                    self._context, failure, error, request.model, request_id, is_inference=method == _INFER
                )
            if isinstance(error, asyncio.CancelledError):
                raise
            raise RequestError(failure.cause, str(failure)) from None
        finally:
            if self._context.settings.access_log:
                log(
                    "request",
                    request_id=request_id,
                    client=client,
                    method="GRPC",
                    path=f"/{SERVICE}/{method}",
                    status=failure.status if failure else 200,
                    cause=failure.cause.value if failure else None,
                    duration_ms=round(1000 * (time.perf_counter() - started), 3),
                )


def _explain(error: BaseException, call: Any) -> Exception:
    if isinstance(error, Exception) and not isinstance(error, grpc.aio.BaseError):
        return error
    if call.time_remaining() == 0:
        return RequestError(Cause.DEADLINE, "The call's deadline passed.")
    return RequestError(Cause.CLIENT_GONE, "The client left.")


def _headers(call: Any) -> list[tuple[bytes, bytes]]:
    metadata = call.invocation_metadata() or ()
    return [
        (key.encode(), value.encode(errors="replace")) for key, value in metadata if isinstance(value, str)
    ]


@contextmanager
def _parsing(name: str) -> Iterator[Any]:
    try:
        yield message_class(name)
    except DecodeError:
        raise InputError(f"The message is not a valid {name}. Use a KServe v2 client.") from None
