"""The state that all routes share, and the hand-over of jobs from the event loop to a scheduler."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request

from service.errors import Cause, RequestError
from service.models.repository import ModelRepository
from service.models.served import ServedModel
from service.scheduling.resources import worker_count
from service.scheduling.scheduler import AnyJob, Deadline, Scheduler
from service.settings import ServerSettings
from service.telemetry.metrics import Metrics

T = TypeVar("T")
J = TypeVar("J", bound=AnyJob)

# The key in an ASGI scope of a function that takes the body's next chunk, or raises RequestError.
BODY_SINK = "quantrt.body_sink"


class BodyBudget:
    """Limits the size, upload time and total memory of request bodies. Use it from the event loop only."""

    def __init__(self, settings: ServerSettings) -> None:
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
                raise RequestError(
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
                raise RequestError(Cause.QUEUE_FULL, "Too many uploads are in progress. Try again.")
            taken += size
            self.held_bytes += size

        try:
            yield take
        finally:
            self.held_bytes -= taken

    def check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise RequestError(
                Cause.TOO_LARGE,
                f"The body is over the limit of {self._settings.max_body_mib} MiB. "
                "Send a smaller one, or raise --max-body-mib.",
            )

    async def _receive(self, request: Request, take: Callable[[int], None]) -> bytes:
        chunks: list[bytes] = []
        size = 0

        def add(chunk: bytes) -> None:
            nonlocal size
            self.check_size(size + len(chunk))  # A chunked upload declares no length.
            take(len(chunk))
            size += len(chunk)
            chunks.append(chunk)

        request.scope[BODY_SINK] = add
        try:
            async for chunk in request.stream():
                add(chunk)
        finally:
            del request.scope[BODY_SINK]
        return b"".join(chunks)


@dataclass(frozen=True)
class ServerContext:
    settings: ServerSettings
    repository: ModelRepository
    metrics: Metrics
    bodies: BodyBudget
    pool: Executor
    loader: Executor  # Runs the repository's loads and unloads, one at a time.
    stopping: threading.Event = field(default_factory=threading.Event)

    @property
    def is_live(self) -> bool:
        return all(each.model.healthy for each in self.repository)

    @property
    def is_ready(self) -> bool:
        serving = self.repository.started and not self.stopping.is_set()
        return serving and bool(list(self.repository)) and self.is_live

    async def in_pool(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.pool.submit(work))


@contextmanager
def open_context(settings: ServerSettings, loader: Executor) -> Iterator[ServerContext]:
    metrics = Metrics()
    # The heavy steps release the GIL, and one process means one CUDA context.
    with (
        ThreadPoolExecutor(worker_count(settings), "quantrt-worker") as pool,
        ModelRepository(settings, pool, metrics.record_batch) as repository,
    ):
        yield ServerContext(settings, repository, metrics, BodyBudget(settings), pool, loader)


def check_queue(context: ServerContext, served: ServedModel, *, tensors: bool = False) -> Scheduler:
    """Return the scheduler that takes this kind of job. Raise RequestError if it is full or has failed."""
    scheduler = served.tensor_scheduler if tensors else served.scheduler
    if not served.model.healthy:
        raise RequestError(
            Cause.UNAVAILABLE, f"The device of '{served.name}' has failed. Restart the server."
        )
    if (waiting := scheduler.depth) >= context.settings.max_queue:
        raise RequestError(
            Cause.QUEUE_FULL, f"{waiting} requests are already queued for '{served.name}'. Try again."
        )
    return scheduler


def start_deadline(context: ServerContext, timeout_s: float | None) -> Deadline:
    """A client may ask for less time than the server allows, but not for more."""
    return Deadline(min(timeout_s or float("inf"), context.settings.request_timeout))


async def run_jobs(
    context: ServerContext,
    target: tuple[str, str | None],
    make_jobs: Callable[[ServedModel], Sequence[J]],
    client_gone: Callable[[], Awaitable[object]],
    *,
    tensors: bool = False,
) -> Sequence[J]:
    """Queue one request's jobs and return them once all have succeeded. Otherwise raise the first error.

    `target` is a name and a version. It is looked up again, since a reload may happen during an upload.
    """
    with context.repository.holding(*target) as served:
        scheduler = check_queue(context, served, tensors=tensors)
        jobs = make_jobs(served)
        scheduler.submit(jobs)
    deadline = jobs[0].deadline
    ended = _all_ended(jobs)
    gone: asyncio.Future[Any] = asyncio.ensure_future(client_gone())
    try:
        await asyncio.wait([ended, gone], timeout=deadline.remaining_s, return_when=asyncio.FIRST_COMPLETED)
        if not ended.done():
            raise RequestError(Cause.CLIENT_GONE, "The client left.") if gone.done() else deadline.late()
        for job in jobs:
            job.future.result()
    finally:
        gone.cancel()
        if not ended.done():
            deadline.withdrawn = True
            scheduler.shed()
    context.metrics.record_success(served.name, [job.watch.timing_ms for job in jobs], served.version)
    return jobs


def _all_ended(jobs: Sequence[AnyJob]) -> asyncio.Future[None]:
    """Unlike asyncio.wrap_future, this never cancels a job under the thread that runs it."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    left, deadline = len(jobs), jobs[0].deadline

    def count_down() -> None:
        nonlocal left
        left -= 1
        if not left:
            ended.set_result(None)

    def wake(_: object) -> None:
        if not deadline.withdrawn:  # After a stop there is no loop to wake.
            loop.call_soon_threadsafe(count_down)

    for job in jobs:
        job.future.add_done_callback(wake)
    return ended
