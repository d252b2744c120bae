"""Time engines against each other with CUDA events."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from quantrt.runtime.tensorrt.backend import GpuBackend
from quantrt.tensors import Tensors

_RUNS_PER_TURN = 25
# A GPU that has idled during a load needs time to raise its clocks, and a CUDA graph needs three runs.
_WARM_UP_S, _MIN_WARM_UP_RUNS, _MAX_WARM_UP_PER_RUN = 0.5, 4, 10


def turns(names: Sequence[str], runs: int) -> Iterator[tuple[str, int]]:
    """Yield (name, runs) for each turn. Every other round is reversed, so that a drifting clock cancels."""
    rounds = min(2 * math.ceil(runs / (2 * _RUNS_PER_TURN)), runs)
    for index in range(rounds):
        for name in reversed(names) if index % 2 else names:
            yield name, len(range(index, runs, rounds))


def time_turn(open_engine: Callable[[], GpuBackend], feeds: Tensors, runs: int) -> list[float]:
    """Load an engine, warm it up, and return the GPU time of each run in milliseconds.

    The engine is closed again, since a small board may have memory for only one.
    """
    with closing(open_engine()) as engine:
        end = time.monotonic() + _WARM_UP_S
        for index in range(_MAX_WARM_UP_PER_RUN * runs):
            if index >= _MIN_WARM_UP_RUNS and time.monotonic() > end:
                break
            engine.run_timed(feeds)
        return [engine.run_timed(feeds)[1] for _ in range(runs)]
