"""Prometheus metrics, percentiles of recent requests, and Triton's per-model statistics."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, Protocol

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from service.errors import Cause
from service.telemetry.gpu import GpuCollector

STAGES = ("queue", "decode", "preprocess", "inference", "postprocess", "encode", "total")
# The number of recent requests that the percentiles cover.
WINDOW = 1024
_MAX_VERSIONS = 64  # Of one model, so that years of reloads do not fill the memory.

# They start low because a small model takes about a millisecond on a GPU.
_BUCKETS_S = (0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.125, 0.25, 0.5, 1, 2.5, 10)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64)


class _ReportedError(Protocol):
    cause: Cause
    status: int


@dataclass
class _Tally:
    requests: int = 0
    errors: int = 0
    # By version, the one that was first used longest ago first.
    recent_ms: dict[str | None, deque[list[float]]] = field(default_factory=dict)


class Metrics:
    """Call it from the event loop, except `record_batch` and `exposition`.

    `model` becomes a label, so it must be a bundle's name and never a client's text.
    """

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(GpuCollector())
        shared: dict[str, Any] = {"namespace": "quantrt", "registry": registry}
        self._requests = Counter(
            "requests", "Inference requests by HTTP status.", ["model", "status"], **shared
        )
        self._errors = Counter("errors", "Failures by cause, on every route.", ["model", "cause"], **shared)
        self._dropped = Counter("dropped_frames", "Stale frames of streams.", ["model"], **shared)
        self._durations = Histogram(
            "stage_duration_seconds", "Time in each stage.", ["model", "stage"], buckets=_BUCKETS_S, **shared
        )
        self._batches = Histogram(
            "batch_size", "Rows in a batch.", ["model"], buckets=_BATCH_BUCKETS, **shared
        )
        self._depth = Gauge("queue_depth", "Requests on which no work has begun.", ["model"], **shared)
        self._ready = Gauge("model_ready", "1 for a model that is serving.", ["model"], **shared)
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._histograms_of = cache(lambda model: {one: self._durations.labels(model, one) for one in STAGES})

    def record_success(
        self, model: str, timings_ms: Sequence[Mapping[str, float]], version: str | None = None
    ) -> None:
        """Record one request, with a timing for each of its images."""
        recent_ms = self._count(model, 200).recent_ms
        if version not in recent_ms:
            if len(recent_ms) == _MAX_VERSIONS:
                del recent_ms[next(iter(recent_ms))]
            recent_ms[version] = deque(maxlen=WINDOW)
        for timing_ms in timings_ms:
            recent_ms[version].append([timing_ms[stage] for stage in STAGES])
            for stage, histogram in self._histograms_of(model).items():
                histogram.observe(timing_ms[stage] / 1000)

    def record_error(self, model: str, refusal: _ReportedError, *, is_inference: bool) -> None:
        self._errors.labels(model, refusal.cause.value).inc()
        if is_inference:
            self._count(model, refusal.status).errors += 1

    def record_batch(self, model: str, rows: int) -> None:
        self._batches.labels(model).observe(rows)

    def record_dropped_frame(self, model: str) -> None:
        self._dropped.labels(model).inc()

    def summary(self, model: str, version: str | None = None) -> dict[str, Any]:
        """Return the totals of all versions, and the latency of one."""
        tally = self._tallies.get(model) or _Tally()
        return {"requests": tally.requests, "errors": tally.errors, **self.latency(model, version)}

    def latency(self, model: str, version: str | None) -> dict[str, Any]:
        recent_ms, latency_ms = (self._tallies.get(model) or _Tally()).recent_ms.get(version, ()), {}
        if recent_ms:
            by_stage = np.percentile(np.array(recent_ms), [50, 95, 99], axis=0).round(3).T.tolist()
            for stage, (p50, p95, p99) in zip(STAGES, by_stage, strict=True):
                latency_ms[stage] = {"p50": p50, "p95": p95, "p99": p99}
        return {"samples": len(recent_ms), "latency_ms": latency_ms}

    def exposition(self, depths: Mapping[str, int | None]) -> bytes:
        """Return Prometheus text. `depths` has each model's queue depth, or None if it is not serving."""
        self._depth.clear()
        self._ready.clear()
        for model, depth in depths.items():
            self._depth.labels(model).set(depth or 0)
            self._ready.labels(model).set(depth is not None)
        return generate_latest(self._registry)

    def _count(self, model: str, status: int) -> _Tally:
        self._requests.labels(model, status).inc()
        tally = self._tallies[model]
        tally.requests += 1
        return tally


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


class ModelStatistics:
    """Totals since a model version was loaded, in the format of Triton's statistics extension."""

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
