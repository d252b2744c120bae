"""The two kinds of job, an image and raw tensors. Neither depends on a protocol."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from quantrt.runtime.model import ImageRequest, reply_fields
from quantrt.tensors import Array, Tensors, check_feeds
from quantrt.vision.decoders import Decoder
from quantrt.vision.draw import to_jpeg
from quantrt.vision.frames import YuvFrame
from quantrt.vision.images import ImageError, Size
from quantrt.vision.results import Result
from quantrt.vision.tiles import Tiling
from service.models.served import ServedModel, run_joined
from service.scheduling.scheduler import Deadline, InferenceJob
from service.settings import ServerSettings

R = TypeVar("R")

# A file, or the fields of a JSON reply.
Content = bytes | dict[str, Any]
# An image file, or an uncompressed frame.
Upload = bytes | Array | YuvFrame


class ImageJob(InferenceJob[Content]):
    """Runs one image file through the stages of `Model.predict`, and encodes the result.

    `reply_format` is "json", "overlay" or one of the task's formats. `describe_unreadable` may add advice
    to the message for a file that cannot be decoded. With `size_hw`, its tiles count against the queue.
    """

    batch_key: Hashable = "images"

    def __init__(
        self,
        served: ServedModel,
        image: Upload,
        decoder: Decoder,
        reply_format: str,
        settings: ServerSettings,
        deadline: Deadline,
        unpacking_ms: float = 0,
        describe_unreadable: Callable[[Exception], str] = str,
        tiling: Tiling | None = None,
        size_hw: Size | None = None,
    ) -> None:
        super().__init__(deadline, unpacking_ms)
        self.served = served
        self._image, self._format, self._settings = image, reply_format, settings
        self._describe_unreadable = describe_unreadable
        self._stages = ImageRequest(served.model, decoder, self.watch, tiling)
        if size_hw:
            with suppress(ImageError):  # `prepare` decides, since EXIF may turn the image.
                self.waiting_tiles = max(0, len(self._stages.windows_for(size_hw)) - 1)

    def prepare(self) -> Tensors:
        settings, overlay = self._settings, self._format == "overlay"
        try:
            feeds = self._stages.prepare(
                self._image,
                max_pixels=settings.max_pixels,
                scaled=settings.scaled_decode,
            )
        except ImageError as error:
            raise ImageError(self._describe_unreadable(error)) from None
        if self._stages.is_tiled:
            self.batch_key, self.rows = None, len(self._stages.windows)
        elif not overlay:
            del self._stages.rgb  # Decoded images would fill the memory while they wait for a batch.
        return feeds

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        if not self._stages.is_tiled:
            return self.served.model.infer(batch)
        self._stages.infer_tiles(self.served.scheduler.capacity.max_batch, self._before_tiles)
        return [{}]

    def _before_tiles(self, left: int) -> None:
        self.waiting_tiles = left
        self.deadline.check()

    def finish(self, outputs: Tensors) -> Content:
        result = self._stages.finish(outputs)
        self._stages.release()
        content = self._encode(result)
        timing_ms = self.stop_watch()
        if not isinstance(content, dict):
            return content
        model, stages = self.served.model, self._stages
        common = reply_fields(stages.size_hw, model.name, model.backend.name, timing_ms, stages.warning)
        # `common` fills the two placeholders, which keep the version next to the model's name.
        return {**content, "image": None, "model": None, "version": self.served.version, **common}

    def _encode(self, result: Result) -> Content:
        labels = self.served.model.pipeline.spec.labels
        if self._format == "json":
            return result.to_dict(labels)
        if self._format == "overlay":
            drawn = result.draw(self._stages.rgb, labels)
            del self._stages.rgb
            return to_jpeg(drawn)
        return self.served.task.formats[self._format].encode(result, labels)


class TensorJob(InferenceJob[R]):
    """Runs `feeds` on `model.onnx`. `encode` turns the outputs into the result, on a worker thread."""

    def __init__(
        self,
        served: ServedModel,
        feeds: Tensors,
        encode: Callable[[Tensors], R],
        deadline: Deadline,
        parsing_ms: float = 0,
    ) -> None:
        super().__init__(deadline, parsing_ms)
        self.served, self._feeds, self._encode = served, feeds, encode
        inputs = served.model.bundle.manifest.inputs
        check_feeds(inputs, feeds)
        if served.joins_tensors and len(rows := {len(array) for array in feeds.values()}) == 1:
            self.rows = rows.pop()
            self.batch_key = tuple(feeds[spec.name].shape[1:] for spec in inputs)

    def prepare(self) -> Tensors:
        # A tensor may start anywhere in a request's body, and native code may assume aligned floats.
        feeds = {name: np.require(array, requirements="A") for name, array in self._feeds.items()}
        self.watch.lap("preprocess")
        return feeds

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        return run_joined(self.served.model, batch)

    def finish(self, outputs: Tensors) -> R:
        result = self._encode(outputs)
        self.stop_watch()
        return result
