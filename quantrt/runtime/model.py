"""A loaded bundle."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantrt.bundle import Bundle
from quantrt.errors import InputError, VerdictError
from quantrt.options import BackendChoice
from quantrt.runtime.backend import Backend
from quantrt.runtime.foreign import engine_files, open_foreign
from quantrt.runtime.image_backend import PictureBackend, open_on_gpu
from quantrt.runtime.select import open_backend, wants_gpu
from quantrt.runtime.tensorrt.backend import GpuBackend
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, Array, Tensors
from quantrt.vision.decoders import BoxDecoder, Decoder, Result
from quantrt.vision.draw import draw
from quantrt.vision.images import ImageSource, as_rgb
from quantrt.vision.preprocess import Framing

_CPU_BATCH = 8


class Stopwatch:
    """The milliseconds between laps, by stage name. A stage that comes twice adds up."""

    def __init__(self) -> None:
        self.timing_ms: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.timing_ms[stage] = round(self.timing_ms.get(stage, 0) + 1000 * (now - self._last), 3)
        self._last = now


@dataclass(frozen=True, eq=False)
class Prediction:
    result: Result
    image_rgb: Array
    labels: Sequence[str]
    model: str
    backend: str
    timing_ms: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        """The JSON that the server and `quantrt predict` give."""
        height, width = self.image_rgb.shape[:2]
        return {
            **self.result.to_dict(self.labels),
            "image": {"width": width, "height": height},
            "model": self.model,
            "backend": self.backend,
            "timing_ms": dict(self.timing_ms),
        }

    def draw(self) -> Array:
        """The picture with the result drawn over it, as uint8 RGB."""
        return draw(self.image_rgb, self.result, self.labels)


class Model:
    """Safe to call from many threads. Close it, or use it in a `with` block, to free the device."""

    def __init__(self, bundle: Bundle, backend: Backend, name: str | None = None) -> None:
        self.bundle = bundle
        self.backend = backend
        self.name = name or bundle.name
        manifest = bundle.manifest
        spec = manifest.spec
        self._pipeline = Pipeline(spec, manifest.inputs[0], manifest.outputs) if spec else None
        # What `infer` runs. On TensorRT it is an engine of its own, with the normalization inside.
        self.picture_backend = backend
        if isinstance(backend, PictureBackend):
            self.picture_backend, self._pipeline = backend.pictures, backend.pipeline

    @property
    def task(self) -> str | None:
        """One of "detection", "segmentation" and "classification"; None for a model of plain tensors."""
        return self._pipeline.spec.task if self._pipeline else None

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise InputError(
                f"'{self.name}' was built without a spec, so it takes tensors and not pictures. "
                "Rebuild it with --preset or --config."
            )
        return self._pipeline

    @property
    def max_batch(self) -> int:
        """The most pictures that one `infer` takes."""
        if self._mixes_pictures:
            return 1
        shape = (self._pipeline.image_input if self._pipeline else self.bundle.manifest.inputs[0]).shape
        size = shape[0] if shape else 1
        if size == FREE and isinstance(self.picture_backend, GpuBackend):
            return self.picture_backend.max_batch
        return _CPU_BATCH if size == FREE and self.backend.name == "onnxruntime" else max(size, 1)

    @property
    def _mixes_pictures(self) -> bool:
        """Final boxes with no batch axis, such as YOLOv7's [n, 7], cannot be split by rows."""
        pipeline = self._pipeline
        if pipeline is None or not isinstance(pipeline.spec.decoder, BoxDecoder):
            return False
        return not pipeline.spec.decoder.rows_line_up and all(len(out.shape) < 3 for out in pipeline.outputs)

    @property
    def concurrency(self) -> int:
        """How many `infer` calls can usefully overlap."""
        if isinstance(self.picture_backend, GpuBackend):
            return self.picture_backend.concurrency
        return os.cpu_count() or 1

    @property
    def healthy(self) -> bool:
        """False once the device has failed for good, so that only a restart helps."""
        return bool(getattr(self.backend, "healthy", True))

    def predict(
        self,
        image: ImageSource,
        *,
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
        max_detections: int | None = None,
        classes: str | Sequence[str | int] | None = None,
        watch: Stopwatch | None = None,
    ) -> Prediction:
        """Run on a path, a file's bytes, a Pillow image or a uint8 RGB array.

        A caller with stages of its own passes its `watch`, and gets one timing for them all.
        """
        decoder = self.pipeline.decoder(
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            classes=self.pipeline.class_ids(classes or ()),
        )
        watch = watch or Stopwatch()
        rgb = as_rgb(image)
        watch.lap("decode")
        feeds, framing = self.prepare(rgb)
        watch.lap("preprocess")
        (outputs,) = self.infer([feeds])
        watch.lap("inference")
        result = self.finish(outputs, framing, decoder)
        watch.lap("postprocess")
        return Prediction(
            result, rgb, self.pipeline.spec.labels, self.name, self.backend.name, watch.timing_ms
        )

    def prepare(self, rgb: Array) -> tuple[Tensors, Framing]:
        """The first of the three steps of `predict`, which a server runs apart so that it can batch."""
        return self.pipeline.prepare(rgb, fill_batch=False)

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run up to `max_batch` prepared pictures at once, and return the outputs of each."""
        image_input = self.pipeline.image_input
        pictures = [feeds[image_input.name] for feeds in batch]
        pictures += pictures[-1:] * (
            image_input.shape[0] - len(batch)
        )  # A fixed batch is filled with copies.
        if len(pictures) == 1:
            return [self.picture_backend.run(batch[0])]
        outputs = self.picture_backend.run({image_input.name: np.concatenate(pictures)})
        if self._mixes_pictures:
            return [outputs]
        return [
            {name: values[row : row + 1] for name, values in outputs.items()} for row in range(len(batch))
        ]

    def finish(self, outputs: Tensors, framing: Framing, decoder: Decoder | None = None) -> Result:
        return self.pipeline.decode(outputs, framing, decoder)

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        """Run on the tensors of `model.onnx`."""
        return self.backend.run(feeds)

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_model(
    path: Path,
    *,
    backend: BackendChoice | str = BackendChoice.AUTO,
    threads: int | None = None,
    engine_dir: Path | None = None,
    name: str | None = None,
    allow_failed: bool = False,
) -> Model:
    """A bundle, or an engine built elsewhere. A failed accuracy gate is refused, unless `allow_failed`."""
    if engine_files(path):
        return Model(*open_foreign(path, backend), name)
    bundle = Bundle.open(path)
    if not allow_failed:
        refuse_failed(bundle)
    if wants_gpu(backend):
        return Model(bundle, open_on_gpu(bundle, engine_dir), name)
    return Model(bundle, open_backend(bundle, BackendChoice.ONNXRUNTIME, threads=threads), name)


def refuse_failed(bundle: Bundle) -> None:
    accuracy = bundle.manifest.accuracy
    if accuracy.verdict == "fail":
        raise VerdictError(
            f"'{bundle.path}' failed its accuracy gate. {accuracy.reason}\n"
            "Rebuild it as its report.html advises, or pass --allow-failed to use it all the same."
        )
