"""A loaded bundle."""

import logging
import os
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from quantrt.bundle import Bundle
from quantrt.errors import InputError, VerdictError
from quantrt.options import BackendChoice, Precision
from quantrt.runtime.backend import Backend, with_defaults
from quantrt.runtime.batching import checked_batch
from quantrt.runtime.foreign import engine_files, open_foreign
from quantrt.runtime.image_backend import open_on_gpu
from quantrt.runtime.request import ImageRequest, Prediction, Stopwatch, impossible_result, reply_fields
from quantrt.runtime.select import open_backend, wants_gpu
from quantrt.runtime.tensorrt.backend import BundleBackend
from quantrt.runtime.video.source import VideoSource, is_video, require_extra
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, Array, Tensors
from quantrt.vision.decoders import BoxDecoder, Decoder
from quantrt.vision.frames import YuvFrame
from quantrt.vision.images import ImageError, ImageSource
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Result
from quantrt.vision.tasks import task_of
from quantrt.vision.tiles import Tiling

if TYPE_CHECKING:
    from quantrt.runtime.video.stream import VideoStream

__all__ = ["ImageRequest", "Model", "Prediction", "Stopwatch", "open_model", "refuse_failed", "reply_fields"]

_MAX_SPARES = 2  # Under load, the next image takes one at once.


class Model:
    """A bundle that is ready to run. Get one from `quantrt.load`.

    It is thread-safe. Close it, or use it in a `with` block, to free the device.

    Args:
        bundle: The opened bundle.
        backend: What runs the network.
        name: The name in replies (default: the bundle's folder name).
        reuse_inputs: Write later images into input tensors that have been run. The backend must neither
            change nor keep its feeds.
    """

    def __init__(
        self, bundle: Bundle, backend: Backend, name: str | None = None, *, reuse_inputs: bool = False
    ) -> None:
        self.bundle = bundle
        self.backend = backend
        self.name = name or bundle.name
        manifest, backend = bundle.manifest, with_defaults(backend)
        self.image_backend = self.picture_backend = backend.image_backend  # The second is the released name.
        self._pipeline, self._warned = None, False
        self._spares: deque[tuple[Array, Framing]] = deque(maxlen=_MAX_SPARES if reuse_inputs else 0)
        if manifest.spec:
            stored = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs)
            self._pipeline = backend.image_pipeline(stored)

    @property
    def task(self) -> str | None:
        """The task's name, such as "detection". None for a model that takes and gives raw tensors."""
        return self._pipeline.spec.task if self._pipeline else None

    @property
    def precision(self) -> Precision:
        """The precision that serves. On a GPU it is the engine's, which `quantrt tune` may have chosen."""
        if isinstance(self.image_backend, BundleBackend):
            return self.image_backend.record.precision
        return self.bundle.manifest.precision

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

    @overload
    def predict(self, image: ImageSource, **options: Any) -> Prediction: ...

    @overload
    def predict(self, image: list[Any] | tuple[Any, ...], **options: Any) -> list[Prediction]: ...

    def predict(  # type: ignore[misc]
        self,
        image: ImageSource | list[Any] | tuple[Any, ...],
        *,
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
        max_detections: int | None = None,
        classes: str | Sequence[str | int] | None = None,
        watch: Stopwatch | None = None,
        tile: int | None = None,
        tile_overlap: float | None = None,
        roi: str | Sequence[float] | None = None,
    ) -> Prediction | list[Prediction]:
        """Run the model on one image, or on a list as a batch. Omitted options come from the spec.

        Args:
            image: A path, the bytes of an image file, a Pillow image or a uint8 RGB array, or a list of them.
            score_threshold: Keep boxes that score above this.
            iou_threshold: IoU threshold of per-class NMS.
            max_detections: Maximum number of boxes.
            classes: Keep only these labels or class ids, as a list or a comma-separated string.
            watch: A stopwatch that already holds the caller's own stages, to get one timing for all.
            tile: Also run the model on square tiles of this many pixels, to find small objects. 0: no tiles.
            tile_overlap: The least overlap of neighbouring tiles, as a fraction of their side.
            roi: Look only at this region: x1, y1, x2, y2. Results stay in the whole image's pixels.

        Raises:
            InputError: An image cannot be read, or an option does not apply to the model's task.
        """
        decoder = self._decoder(score_threshold, iou_threshold, max_detections, classes)
        tiling = self.pipeline.tiling(tile=tile, tile_overlap=tile_overlap, roi=roi)
        if not isinstance(image, list | tuple):
            return self._predict_one(decoder, tiling, image, watch)
        size, predictions = self._checked_batch if len(image) > 1 else 1, []
        for start in range(0, len(image), size):
            prepared = []
            for index, each in enumerate(image[start : start + size], start):
                request = ImageRequest(self, decoder, Stopwatch(), tiling)
                try:
                    prepared.append((request, request.prepare(_still(each))))
                except ImageError as error:
                    raise ImageError(f"Image {index + 1}: {error}") from error
            predictions += self._complete(prepared)
        return predictions

    def stream(
        self,
        source: str | os.PathLike[str],
        *,
        track: bool = False,
        hardware_decode: bool = True,
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
        max_detections: int | None = None,
        classes: str | Sequence[str | int] | None = None,
        tile: int | None = None,
        tile_overlap: float | None = None,
        roi: str | Sequence[float] | None = None,
    ) -> "VideoStream":
        """Return an iterator of a `Prediction` for each frame of a video. It needs the `video` extra.

        A file loses no frame. A live source drops stale frames, reconnects, and never ends by itself.

        Args:
            source: A video file, an rtsp:// URL or a camera such as /dev/video0.
            track: Give each detection a `track_id` that stays the same from frame to frame.
            hardware_decode: Decode on a Jetson's or a GPU's video decoder, if there is one.
            score_threshold: As for `predict`.
            iou_threshold: As for `predict`.
            max_detections: As for `predict`.
            classes: As for `predict`.
            tile: As for `predict`.
            tile_overlap: As for `predict`.
            roi: As for `predict`.

        Raises:
            InputError: The source cannot be opened, or an option does not apply to the model's task.
        """
        decoder = self._decoder(score_threshold, iou_threshold, max_detections, classes)
        tiling = self.pipeline.tiling(tile=tile, tile_overlap=tile_overlap, roi=roi)
        if track and not task_of(decoder).result_type.takes_tracks:
            raise InputError(f"Cannot track: a {decoder.task} model gives no boxes. Use a detector.")
        require_extra("av", *["norfair"] * track)
        from quantrt.runtime.video.stream import VideoStream

        predict, cuda = partial(self._predict_one, decoder, tiling), self.backend.name == "tensorrt"
        return VideoStream(VideoSource.of(source), predict, track=track, hardware=hardware_decode, cuda=cuda)

    def _decoder(
        self,
        score_threshold: float | None,
        iou_threshold: float | None,
        max_detections: int | None,
        classes: str | Sequence[str | int] | None,
    ) -> Decoder:
        return self.pipeline.decoder(
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            classes=self.pipeline.class_ids(classes or ()),
        )

    @cached_property
    def _checked_batch(self) -> int:
        return checked_batch(self, self.max_batch) if self.max_batch > 1 else 1

    def _predict_one(
        self, decoder: Decoder, tiling: Tiling, image: ImageSource | YuvFrame, watch: Stopwatch | None = None
    ) -> Prediction:
        request = ImageRequest(self, decoder, watch or Stopwatch(), tiling)
        return self._complete([(request, request.prepare(_still(image)))])[0]

    def _complete(self, prepared: Sequence[tuple[ImageRequest, Tensors]]) -> list[Prediction]:
        """Run prepared images as one batch. One that is tiled makes batches of its own."""
        whole = {request: feeds for request, feeds in prepared if not request.is_tiled}
        for request in whole:
            request.watch.skip()
        outputs = dict(zip(whole, self.infer(list(whole.values())) if whole else (), strict=True))
        for request in whole:
            request.watch.lap("inference")
        predictions, described = [], (self.pipeline.spec.labels, self.name, self.backend.name)
        for request, _ in prepared:
            request.watch.skip()
            if request.is_tiled:
                request.infer_tiles(self._checked_batch)
            result, timing_ms = request.finish(outputs.get(request, {})), request.watch.timing_ms
            request.release()
            predictions.append(Prediction(result, request.image, *described, timing_ms, request.warning))
        return predictions

    def prepare(self, rgb: Array) -> tuple[Tensors, Framing]:
        """Pre-process one image. Return the input tensors, and where the image lies in them.

        Args:
            rgb: uint8 [height, width, 3].
        """
        try:
            spare = self._spares.pop()
        except IndexError:  # Another backend's pipeline may take no `spare`.
            return self.pipeline.prepare(rgb, fill_batch=False)
        return self.pipeline.prepare(rgb, fill_batch=False, spare=spare)

    def recycle(self, feeds: Tensors, framing: Framing) -> None:
        """Let `prepare` overwrite an earlier result, to save writing its padding again. This is optional.

        Args:
            feeds: What `prepare` returned. It must be unchanged, and is not to be used again.
            framing: What `prepare` returned with it.
        """
        self._spares.append((feeds[self.pipeline.image_input.name], framing))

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
        if not self._warned and (warning := impossible_result(result, decoder)):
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
        self._spares.clear()
        self.backend.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _still(image: ImageSource | YuvFrame) -> ImageSource | YuvFrame:
    if isinstance(image, str | os.PathLike) and is_video(image):
        raise ImageError(f"'{VideoSource.of(image).name}' is a video. Use model.stream for it.")
    return image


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
        return Model(bundle, open_on_gpu(bundle, engine_dir), name, reuse_inputs=True)
    on_cpu = open_backend(bundle, BackendChoice.ONNXRUNTIME, threads=threads)
    return Model(bundle, on_cpu, name, reuse_inputs=True)


def refuse_failed(bundle: Bundle) -> None:
    accuracy = bundle.manifest.accuracy
    if accuracy.verdict == "fail":
        raise VerdictError(
            f"'{bundle.path}' failed its accuracy gate. {accuracy.reason}\n"
            "Rebuild it as its report.html advises, or pass --allow-failed to use it all the same."
        )
