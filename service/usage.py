"""Sums since a model version was loaded, in the shape of Triton's statistics extension."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

_PHASES = {
    "success": ("total",),
    "queue": ("queue",),
    "compute_input": ("decode", "preprocess"),
    "compute_infer": ("inference",),
    "compute_output": ("postprocess", "encode"),
}


@dataclass
class _Sum:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * 1e9)


class Usage:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._phases = {name: _Sum() for name in (*_PHASES, "fail", "cache_hit", "cache_miss")}
        self._batches: defaultdict[int, _Sum] = defaultdict(_Sum)
        self._rows = self._last_ms = 0

    def add_success(self, rows: int, timing_ms: Mapping[str, float]) -> None:
        with self._lock:
            self._rows += rows
            self._last_ms = round(1000 * time.time())
            for phase, stages in _PHASES.items():
                self._phases[phase].add(sum(timing_ms[stage] for stage in stages) / 1000)

    def add_failure(self, seconds: float) -> None:
        with self._lock:
            self._phases["fail"].add(seconds)

    def add_batch(self, rows: int, seconds: float) -> None:
        with self._lock:
            self._batches[rows].add(seconds)

    def to_dict(self) -> dict[str, Any]:
        with self._lock:
            return {
                "last_inference": self._last_ms,
                "inference_count": self._rows,
                "execution_count": sum(each.count for each in self._batches.values()),
                "inference_stats": {name: asdict(each) for name, each in self._phases.items()},
                "batch_stats": [
                    {
                        "batch_size": size,
                        # Images are prepared and finished one by one, outside the batch.
                        "compute_input": asdict(_Sum(each.count)),
                        "compute_infer": asdict(each),
                        "compute_output": asdict(_Sum(each.count)),
                    }
                    for size, each in sorted(self._batches.items())
                ],
            }
