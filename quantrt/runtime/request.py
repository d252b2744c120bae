"""The stages that an image passes through, and the prediction that comes out."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from quantrt.tensors import Array, Tensors
from quantrt.vision.decoders import Decoder
from quantrt.vision.frames import YuvFrame
from quantrt.vision.images import MAX_PIXELS, ImageSource, LoadedImage, Size
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Result
from quantrt.vision.tasks import task_of
from quantrt.vision.tiles import Tiling, Window

if TYPE_CHECKING:
    from quantrt.runtime.model import Model


class Stopwatch:
    """The milliseconds between laps, by stage name. A stage that comes twice adds up."""

    def __init__(self) -> None:
        self.timing_ms: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.timing_ms[stage] = round(self.timing_ms.get(stage, 0) + 1000 * (now - self._last), 3)
        self._last = now

    def skip(self) -> None:
        """Leave the time since the last lap out, because it was spent on other images."""
        self._last = time.perf_counter()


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

    # Set by `Model.stream`: the frame's index, its time since the first, and the frames dropped so far.
    frame: int | None = None
    time_s: float | None = None
    dropped: int | None = None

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
        position = {"frame": self.frame, "time_s": self.time_s, "dropped": self.dropped}
        return ({} if self.frame is None else position) | self.result.to_dict(self.labels) | common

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
    If `prepare` finds several tiles, `infer_tiles` takes the place of `Model.infer`.
    """

    image: LoadedImage
    size_hw: Size
    framing: Framing
    warning: str | None = None  # Set by `finish` if the result cannot be right.

    def __init__(
        self, model: "Model", decoder: Decoder, watch: Stopwatch, tiling: Tiling | None = None
    ) -> None:
        self.model, self.decoder, self.watch = model, decoder, watch
        self._tiling = tiling if tiling and tiling.is_set else None
        self.windows: list[Window] = []  # Empty if the model sees just the whole image.
        self._parts: list[Result] = []
        self._prepared: tuple[Tensors, Framing] | None = None

    @property
    def is_tiled(self) -> bool:
        return len(self.windows) > 1

    def windows_for(self, size_hw: Size) -> list[Window]:
        """Return the parts of an image of this size that the model would see."""
        if self._tiling is None:
            return []
        return self._tiling.windows(size_hw, with_whole=task_of(self.decoder).result_type.needs_whole)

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
        self.image = self.model.pipeline.load(
            image, max_pixels=max_pixels, scaled=scaled and not self._tiling
        )
        self.watch.lap("decode")
        self.size_hw = size_hw = self.image.size_hw
        self.windows = self.windows_for(size_hw)
        if self.is_tiled:
            return {}
        if self.windows:
            feeds, self.framing = self._prepared = self._prepare_window(self.windows[0])
        else:
            feeds, framing = self._prepared = self.model.prepare(self.image.pixels)
            self.framing = framing if framing.image_hw == size_hw else framing.for_size(size_hw)
        self.watch.lap("preprocess")
        return feeds

    def infer_tiles(self, max_batch: int, before_batch: Callable[[int], None] | None = None) -> None:
        """Run the tiles in batches, and decode each batch at once: hundreds of tensors would fill memory.

        `before_batch` gets the number of tiles that are left after the next batch, and may raise to stop.
        """
        for start in range(0, len(self.windows), max_batch):
            if before_batch:
                before_batch(max(0, len(self.windows) - start - max_batch))
            prepared = [self._prepare_window(window) for window in self.windows[start : start + max_batch]]
            self.watch.lap("preprocess")
            batch = self.model.infer([feeds for feeds, _ in prepared])
            self.watch.lap("inference")
            for outputs, (_, framing) in zip(batch, prepared, strict=True):
                self._parts.append(self.model.finish(outputs, framing, self.decoder))
            self.watch.lap("postprocess")

    def finish(self, outputs: Tensors) -> Result:
        """Decode the model's outputs to a result in the image's own pixels."""
        parts = self._parts if self.is_tiled else [self.model.finish(outputs, self.framing, self.decoder)]
        result = parts[0]
        if self.windows:
            limit = getattr(self.decoder, "max_detections", None)
            result = type(result).merged(parts, self.windows, self.size_hw, limit)
        self.warning = impossible_result(result, self.decoder)
        self.watch.lap("postprocess")
        return result

    def release(self) -> None:
        """Give the tensors from `prepare` back to the model, once nothing uses them."""
        prepared, self._prepared = self._prepared, None
        if prepared:
            self.model.recycle(*prepared)

    def _prepare_window(self, window: Window) -> tuple[Tensors, Framing]:
        left, top, right, bottom = window
        return self.model.prepare(np.ascontiguousarray(self.image.pixels[top:bottom, left:right]))


def impossible_result(result: Result, decoder: Decoder) -> str | None:
    if (score := task_of(decoder).impossible_score(result)) is None:
        return None
    return (
        f"A score of {score:.4g} is outside 0 to 1, so the bundle's spec does not fit its model. "
        "Rebuild it with --calib and no spec, or correct the spec."
    )
