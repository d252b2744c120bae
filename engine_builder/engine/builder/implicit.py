"""Implicit quantization, up to TensorRT 10: a float graph, with scales from a cache or a calibrator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.data.samples import Samples, open_samples
from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.job import CALIBRATED, BuilderRequest
from engine_builder.engine.serving_graph.derive import ServingGraph
from engine_builder.engine.serving_graph.pixels import as_pixels
from engine_builder.quantize.caches.formats import format_tensorrt, header_for, read_cache
from engine_builder.quantize.caches.scales import complete_scales, layers_without_scales
from quantrt.bundle import CALIBRATION_CACHE
from quantrt.console import count
from quantrt.errors import InputError, MachineError, QuantrtError
from quantrt.options import Calibrator
from quantrt.runtime.tensorrt.cuda import Stream
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors


def open_data(job: BuilderRequest) -> Samples | None:
    """Open the data given with --calib, if any."""
    manifest, path = job.manifest, job.options.settings.calib
    pipeline = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs) if manifest.spec else None
    return open_samples(Path(path), manifest.inputs, pipeline) if path else None


def cache_for(job: BuilderRequest, graph: gs.Graph, samples: Samples | None) -> tuple[bytes, list[str]]:
    """Return the bundle's calibration cache with this TensorRT's header, and notes for the user.

    Missing scales are measured on `samples`.
    """
    known = read_cache(job.bundle / CALIBRATION_CACHE).scales
    float_layers = job.manifest.coverage.float_layers
    scales = complete_scales(graph, known, samples, float_layers)
    notes = []
    if lacking := layers_without_scales(graph, scales, float_layers):
        notes.append(
            f"The cache has no scale for an input or output of {count(len(lacking), 'layer')}, first "
            f"'{lacking[0]}', which will run in FP16. Add --calib with typical inputs to measure them."
        )
    return format_tensorrt(scales, header_for(job.builder.version)).encode(), notes


def batches_of(job: BuilderRequest, serving: ServingGraph, samples: Samples) -> Iterator[Tensors]:
    """Yield calibration batches at the profile's opt shape, padding the last by repeating its samples."""
    spec, wanted = job.manifest.spec, {name: shapes.opt for name, shapes in serving.profile.items()}
    pending: list[Tensors] = []
    for index, feeds in enumerate(samples):
        if serving.takes_pixels and spec is not None:
            feeds = {name: as_pixels(next(iter(feeds.values())), spec.preprocess) for name in wanted}
        for name, shape in wanted.items():
            if feeds[name].shape[1:] != shape[1:]:
                raise InputError(
                    f"Sample {index + 1} gives '{name}' the shape {list(feeds[name].shape)}, and TensorRT's "
                    f"calibrator runs at {list(shape)} only. Give data of that size, or drop --calibrator."
                )
        pending.append(feeds)
        joined = {name: np.concatenate([np.atleast_1d(one[name]) for one in pending]) for name in wanted}
        if index == len(samples) - 1 or all(joined[n].size >= np.prod(s) for n, s in wanted.items()):
            yield {name: np.resize(joined[name], shape) for name, shape in wanted.items()}
            pending = []


class _Feeder:
    """Calibrator callbacks. TensorRT only prints an exception raised in one, so it is saved in `error`."""

    def setup(self, cache: bytes | None, batches: Iterator[Tensors], stream: Stream | None) -> None:
        self.cache, self.batches, self.stream = cache, batches, stream
        self.error: BaseException | None = None
        self.written: bytes | None = None
        self.buffers: dict[str, Any] = {}

    def get_batch_size(self) -> int:
        return 1  # With an explicit batch dimension, the profile decides.

    def get_batch(self, names: list[str]) -> list[int] | None:
        try:
            if self.cache is not None:
                raise MachineError(
                    "TensorRT refused the calibration cache and asked for data. "
                    "Build with --calibrator entropy --calib DIR, or without --implicit and --dla."
                )
            feeds = None if self.error else next(self.batches, None)
            return None if feeds is None else [self._upload(name, feeds[name]) for name in names]
        except BaseException as error:
            self.error = error
            return None

    def _upload(self, name: str, array: np.ndarray) -> int:
        assert self.stream is not None
        if name not in self.buffers:
            self.buffers[name] = self.stream.allocate(array.nbytes, mapped=False)
        buffer = self.buffers[name]
        buffer.host[:] = np.frombuffer(array.tobytes(), np.uint8)
        buffer.upload(array.nbytes)
        self.stream.synchronize()  # TensorRT reads it on another stream.
        return int(buffer.address)

    def read_calibration_cache(self) -> bytes | None:
        return self.cache

    def write_calibration_cache(self, cache: Any) -> None:
        self.written = bytes(cache)


@contextmanager
def calibrator(kit: Toolkit, cache: bytes | None, batches: Iterator[Tensors]) -> Iterator[Any]:
    """Yield a calibrator that supplies `cache`, or else `batches`. Re-raise any callback error on exit."""
    if cache is None and kit.stream is None:
        raise MachineError("TensorRT's calibrator is fed through pycuda or cuda-python. Install one of them.")
    min_max = kit.job.options.settings.calibrator == Calibrator.MINMAX
    base = kit.trt.IInt8MinMaxCalibrator if min_max else kit.trt.IInt8EntropyCalibrator2
    feeder = type("Calibrator", (_Feeder, base), {})()
    if not hasattr(kit.trt.DataType, "INT64"):
        batches = map(_without_int64, batches)
    feeder.setup(cache, batches, kit.stream)
    with ExitStack() as cleanup:
        cleanup.callback(lambda: [buffer.free() for buffer in feeder.buffers.values()])
        cleanup.callback(lambda: _raise_kept(feeder.error))
        yield feeder
    if written := feeder.written or cache:
        (kit.scratch / CALIBRATED).write_bytes(written)


def _without_int64(feeds: Tensors) -> Tensors:
    """Cast int64 feeds to int32, which is how TensorRT 8 parses the input and reads the buffer."""
    return {name: one.astype(np.int32) if one.dtype == np.int64 else one for name, one in feeds.items()}


def _raise_kept(error: BaseException | None) -> None:
    if isinstance(error, QuantrtError):
        raise error
    if error is not None:
        raise MachineError(f"Calibration stopped halfway, so no engine was kept: {error!r}") from error
