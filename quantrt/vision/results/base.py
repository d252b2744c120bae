"""The base class of results, and the names of their classes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from quantrt.tensors import Array
from quantrt.vision.images import Size
from quantrt.vision.tiles import Window
from quantrt.vision.tracking import Tracker


class Result:
    """The base class of what decoders return."""

    # What `merged` can put together, and whether it wants the whole image's result before the tiles'.
    takes_roi: ClassVar[bool] = False
    takes_tiles: ClassVar[bool] = False
    needs_whole: ClassVar[bool] = False
    # Whether it implements `tracked`.
    takes_tracks: ClassVar[bool] = False

    @classmethod
    def merged(
        cls, parts: Sequence[Any], windows: Sequence[Window], image_hw: Size, limit: int | None
    ) -> "Result":
        """Return the image's result, of at most `limit` objects, from the result in each of its `windows`."""
        raise NotImplementedError

    def tracked(self, tracker: Tracker) -> "Result":
        """Return the result of a video's next frame with track ids."""
        raise NotImplementedError

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the task's fields of the JSON reply. `labels` names the class ids."""
        raise NotImplementedError

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        """Return a copy of the uint8 RGB image `rgb` with the result drawn on it."""
        raise NotImplementedError

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Result":
        """Return the result for the image scaled by `factor` to `size_wh`, to draw a thumbnail."""
        return self

    def caption(self) -> str | None:
        """Return a few words to print under a drawing."""
        return None


def draw(rgb: Array, result: Result, labels: Sequence[str]) -> Array:
    """Return a copy of `rgb` with `result` drawn on it."""
    return result.draw(rgb, labels)


def label_of(class_id: int, labels: Sequence[str]) -> str:
    return labels[class_id] if 0 <= class_id < len(labels) else str(class_id)


def scored_labels(class_ids: Array, scores: Array, labels: Sequence[str]) -> list[tuple[int, str]]:
    pairs = zip(class_ids.astype(int).tolist(), scores, strict=True)
    return [(class_id, f"{label_of(class_id, labels)} {score:.2f}") for class_id, score in pairs]
