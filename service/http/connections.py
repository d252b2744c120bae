"""The listening socket, its certificate, and limits on connections."""

import asyncio
import errno
import ipaddress
import os
import re
import socket
import ssl
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quantrt.errors import InputError
from service.context import BODY_SINK
from service.errors import RequestError
from service.settings import ServerSettings

MAX_HEADER_BYTES = 64 << 10
_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the host '{host}'. Give --host an address of this machine.") from error
    # IPv4 first: clients of "localhost" fall back to it, but not all of them try IPv6.
    family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=family == socket.AF_INET6)
    except ValueError as error:
        raise InputError(f"Cannot listen on {host}: this machine has no IPv6. Use an IPv4 --host.") from error
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        fix = {
            errno.EADDRINUSE: f"Stop the program that has it, or choose another {flag} (0 picks a free one).",
            errno.EACCES: f"Choose a {flag} above 1023.",
        }.get(error.errno or 0, "Give --host an address of this machine.")
        raise InputError(f"Cannot listen on port {port} of {host}: {reason}. {fix}") from error
    # Connections inherit this. asyncio would not set it, because this socket names no protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, settings: ServerSettings) -> str:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://[{host}]:{port}" if address.version == 6 else f"{scheme}://{host}:{port}"


def check_certificate(settings: ServerSettings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key:
            raise InputError("--tls-key also needs --tls-cert.")
        return
    try:
        # An empty password, or OpenSSL would wait at the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate '{settings.tls_cert}': {error.strerror}. "
            "Give --tls-cert a PEM chain, and --tls-key its own key, with no password."
        ) from error


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, plus the limits that it lacks on the time and the size of headers.

    It drops a connection that has had no request in progress for `patience_s`: one that sends nothing,
    trickles headers, keeps sending a rejected body or never reads. An ASGI middleware cannot do this, since
    it runs only after the headers. These hooks are internal to uvicorn, so pyproject.toml caps its version.
    """

    patience_s: float
    _timer: asyncio.TimerHandle | None = None
    _between_requests = True
    _header_bytes: int | None = None  # None outside the headers.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer(running=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timer(running=False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._between_requests:
            data = _decline_http2(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        self._between_requests, self._header_bytes = False, 0
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._between_requests = True
        super().on_message_complete()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._set_timer(running=False)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        cycle: Any = self.cycle
        if cycle is None:  # An upgrade to a WebSocket, whose body uvicorn ignores.
            return
        if not cycle.body:
            # uvicorn would stop reading and wake the route for each chunk, a dozen times for a raw frame.
            if sink := cycle.scope.get(BODY_SINK):
                with suppress(RequestError):  # The route gets the chunk as usual then, and refuses it.
                    sink(body)
                    return
            # uvicorn appends to a bytearray, and then copies that out. With bytes, both copies fall away.
            cycle.body = b""
        elif isinstance(cycle.body, bytes):
            cycle.body = bytearray(cycle.body)  # Appending many small chunks to bytes would be quadratic.
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._set_timer(running=not self.pipeline)
        super().on_response_complete()

    def _set_timer(self, *, running: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(self.patience_s, self.transport.abort) if running else None


def _decline_http2(data: bytes) -> bytes:
    """Java's HttpClient offers HTTP/2 by default, and the parser drops the body of a request that does."""
    offer = _OFFER_OF_HTTP2.search(data, 0, data.find(b"\r\n\r\n") + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data


def limited_protocol(patience_s: float) -> type[LimitedProtocol]:
    return type("LimitedProtocol", (LimitedProtocol,), {"patience_s": patience_s})
