"""Access control, request ids, the access log, and closing connections at a stop.

All are plain ASGI, because Starlette's middleware class would double the cost of a small request.
"""

import base64
import hashlib
import hmac
import os
import re
import threading
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantrt.files import decode_text
from service.errors import Cause, RequestError
from service.settings import ServerSettings
from service.telemetry.logs import log

# A browser cannot set a WebSocket's headers, and a key in the URL would end up in logs.
STREAM_PROTOCOL = "quantrt"
_KEY_PROTOCOL = "key."
_OPEN_PATHS = {"/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
# That route checks the key itself, because its clients send it in the body.
DEEPSTACK_PATH = "/v1/vision/detection"
_ID_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:/+=-]{1,128}")


class ApiKey:
    """The server's key. Without one, every request passes."""

    def __init__(self, key: str | None) -> None:
        self._digest = _digest(key.encode()) if key else None

    def matches(self, offered: bytes) -> bool:
        # Digests have one length, so the time shows nothing of the key, not even its length.
        return self._digest is None or hmac.compare_digest(_digest(offered), self._digest)

    def is_in(self, scope: Scope) -> bool:
        """Return whether a request's headers or WebSocket subprotocols carry the key."""
        return self._digest is None or any(map(self.matches, _offered_keys(scope, Headers(scope=scope))))


def missing_key() -> RequestError:
    fix = "Send it as 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."
    return RequestError(Cause.UNAUTHORIZED, f"The API key is missing or wrong. {fix}")


class AccessControl:
    """Checks the API key and the Origin header."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._origins = settings.cors_origins
        self._key = ApiKey(settings.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(scope)
        if error is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before the handshake, this is a 403.
        else:
            raise error

    def _check(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        # CORS only hides replies. Any page may still post to a server on loopback, or open its WebSocket.
        if scope.get("method") not in ("GET", "HEAD") and not self._origin_is_allowed(headers):
            return RequestError(
                Cause.FORBIDDEN, "Requests from that origin are not allowed. See --cors-origin."
            )
        path = scope["path"]
        is_open = path in _OPEN_PATHS or path == DEEPSTACK_PATH or path.startswith("/static/")
        return None if is_open or self._key.is_in(scope) else missing_key()

    def _origin_is_allowed(self, headers: Headers) -> bool:
        origin = headers.get("origin", "").lower()
        return (
            not origin
            or "*" in self._origins
            or origin in self._origins
            or origin.partition("://")[2] == headers.get("host", "").lower()
            or headers.get("sec-fetch-site") == "same-origin"  # A proxy may have changed Host.
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _offered_keys(scope: Scope, headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    texts = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    keys = [text.strip().encode("latin-1") for text in texts]
    offered = [each for each in scope.get("subprotocols", ()) if each.startswith(_KEY_PROTOCOL)]
    if offered:
        with suppress(ValueError):
            keys.append(base64.urlsafe_b64decode(offered[0].removeprefix(_KEY_PROTOCOL) + "=="))
    return keys


def request_id_from(given: bytes) -> str:
    """Return the client's request id if it is a plain token, otherwise a new one."""
    return decode_text(given) if _PLAIN_ID.fullmatch(given) else os.urandom(8).hex()


class RequestLogging:
    """Gives each request an id, and writes the access log."""

    def __init__(self, app: ASGIApp, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
        request_id = request_id_from(given)
        state, started = scope.setdefault("state", {}), time.perf_counter()
        state["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(_ID_HEADER, request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *added]
                state["status"] = message["status"]
            await send(message)

        await self._app(scope, receive, send_with_id)
        if self._access_log:
            log(
                "request",
                request_id=request_id,
                client=(scope.get("client") or [None])[0],
                method=scope.get("method", "WEBSOCKET"),
                path=scope["path"][:300],
                status=state.get("status"),
                cause=state.get("cause"),
                duration_ms=round(1000 * (time.perf_counter() - started), 3),
            )


class CloseWhenStopping:
    """Once `stopping` is set, each reply closes its connection.

    A TCP load balancer cannot move a keep-alive connection, and closing an idle one at shutdown would race
    with the client's next request.
    """

    def __init__(self, app: ASGIApp, stopping: threading.Event) -> None:
        self._app = app
        self._stopping = stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start" and self._stopping.is_set():
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_and_close)
