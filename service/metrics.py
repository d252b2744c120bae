"""Latency by model and stage: Prometheus histograms since the start, and percentiles of recent requests."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from service.gpu_metrics import GpuCollector
from service.jobs import STAGES
from service.refusals import Refusal

WINDOW = 1024

# They start low because a small model takes about a millisecond on a GPU.
_BUCKETS_S = (0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.125, 0.25, 0.5, 1, 2.5, 10)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64)


@dataclass
class _Tally:
    requests: int = 0
    errors: int = 0
    recent_ms: deque[list[float]] = field(default_factory=lambda: deque(maxlen=WINDOW))


class Metrics:
    """For the event loop, but for `record_batch`. `model` is a bundle's name, and never a client's text."""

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

    def record_success(self, model: str, timings_ms: Sequence[Mapping[str, float]]) -> None:
        """One request, with a timing for each of its images."""
        tally = self._count(model, 200)
        for timing_ms in timings_ms:
            tally.recent_ms.append([timing_ms[stage] for stage in STAGES])
            for stage, histogram in self._histograms_of(model).items():
                histogram.observe(timing_ms[stage] / 1000)

    def record_error(self, model: str, refusal: Refusal, *, is_inference: bool) -> None:
        self._errors.labels(model, refusal.cause.value).inc()
        if is_inference:
            self._count(model, refusal.status).errors += 1

    def record_batch(self, model: str, rows: int) -> None:
        self._batches.labels(model).observe(rows)

    def record_dropped_frame(self, model: str) -> None:
        self._dropped.labels(model).inc()

    def summary(self, model: str) -> dict[str, Any]:
        tally = self._tallies.get(model) or _Tally()
        latency_ms = {}
        if tally.recent_ms:
            by_stage = np.percentile(np.array(tally.recent_ms), [50, 95, 99], axis=0).round(3).T.tolist()
            for stage, (p50, p95, p99) in zip(STAGES, by_stage, strict=True):
                latency_ms[stage] = {"p50": p50, "p95": p95, "p99": p99}
        return {
            "requests": tally.requests,
            "errors": tally.errors,
            "samples": len(tally.recent_ms),
            "latency_ms": latency_ms,
        }

    def exposition(self, depths: Mapping[str, int | None]) -> bytes:
        """`depths` has each known model's queue depth, or None if it is not serving. Any thread may ask."""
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
