"""Measure a loaded model's per-stage latency and its throughput, and format the results."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg
from pydantic import BaseModel

from quantrt.runtime.model import Model, Stopwatch
from quantrt.runtime.tensorrt.backend import BundleBackend, GpuBackend
from quantrt.tensors import FREE, Tensors
from quantrt.vision.images import as_rgb

Timing = dict[str, float]
GPU, TOTAL = "gpu", "total"
_PROFILE_RUNS = 10

# Two runs of one engine differ by about this much.
_NOISE = 1.03
_LISTED = 5


class Stage(BaseModel):
    mean_ms: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    per_second: float  # Of this stage alone, on one thread.

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Stage":
        p50, p95, p99 = np.percentile(times_ms, [50, 95, 99]).round(3).tolist()
        mean = float(np.mean(times_ms))
        rate = round(1000 / max(mean, 1e-3), 1)
        return cls(mean_ms=round(mean, 3), p50_ms=p50, p95_ms=p95, p99_ms=p99, per_second=rate)


class Measurement(BaseModel):
    backend: str
    precision: str
    stages: dict[str, Stage]
    concurrency: int
    requests_per_second: float
    layers_ms: dict[str, float] = {}
    conversions_ms: dict[str, float] = {}


def synthetic_jpeg() -> bytes:
    """Return a 1080p JPEG with about the file size of a photograph."""
    coarse = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    return bytes(simplejpeg.encode_jpeg(coarse.repeat(12, axis=0).repeat(12, axis=1), quality=80))


def measure(model: Model, precision: str, picture: bytes, *, runs: int, warm_up: int) -> Measurement:
    """Time `runs` requests for the encoded image.

    On a GPU the profiler stays attached: close the model after.
    """
    feeds = model.prepare(as_rgb(picture))[0] if model.task else _blank_feeds(model)

    def request() -> Timing:
        return model.predict(picture).timing_ms if model.task else _run(model, feeds)

    timings = _repeat(lambda: _with_total(request), runs, warm_up)
    stages = {name: Stage.of([one[name] for one in timings]) for name in timings[0]}
    with ThreadPoolExecutor(model.concurrency) as pool:
        start = time.perf_counter()
        list(pool.map(lambda _: request(), range(runs)))
        rate = round(runs / (time.perf_counter() - start), 1)
    result = Measurement(
        backend=model.backend.description,
        precision=precision,
        stages=stages,
        concurrency=model.concurrency,
        requests_per_second=rate,
    )
    if isinstance(engine := model.image_backend, GpuBackend):
        filled = {
            name: np.resize(feeds[name], (one.min[:1] + feeds[name].shape[1:]))
            for name, one in engine.profile.items()
        }
        _add_gpu_times(result, engine, filled, runs, warm_up)
    return result


def _add_gpu_times(result: Measurement, engine: GpuBackend, feeds: Tensors, runs: int, warm_up: int) -> None:
    timings = _repeat(lambda: {GPU: engine.run_timed(feeds)[1]}, runs, warm_up)
    result.stages[GPU] = Stage.of([one[GPU] for one in timings])
    times = engine.layer_times_ms(feeds, _PROFILE_RUNS)
    result.layers_ms = {name: round(times[name], 4) for name in sorted(times, key=lambda name: -times[name])}
    layers = engine.record.layers if isinstance(engine, BundleBackend) else []
    converting = {layer.name for layer in layers if layer.kind == "Reformat"}
    result.conversions_ms = {
        name: ms for name, ms in result.layers_ms.items() if name in converting or name.startswith("Reformat")
    }


def _repeat(request: Callable[[], Timing], runs: int, warm_up: int) -> list[Timing]:
    return [request() for _ in range(warm_up + runs)][warm_up:]


def _with_total(request: Callable[[], Timing]) -> Timing:
    timing = request()
    return {**timing, TOTAL: sum(timing.values())}


def _run(model: Model, feeds: Tensors) -> Timing:
    watch = Stopwatch()
    model.run(feeds)
    watch.lap("inference")
    return watch.timing_ms


def _blank_feeds(model: Model) -> Tensors:
    manifest = model.bundle.manifest
    shapes = {spec.name: manifest.sample_shapes.get(spec.name, spec.shape) for spec in manifest.inputs}
    if isinstance(model.backend, GpuBackend):
        shapes = {name: one.opt for name, one in model.backend.profile.items()}
    return {
        spec.name: np.ones([1 if size == FREE else size for size in shapes[spec.name]], spec.dtype)
        for spec in manifest.inputs
    }


def verdict(int8: Measurement, fp16: Measurement) -> str:
    """Compare the GPU times of an INT8 and an FP16 engine in one sentence."""
    own, other = (max(one.stages[GPU].p50_ms, 1e-3) for one in (int8, fp16))
    times = f"{own:.2f} ms against {other:.2f} ms on the GPU"
    if other > _NOISE * own:
        return f"INT8 is {other / own:.2f} times as fast as FP16: {times}."
    opening = "FP16 wins: INT8 takes" if own > _NOISE * other else "INT8 is no faster than FP16:"
    return f"{opening} {times}. Run quantrt tune to serve the faster one, or rebuild with --precision fp16."


def describe(measurements: Sequence[Measurement]) -> str:
    """Format measurements as tables for the terminal."""
    lines = [line for one in measurements for line in (*_table(one), *_conversions(one), "")]
    if len(measurements) == 2:
        lines.append(verdict(*measurements))
    elif GPU not in measurements[0].stages:
        lines.append("These are CPU times. They do not predict GPU times, or INT8 against FP16.")
    return "\n".join(lines).rstrip()


def _table(one: Measurement) -> list[str]:
    rows = [
        f"  {name:<12}{s.p50_ms:>10.2f}{s.p95_ms:>10.2f}{s.p99_ms:>10.2f}{s.per_second:>12.1f}"
        for name, s in one.stages.items()
    ]
    return [
        f"{one.precision.upper()}, {one.backend}",
        f"  {'stage':<12}{'p50 ms':>10}{'p95 ms':>10}{'p99 ms':>10}{'per second':>12}",
        *rows,
        f"  {one.requests_per_second:.1f} requests per second, {one.concurrency} at a time",
    ]


def _conversions(one: Measurement) -> list[str]:
    if not one.conversions_ms:
        return []
    share = sum(one.conversions_ms.values()) / max(sum(one.layers_ms.values()), 1e-9)
    return [
        f"  Reformat layers: {len(one.conversions_ms)}, with {share:.0%} of the layer time. Slowest:",
        *(f"    {ms:8.3f} ms  {name}" for name, ms in list(one.conversions_ms.items())[:_LISTED]),
    ]
