"""One model's queue and dynamic batching.

A batch is whatever is ready when a lane falls free, so an idle server adds no wait.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from quantrt.tensors import Tensors
from service.jobs import Answer, Job
from service.usage import Usage

_Batch = list[tuple[Job, Tensors]]


@dataclass(frozen=True)
class Capacity:
    workers: int
    lanes: int  # Inference calls that may overlap.
    max_batch: int
    on_cpu: bool


class Scheduler:
    """`pool` does the image work of every model."""

    def __init__(
        self, pool: Executor, capacity: Capacity, usage: Usage, on_batch: Callable[[int], None]
    ) -> None:
        self.capacity = capacity
        self.usage = usage
        self._pool = pool
        self._on_batch = on_batch
        # A thread that waits for a GPU is none of the pool's. On the CPU, the thread that prepared
        # a job runs it through: its tensors are still in the cache, and few outputs exist at once.
        self._lanes = None if capacity.on_cpu else ThreadPoolExecutor(capacity.lanes, "quantrt-lane")
        # Prepared tensors are far larger than files, so only enough to fill the lanes are made.
        self._max_active = capacity.workers + (0 if capacity.on_cpu else capacity.lanes * capacity.max_batch)
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._ready: deque[tuple[Job, Tensors]] = deque()
        self._active = self._busy_lanes = 0

    @property
    def depth(self) -> int:
        """Jobs on which no work has begun."""
        return len(self._waiting)

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._waiting.extend(jobs)
            self._advance()

    def shed(self) -> None:
        """Free the places of waiting jobs whose clients have left or run out of time."""
        with self._changed:
            unwanted = [job for job in self._waiting if job.ticket.withdrawn]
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

    def _advance(self) -> None:
        while self._waiting and self._active < self._max_active:
            self._active += 1
            self._pool.submit(self._prepare, self._waiting.popleft())

    def _prepare(self, job: Job) -> None:
        try:
            job.watch.lap("queue")
            job.ticket.check()
            self._ready.append((job, job.prepare()))
        except Exception as error:
            self._end(job, error)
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
        """The oldest job and those right behind it that fit. An empty batch frees the lane."""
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

    def _still_wanted(self, job: Job) -> bool:
        job.watch.lap("queue")
        try:
            job.ticket.check()
        except Exception as error:
            self._end(job, error)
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
                self._end(jobs[0], error)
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

    def _finish(self, job: Job, outputs: Tensors) -> None:
        if self._still_wanted(job):
            try:
                answer = job.finish(outputs)
            except Exception as error:
                self._end(job, error)
            else:
                self._end(job, answer)

    def _end(self, job: Job, outcome: Answer | Exception) -> None:
        with self._changed:
            self._active -= 1
            self._advance()
            self._changed.notify_all()
        if isinstance(outcome, Answer):
            self.usage.add_success(job.rows, job.watch.timing_ms)
            job.future.set_result(outcome)
        else:
            self.usage.add_failure(time.monotonic() - job.ticket.issued)
            job.future.set_exception(outcome)
