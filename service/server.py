"""The server's life cycle: listen, answer the probes, load, serve, drain."""

import asyncio
import gc
import ipaddress
import shlex
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import uvicorn

from quantrt.console import advice, say, warn
from quantrt.errors import InputError, MachineError, QuantrtError
from quantrt.vision.buffers import tune_process
from service.app import create_app
from service.context import ServerContext, open_context
from service.http.connections import check_certificate, limited_protocol, listen, url_of
from service.models.discovery import BundleLocation, find_bundles
from service.models.repository import MainThreadExecutor
from service.models.served import ServedModel
from service.settings import ServerSettings
from service.telemetry.logs import capture_library_logs, log

if TYPE_CHECKING:
    from service.grpc.server import GrpcServer

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stop(BaseException):
    """Raised by a stop signal, whose number is the argument."""


class _WithGrpc(uvicorn.Server):
    """Runs gRPC on uvicorn's event loop, which owns the metrics and the body budget."""

    def __init__(self, config: uvicorn.Config, grpc: "GrpcServer") -> None:
        super().__init__(config)
        self._grpc = grpc

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await self._grpc.start()
        try:
            await super().serve(sockets)
        finally:
            await self._grpc.stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self._grpc.stop())


def run(settings: ServerSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that are under way."""
    found, loader = find_bundles(settings.paths), MainThreadExecutor()
    check_certificate(settings)
    if (name := settings.deepstack_model) and name not in found:
        raise InputError(f"--deepstack-model is '{name}', but there is no such model.{advice(name, found)}")
    capture_library_logs()
    tune_process()
    # The port comes first: loading may build an engine, which takes minutes.
    with (
        listen(settings.host, settings.port) as listener,
        open_context(settings, loader) as context,
        serving(context, listener, grpc := open_grpc(context, listener)) as thread,
        _until_stopped(context),
    ):
        _handle_signals(context)
        say(f"Loading models. The probes answer meanwhile at {url_of(listener, settings)}/v2/health/live")
        gc.freeze()  # The collector need not walk the imported modules again and again.
        _start(context, found)
        if grpc:
            say(f"gRPC on {grpc.address}")
        announce(context, listener)
        loader.run(thread.is_alive)
        raise MachineError("The HTTP server stopped by itself. The log above has the cause.")


def open_grpc(context: ServerContext, listener: socket.socket) -> "GrpcServer | None":
    """Return the gRPC server that the settings ask for, on the address of `listener`. `serving` starts it."""
    if context.settings.grpc_port is None:
        return None
    if not find_spec("grpc"):
        raise MachineError("--grpc-port needs the grpc extra. Install it: pip install 'quantrt[grpc]'")
    from service.grpc.server import GrpcServer

    return GrpcServer(context, listener.getsockname()[0], context.settings.grpc_port)


@contextmanager
def serving(
    context: ServerContext, listener: socket.socket, grpc: "GrpcServer | None" = None
) -> Iterator[threading.Thread]:
    """Answer requests from another thread for the length of the block, and then drain."""
    settings = context.settings
    config = uvicorn.Config(
        create_app(context),
        http=limited_protocol(settings.upload_timeout),
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        timeout_keep_alive=int(settings.upload_timeout) + 1,
        timeout_graceful_shutdown=settings.drain_timeout,
    )
    server = _WithGrpc(config, grpc) if grpc else uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="quantrt-http")
    thread.start()
    try:
        if grpc:
            grpc.started.result()
        yield thread
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def _until_stopped(context: ServerContext) -> Iterator[None]:
    """End the block at a stop signal. After SIGTERM, a ready server first waits for --stop-delay."""
    try:
        yield
    except _Stop as stop:
        context.stopping.set()
        if stop.args == (signal.SIGTERM,) and context.repository.started:
            time.sleep(context.settings.stop_delay)


def _start(context: ServerContext, found: dict[str, list[BundleLocation]]) -> None:
    errors = context.repository.start(found)
    fatal: QuantrtError | None = None
    if not list(context.repository):
        fatal = max(errors, key=lambda error: error.exit_status)
    for message in dict.fromkeys(str(error) for error in errors if str(error) != str(fatal)):
        log("load_failed", "error", error=message)
    if fatal:
        raise fatal


def _handle_signals(context: ServerContext) -> None:
    def stop(number: int, _: object) -> None:
        # Ctrl-C and a parent's SIGTERM often come together. Only a second Ctrl-C cuts the drain short.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL if number == signal.SIGINT else lambda *_: None)
        raise _Stop(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: context.loader.submit(context.repository.refresh))


def announce(context: ServerContext, listener: socket.socket) -> None:
    """Print each model with an example request, and the server's address."""
    settings, repository = context.settings, context.repository
    url, (host, port) = url_of(listener, settings), listener.getsockname()[:2]
    key = ' -H "X-API-Key: $QUANTRT_API_KEY"' if settings.api_key else ""
    for served in repository:
        route = served.describe(is_default=served is repository.find(served.name))["route"]
        usage = (
            f"curl{key} --data-binary @image.jpg {shlex.quote(url + route)}"
            if route
            else "It has no image route. Send tensors to /v2."
        )
        say(f"{_introduce(served)}\n  {usage}")
    if any(served.model.backend.on_cpu for served in repository):
        say("Running on the CPU, not on TensorRT: these latencies say nothing about a GPU.")
    if not ipaddress.ip_address(host).is_loopback and not settings.api_key:
        warn(f"Anyone who can reach port {port} of {host} can use this server. Set QUANTRT_API_KEY.")
    say(f"Listening on {url} (try it there; API at /docs; Ctrl-C stops)")


def _introduce(served: ServedModel) -> str:
    model = served.model
    title = f"{served.name} (version {served.version})" if served.version else served.name
    facts = f"{model.task or 'raw tensors'}, {model.precision}"
    return f"{title}: {facts}, {model.backend.description}"
