"""A loaded bundle, and the stages that an image passes through."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantrt.bundle import Bundle
from quantrt.errors import InputError, VerdictError
from quantrt.options import BackendChoice
from quantrt.runtime.backend import Backend, with_defaults
from quantrt.runtime.foreign import engine_files, open_foreign
from quantrt.runtime.image_backend import open_on_gpu
from quantrt.runtime.select import open_backend, wants_gpu
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, Array, Tensors
from quantrt.vision.decoders import BoxDecoder, Decoder
from quantrt.vision.frames import YuvFrame
from quantrt.vision.images import MAX_PIXELS, ImageSource, LoadedImage, Size
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Result
from quantrt.vision.tasks import task_of


class Stopwatch:
    """The milliseconds between laps, by stage name. A stage that comes twice adds up."""

    def __init__(self) -> None:
        self.timing_ms: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.timing_ms[stage] = round(self.timing_ms.get(stage, 0) + 1000 * (now - self._last), 3)
        self._last = now


class Prediction:
    """The result of `Model.predict` for one image.

    Args:
        result: `Detections` or one of its subclasses, `Segmentation` or `Classification`, by the task.
        image_rgb: The decoded image, as uint8 [height, width, 3].
        labels: The class names, indexed by class id.
        model: The model's name.
        backend: "tensorrt" or "onnxruntime".
        timing_ms: The time of each stage.
        warning: Why the result cannot be right, if it has a score outside 0 to 1.
    """

    def __init__(
        self,
        result: Result,
        image_rgb: Array | LoadedImage,
        labels: Sequence[str],
        model: str,
        backend: str,
        timing_ms: dict[str, float],
        warning: str | None = None,
    ) -> None:
        self.result, self.labels, self.model, self.backend = result, labels, model, backend
        self.timing_ms, self.warning = timing_ms, warning
        self._image = (
            image_rgb if isinstance(image_rgb, LoadedImage) else LoadedImage(image_rgb, image_rgb.shape[:2])
        )

    @property
    def image_rgb(self) -> Array:
        """The image at its own size. A large JPEG is decoded in full only when this is first read."""
        return self._image.rgb

    def __repr__(self) -> str:
        return f"Prediction(result={self.result!r}, model={self.model!r}, backend={self.backend!r})"

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON that the server and `quantrt predict --json` give."""
        common = reply_fields(self._image.size_hw, self.model, self.backend, self.timing_ms, self.warning)
        return self.result.to_dict(self.labels) | common

    def draw(self) -> Array:
        """Return the image with the result drawn on it, as uint8 RGB."""
        return self.result.draw(self.image_rgb, self.labels)


def reply_fields(
    size_hw: Size, model: str, backend: str, timing_ms: Mapping[str, float], warning: str | None = None
) -> dict[str, Any]:
    """Return the JSON fields that the replies of all tasks share."""
    image = {"width": size_hw[1], "height": size_hw[0]}
    fields = {"image": image, "model": model, "backend": backend, "timing_ms": dict(timing_ms)}
    return fields | {"warning": warning} if warning else fields


class ImageRequest:
    """One image on its way through a model: `prepare`, then `Model.infer`, then `finish`.

    `Model.predict` calls the three in a row. The server calls them on different threads, to batch `infer`.
    """

    image: LoadedImage
    framing: Framing
    warning: str | None = None  # Set by `finish` if the result cannot be right.

    def __init__(self, model: "Model", decoder: Decoder, watch: Stopwatch) -> None:
        self.model, self.decoder, self.watch = model, decoder, watch

    @property
    def rgb(self) -> Array:
        """The image at its own size. Deleting it frees the decoded pixels."""
        return self.image.rgb

    @rgb.deleter
    def rgb(self) -> None:
        del self.image

    def prepare(
        self, image: ImageSource | YuvFrame, *, max_pixels: int = MAX_PIXELS, scaled: bool = True
    ) -> Tensors:
        """Decode and pre-process `image`. `scaled=False` overrides the spec's `scaled_decode`."""
        self.image = self.model.pipeline.load(image, max_pixels=max_pixels, scaled=scaled)
        self.watch.lap("decode")
        feeds, framing = self.model.prepare(self.image.pixels)
        size_hw = self.image.size_hw
        self.framing = framing if framing.image_hw == size_hw else framing.for_size(size_hw)
        self.watch.lap("preprocess")
        return feeds

    def finish(self, outputs: Tensors) -> Result:
        """Decode the model's outputs to a result in the image's own pixels."""
        result = self.model.finish(outputs, self.framing, self.decoder)
        self.warning = _impossible(result, self.decoder)
        self.watch.lap("postprocess")
        return result


def _impossible(result: Result, decoder: Decoder) -> str | None:
    if (score := task_of(decoder).impossible_score(result)) is None:
        return None
    return (
        f"A score of {score:.4g} is outside 0 to 1, so the bundle's spec does not fit its model. "
        "Rebuild it with --calib and no spec, or correct the spec."
    )


class Model:
    """A bundle that is ready to run. Get one from `quantrt.load`.

    It is thread-safe. Close it, or use it in a `with` block, to free the device.

    Args:
        bundle: The opened bundle.
        backend: What runs the network.
        name: The name in replies (default: the bundle's folder name).
    """

    def __init__(self, bundle: Bundle, backend: Backend, name: str | None = None) -> None:
        self.bundle = bundle
        self.backend = backend
        self.name = name or bundle.name
        manifest, backend = bundle.manifest, with_defaults(backend)
        self.image_backend = self.picture_backend = backend.image_backend  # The second is the released name.
        self._pipeline, self._warned = None, False
        if manifest.spec:
            stored = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs)
            self._pipeline = backend.image_pipeline(stored)

    @property
    def task(self) -> str | None:
        """The task's name, such as "detection". None for a model that takes and gives raw tensors."""
        return self._pipeline.spec.task if self._pipeline else None

    @property
    def pipeline(self) -> Pipeline:
        """The pre- and post-processing around `infer`."""
        if self._pipeline is None:
            raise InputError(
                f"'{self.name}' was built without a spec, so it takes tensors and not images. "
                "Rebuild it with --preset or --config."
            )
        return self._pipeline

    @property
    def max_batch(self) -> int:
        """The largest number of images that one `infer` call takes."""
        if self._mixes_images:
            return 1
        shape = (self._pipeline.image_input if self._pipeline else self.bundle.manifest.inputs[0]).shape
        size = shape[0] if shape else 1
        return self.image_backend.max_batch if size == FREE else max(size, 1)

    @property
    def _mixes_images(self) -> bool:
        """Boxes with no batch axis, such as YOLOv7's [n, 7], cannot be split by image."""
        pipeline = self._pipeline
        if pipeline is None or pipeline.spec.decoder is None:
            return False
        decoder, is_flat = pipeline.spec.decoder, all(len(out.shape) < 3 for out in pipeline.outputs)
        return (
            is_flat and (isinstance(decoder, BoxDecoder) or not decoder.rows_line_up)
        ) or not decoder.splits_by_image

    @property
    def concurrency(self) -> int:
        """The number of `infer` calls that can usefully overlap."""
        return self.image_backend.concurrency

    @property
    def healthy(self) -> bool:
        """False once the device has failed permanently, so that only a restart helps."""
        return self.image_backend.healthy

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
        """Run the model on one image. Options that are left out take their value from the spec.

        Args:
            image: A path, the bytes of an image file, a Pillow image or a uint8 RGB array.
            score_threshold: Keep boxes that score above this.
            iou_threshold: IoU threshold of per-class NMS.
            max_detections: Maximum number of boxes.
            classes: Keep only these labels or class ids, as a list or a comma-separated string.
            watch: A stopwatch that already holds the caller's own stages, to get one timing for all.

        Raises:
            InputError: The image cannot be read, or an option does not apply to the model's task.
        """
        decoder = self.pipeline.decoder(
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            classes=self.pipeline.class_ids(classes or ()),
        )
        request = ImageRequest(self, decoder, watch or Stopwatch())
        (outputs,) = self.infer([request.prepare(image)])
        request.watch.lap("inference")
        result, labels = request.finish(outputs), self.pipeline.spec.labels
        timing_ms = request.watch.timing_ms
        return Prediction(
            result, request.image, labels, self.name, self.backend.name, timing_ms, request.warning
        )

    def prepare(self, rgb: Array) -> tuple[Tensors, Framing]:
        """Pre-process one image. Return the input tensors, and where the image lies in them.

        Args:
            rgb: uint8 [height, width, 3].
        """
        return self.pipeline.prepare(rgb, fill_batch=False)

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        """Run prepared images as one batch, and return the outputs of each.

        Args:
            batch: Up to `max_batch` inputs from `prepare`.
        """
        image_input = self.pipeline.image_input
        images = [feeds[image_input.name] for feeds in batch]
        # A fixed batch is filled with copies.
        images += images[-1:] * (image_input.shape[0] - len(batch))
        if len(images) == 1:
            return [self.image_backend.run(batch[0])]
        outputs = self.image_backend.run(self.pipeline.feeds(np.concatenate(images)))
        if self._mixes_images:
            return [outputs]
        return [
            {name: values[row : row + 1] for name, values in outputs.items()} for row in range(len(batch))
        ]

    def finish(self, outputs: Tensors, framing: Framing, decoder: Decoder | None = None) -> Result:
        """Decode one image's outputs.

        Args:
            outputs: An element of what `infer` returned.
            framing: What `prepare` returned for that image.
            decoder: A decoder to use in place of the spec's.
        """
        decoder = decoder or self.pipeline.decoder()
        result = self.pipeline.decode(outputs, framing, decoder)
        if not self._warned and (warning := _impossible(result, decoder)):
            self._warned = True
            logging.getLogger("quantrt").warning("%r: %s", self.name, warning)
        return result

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        """Run on raw tensors, with no pre- or post-processing, and return the outputs by name.

        Args:
            feeds: The inputs of `model.onnx` by name.
        """
        return self.backend.run(feeds)

    def close(self) -> None:
        """Free the device. Safe to call twice."""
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
    """Open a bundle or a prebuilt engine. A failed accuracy gate is refused, unless `allow_failed`."""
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
