"""Reading request bodies, within limits of size, time and total memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from starlette.requests import ClientDisconnect, Request

from service.refusals import Cause, Refusal
from service.settings import Settings

_DISCARD_TIMEOUT_S = 5


class BodyBudget:
    """Use it from the event loop only."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.held_bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the body, which counts against the budget until the block ends."""
        declared = request.headers.get("content-length", "")
        self.check_size(int(declared) if declared.isdecimal() else 0)
        with self.account() as take:
            timeout_s = self._settings.upload_timeout
            try:
                body = await asyncio.wait_for(self._receive(request, take), timeout_s)
            except asyncio.TimeoutError:
                fix = "Send a smaller image, or raise --upload-timeout."
                raise Refusal(
                    Cause.SLOW_UPLOAD, f"The body did not arrive in {timeout_s:g} s. {fix}"
                ) from None
            yield body

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes bytes from the budget. They return when the block ends."""
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            if self.held_bytes + size > self._settings.max_held_bytes:
                raise Refusal(Cause.QUEUE_FULL, "The server holds as many uploads as it can. Try again.")
            taken += size
            self.held_bytes += size

        try:
            yield take
        finally:
            self.held_bytes -= taken

    def check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise Refusal(
                Cause.TOO_LARGE,
                f"The body is over the limit of {self._settings.max_body_mib} MiB. "
                "Send a smaller one, or raise --max-body-mib.",
            )

    async def _receive(self, request: Request, take: Callable[[int], None]) -> bytes:
        chunks, size = [], 0
        async for chunk in request.stream():  # A chunked upload declares no length.
            size += len(chunk)
            self.check_size(size)
            take(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


async def discard_body(request: Request) -> None:
    """Let a client like urllib finish sending: if its connection closed first, it would see only a reset."""

    async def discard() -> None:
        async for _ in request.stream():
            pass

    if request.headers.get("connection", "").lower() == "close" and "expect" not in request.headers:
        # Starlette raises RuntimeError for a body that has been read already.
        with suppress(RuntimeError, ClientDisconnect, asyncio.TimeoutError):
            await asyncio.wait_for(discard(), _DISCARD_TIMEOUT_S)
