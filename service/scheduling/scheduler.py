"""One model's queue and dynamic batching.

A lane is a slot for one inference call. A batch is whatever is ready when a lane becomes free, so an idle
server adds no wait.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from quantrt.runtime.model import Stopwatch
from quantrt.tensors import Tensors
from service.errors import Cause, RequestError
from service.telemetry.metrics import STAGES, ModelStatistics

R = TypeVar("R")


@dataclass
class Deadline:
    """A request's time limit, and whether its client still waits. All jobs of a request share one."""

    timeout_s: float
    issued: float = field(default_factory=time.monotonic)
    withdrawn: bool = False

    @property
    def remaining_s(self) -> float:
        return self.issued + self.timeout_s - time.monotonic()

    def late(self) -> RequestError:
        return RequestError(
            Cause.DEADLINE,
            f"No result within {1000 * self.timeout_s:g} ms. Send less at once, or allow more time.",
        )

    def check(self) -> None:
        if self.remaining_s <= 0:
            raise self.late()
        if self.withdrawn:
            raise RequestError(Cause.CLIENT_GONE, "The client left before its reply.")


class InferenceJob(ABC, Generic[R]):
    """One inference. The scheduler calls `prepare`, `infer` and `finish` in turn, on any of its threads."""

    # Jobs with equal keys may share a batch, where each takes `rows` places. None runs alone.
    batch_key: Hashable = None
    rows = 1
    # The tiles besides its first that have not started. Each counts against the queue, as a job would.
    waiting_tiles = 0

    def __init__(self, deadline: Deadline, unpacking_ms: float = 0) -> None:
        self.deadline = deadline
        self.watch = Stopwatch()
        self.watch.timing_ms.update(dict.fromkeys(STAGES, 0.0), decode=unpacking_ms)
        self.future: Future[R] = Future()

    @abstractmethod
    def prepare(self) -> Tensors: ...

    @abstractmethod
    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run the inputs that this job and others with the same `batch_key` have prepared."""

    @abstractmethod
    def finish(self, outputs: Tensors) -> R: ...

    def stop_watch(self) -> dict[str, float]:
        self.watch.lap("encode")
        self.watch.timing_ms["total"] = round(sum(self.watch.timing_ms.values()), 3)
        return self.watch.timing_ms


AnyJob = InferenceJob[Any]
_Batch = list[tuple[AnyJob, Tensors]]


@dataclass(frozen=True)
class Capacity:
    workers: int
    lanes: int  # Inference calls that may overlap.
    max_batch: int
    on_cpu: bool


class Scheduler:
    """Runs one model's jobs. `pool` is shared by all models, for pre- and post-processing."""

    def __init__(
        self, pool: Executor, capacity: Capacity, usage: ModelStatistics, on_batch: Callable[[int], None]
    ) -> None:
        self.capacity = capacity
        self.usage = usage
        self._pool = pool
        self._on_batch = on_batch
        # A thread that waits for a GPU must not block the pool. On the CPU, the thread that prepared
        # a job runs it through: its tensors are still in the cache, and few outputs exist at once.
        self._lanes = None if capacity.on_cpu else ThreadPoolExecutor(capacity.lanes, "quantrt-lane")
        # Prepared tensors are far larger than files, so only enough to fill the lanes are made.
        self._max_active = capacity.workers + (0 if capacity.on_cpu else capacity.lanes * capacity.max_batch)
        self._changed = threading.Condition()
        self._waiting: deque[AnyJob] = deque()
        self._ready: deque[tuple[AnyJob, Tensors]] = deque()
        self._active = self._busy_lanes = 0
        self._tiled: dict[Future[Any], AnyJob] = {}

    @property
    def depth(self) -> int:
        """The number of jobs and tiles that have not started."""
        return len(self._waiting) + sum(job.waiting_tiles for job in self._tiled.copy().values())

    def submit(self, jobs: Sequence[AnyJob]) -> None:
        for job in jobs:
            if job.waiting_tiles:
                self._tiled[job.future] = job
                job.future.add_done_callback(self._forget)
        with self._changed:
            self._waiting.extend(jobs)
            self._advance()

    def shed(self) -> None:
        """Remove the waiting jobs whose clients have left or run out of time."""
        with self._changed:
            unwanted = [job for job in self._waiting if job.deadline.withdrawn]
            for job in unwanted:
                self._waiting.remove(job)
                job.future.cancel()
                self.usage.add_failure(0)

    def drain(self) -> None:
        """Return when every job has ended. No more may be submitted."""
        with self._changed:
            self._changed.wait_for(lambda: not self._active and not self._busy_lanes)
        if self._lanes:
            self._lanes.shutdown()

    def _forget(self, ended: Future[Any]) -> None:
        del self._tiled[ended]

    def _advance(self) -> None:
        while self._waiting and self._active < self._max_active:
            self._active += 1
            self._pool.submit(self._prepare, self._waiting.popleft())

    def _prepare(self, job: AnyJob) -> None:
        try:
            job.watch.lap("queue")
            job.deadline.check()
            self._ready.append((job, job.prepare()))
        except Exception as error:
            self._fail(job, error)
            return
        with self._changed:
            if self._busy_lanes == self.capacity.lanes or not self._ready:
                return
            self._busy_lanes += 1
        if self._lanes:
            self._lanes.submit(self._work_lane)
        else:
            self._work_lane()

    def _work_lane(self) -> None:
        while batch := self._next_batch():
            self._run([entry for entry in batch if self._still_wanted(entry[0])])

    def _next_batch(self) -> _Batch:
        """Take the oldest job and the following ones that fit. An empty batch frees the lane."""
        with self._changed:
            if not self._ready:
                self._busy_lanes -= 1
                self._changed.notify_all()
                return []
            batch = [self._ready.popleft()]
            key, rows = batch[0][0].batch_key, batch[0][0].rows
            while key is not None and self._ready and self._ready[0][0].batch_key == key:
                rows += self._ready[0][0].rows
                if rows > self.capacity.max_batch:
                    break
                batch.append(self._ready.popleft())
            return batch

    def _still_wanted(self, job: AnyJob) -> bool:
        job.watch.lap("queue")
        try:
            job.deadline.check()
        except Exception as error:
            self._fail(job, error)
            return False
        return True

    def _run(self, batch: _Batch) -> None:
        if not batch:
            return
        jobs, started = [job for job, _ in batch], time.perf_counter()
        try:
            pairs = list(zip(jobs, jobs[0].infer([feeds for _, feeds in batch]), strict=True))
        except Exception as error:
            if len(batch) == 1:
                self._fail(jobs[0], error)
            else:  # One request's fault must not fail its neighbours.
                for entry in batch:
                    self._run([entry])
            return
        rows = sum(job.rows for job in jobs)
        self.usage.add_batch(rows, time.perf_counter() - started)
        self._on_batch(rows)
        for job in jobs:
            job.watch.lap("inference")
        for job, outputs in pairs:
            if self._lanes:
                self._pool.submit(self._finish, job, outputs)
            else:
                self._finish(job, outputs)

    def _finish(self, job: AnyJob, outputs: Tensors) -> None:
        if self._still_wanted(job):
            try:
                result = job.finish(outputs)
            except Exception as error:
                self._fail(job, error)
            else:
                self._release()
                self.usage.add_success(job.rows, job.watch.timing_ms)
                job.future.set_result(result)

    def _fail(self, job: AnyJob, error: Exception) -> None:
        self._release()
        self.usage.add_failure(time.monotonic() - job.deadline.issued)
        job.future.set_exception(error)

    def _release(self) -> None:
        with self._changed:
            self._active -= 1
            self._advance()
            self._changed.notify_all()
