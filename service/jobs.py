"""One inference, as the scheduler sees it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from quantrt.runtime.model import Stopwatch
from quantrt.tensors import Tensors
from service.refusals import Cause, Refusal

STAGES = ("queue", "decode", "preprocess", "inference", "postprocess", "encode", "total")


@dataclass
class Ticket:
    """Whether anyone still waits for a request. All its jobs share one."""

    timeout_s: float
    issued: float = field(default_factory=time.monotonic)
    withdrawn: bool = False

    @property
    def remaining_s(self) -> float:
        return self.issued + self.timeout_s - time.monotonic()

    def late(self) -> Refusal:
        return Refusal(
            Cause.DEADLINE,
            f"No result within {1000 * self.timeout_s:g} ms. Send less at once, or allow more time.",
        )

    def check(self) -> None:
        if self.remaining_s <= 0:
            raise self.late()
        if self.withdrawn:
            raise Refusal(Cause.CLIENT_GONE, "The client left before its reply.")


@dataclass(frozen=True)
class Answer:
    content: bytes | dict[str, Any]
    media_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)


class Job(ABC):
    """`prepare`, `infer` and `finish` run in turn, on threads of the scheduler's choosing."""

    # Jobs with equal keys may share a batch, where each takes `rows` places. None runs alone.
    batch_key: Hashable = None
    rows = 1

    def __init__(self, ticket: Ticket, unpacking_ms: float = 0) -> None:
        self.ticket = ticket
        self.watch = Stopwatch()
        self.watch.timing_ms.update(dict.fromkeys(STAGES, 0.0), decode=unpacking_ms)
        self.future: Future[Answer] = Future()

    @abstractmethod
    def prepare(self) -> Tensors: ...

    @abstractmethod
    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run what this job and others of its key have prepared."""

    @abstractmethod
    def finish(self, outputs: Tensors) -> Answer: ...

    def stop_watch(self) -> dict[str, float]:
        self.watch.lap("encode")
        self.watch.timing_ms["total"] = round(sum(self.watch.timing_ms.values()), 3)
        return self.watch.timing_ms
