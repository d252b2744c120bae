"""A pool of execution contexts, each with its own thread and stream, so that copies overlap compute."""

import os
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from queue import LifoQueue, SimpleQueue
from typing import Any, Generic, TypeVar

from quantrt.errors import InputError, MachineError
from quantrt.runtime.tensorrt.cuda import Stream
from quantrt.runtime.tensorrt.execution import Execution, open_execution
from quantrt.runtime.tensorrt.machine import free_host_bytes
from quantrt.runtime.tensorrt.plans import LoadedPlan, PlanFile

Resource = TypeVar("Resource")
Result = TypeVar("Result")

# A further context only hides copies, so it may take no more than this share of the free memory.
_SPARE_SHARE = 1 / 8
# A sticky error ruins the primary context, and with it every model of the process.
_context_lost = threading.Event()


def gpu_is_lost() -> bool:
    """Return whether a sticky CUDA error has made the GPU unusable for this process."""
    return _context_lost.is_set()


class OwnerThread(Generic[Resource]):
    """A thread that alone opens, uses and closes one resource, since CUDA state belongs to a thread.

    Callers block until their work is done, so the queue is never longer than their number.
    """

    def __init__(self, opener: Callable[[], AbstractContextManager[Resource]], name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[Resource], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._pid = os.getpid()
        opened: Future[None] = Future()
        # A daemon, because Python waits for other threads before it runs the exit hook that closes this one.
        self._thread = threading.Thread(target=self._serve, args=(opener, opened), name=name, daemon=True)
        self._thread.start()
        try:
            opened.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[Resource], Result]) -> Result:
        if os.getpid() != self._pid:
            raise MachineError("CUDA does not survive a fork. Load the model in the process that uses it.")
        done: Future[Result] = Future()
        with self._lock:
            if self._closed:
                raise InputError("This model has been closed. Load it again.")
            self._jobs.put((work, done))
        return done.result()

    def close(self) -> None:
        """Finish the queued work and close the resource. Safe to call twice, and from any thread."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        # The garbage collector can call this on the owner thread itself.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, opener: Callable[[], AbstractContextManager[Resource]], opened: Future[None]) -> None:
        try:
            with opener() as resource:
                opened.set_result(None)
                while (job := self._jobs.get()) is not None:
                    _attempt(resource, *job)
                    del job  # An idle thread should not keep the last request's arrays alive.
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(_without_locals(error))


def _attempt(resource: Resource, work: Callable[[Resource], Any], done: Future[Any]) -> None:
    try:
        done.set_result(work(resource))
    except BaseException as error:
        done.set_exception(_without_locals(error))


def _without_locals(error: BaseException) -> BaseException:
    """Clear the traceback's frames, which would carry CUDA objects to a thread that cannot free them."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


class ContextPool:
    """Up to `count` execution contexts for one plan, as memory allows. `call` runs work on an idle one."""

    def __init__(self, trt: Any, open_stream: Callable[[], Stream], file: PlanFile, count: int) -> None:
        self._owners: list[OwnerThread[Execution]] = []
        # Last in, first out: one caller always gets the same context, with its captured graph.
        self._idle: LifoQueue[OwnerThread[Execution]] = LifoQueue()
        # Runs at exit too: pycuda aborts a process that ends with a context pushed.
        self._finalizer = weakref.finalize(self, _close, self._owners)
        source: PlanFile | LoadedPlan = file
        try:
            for _ in range(count):
                owner = OwnerThread(partial(open_execution, trt, open_stream, source), "tensorrt")
                self._owners.append(owner)
                self._idle.put(owner)
                self.plan, self.binding = owner.call(lambda one: (one.plan, one.stream.binding))
                source = self.plan if self.plan.shareable else file
                if not owner.call(_has_room_for_another):
                    break
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return len(self._owners)

    @property
    def healthy(self) -> bool:
        return not _context_lost.is_set()

    def call(self, work: Callable[[Execution], Result]) -> Result:
        if not self.healthy:
            raise MachineError("An earlier CUDA error left the GPU unusable here. Restart this process.")
        owner = self._idle.get()
        try:
            return owner.call(partial(_watched, work))
        finally:
            self._idle.put(owner)

    def close(self) -> None:
        _close(self._owners)


def _has_room_for_another(execution: Execution) -> bool:
    plan, stream = execution.plan, execution.stream
    needed = execution.memory_bytes + (0 if plan.shareable else plan.file.path.stat().st_size)
    # On a Jetson, CUDA leaves the page cache out of its free memory.
    free = free_host_bytes() if stream.integrated else None
    return needed <= _SPARE_SHARE * (stream.free_bytes() if free is None else free)


def _close(owners: list[OwnerThread[Execution]]) -> None:
    for owner in reversed(owners):  # The first one holds the engine that the others use.
        owner.close()


def _watched(work: Callable[[Execution], Result], execution: Execution) -> Result:
    try:
        return work(execution)
    except InputError:
        raise
    except Exception as error:
        try:
            execution.stream.synchronize()  # An idle stream fails again only if the error is sticky.
        except Exception:
            _context_lost.set()
            raise MachineError(
                f"CUDA cannot recover from this error: {error}\nRestart this process."
            ) from error
        raise
