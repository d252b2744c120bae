"""Split an image into overlapping tiles, and merge the boxes that were found in them."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from quantrt.tensors import Array
from quantrt.vision.images import MAX_SIDE, ImageError, Size

MAX_TILES = 256
MIN_TILE = 32
# Merging is quadratic, so only the best boxes enter it.
MAX_MERGED = 4000
_SAME_OBJECT_IOU = 0.4
_FRAGMENT_SHARE = 0.7
# A box of a cut object may stop this many pixels short of the tile's edge.
_EDGE_PX = 4

# Left, top, right and bottom, in the image's pixels.
Window = tuple[int, int, int, int]


class Tiling(BaseModel):
    """Which parts of an image the model sees. The fields are spec keys, query parameters and flags."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    tile: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0  # The side in pixels. 0: no tiles.
    tile_overlap: float = 0.2
    roi: Window | None = None

    @field_validator("tile")
    @classmethod
    def _not_tiny(cls, tile: int) -> int:
        if 0 < tile < MIN_TILE:
            raise ValueError(f"give a tile's side in pixels, at least {MIN_TILE}, or 0 for no tiles")
        return tile

    @field_validator("tile_overlap")
    @classmethod
    def _a_fraction(cls, overlap: float) -> float:
        if not 0 <= overlap <= 0.5:
            raise ValueError("give a fraction of the tile's side, from 0 to 0.5")
        return overlap

    @field_validator("roi", mode="before")
    @classmethod
    def _whole_pixels(cls, value: Any) -> Window | None:
        if value is None:
            return None
        try:
            left, top, right, bottom = map(float, value.split(",") if isinstance(value, str) else value)
            # Two pixels, so that fractions of the image's size are not taken for pixels.
            if min(left, top) >= 0 and min(right - left, bottom - top) >= 2:
                return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError("give x1,y1,x2,y2 in pixels, from 0, with a width and a height of at least 2")

    @property
    def is_set(self) -> bool:
        return bool(self.tile or self.roi)

    def windows(self, size_hw: Size, *, with_whole: bool) -> list[Window]:
        """Return the tiles row by row, after the whole region if `with_whole`. One tile is the region."""
        left, top, right, bottom = self.roi or (0, 0, *size_hw[::-1])
        right, bottom = min(right, size_hw[1]), min(bottom, size_hw[0])
        if right <= left or bottom <= top:
            raise ImageError(f"roi lies outside the {size_hw[1]}x{size_hw[0]} image. Give it in pixels.")
        columns, rows = self._spans(left, right), self._spans(top, bottom)
        if (tiles := len(columns) * len(rows)) > MAX_TILES:
            raise ImageError(
                f"tile={self.tile} cuts this image into {tiles} tiles, and the limit is {MAX_TILES}. "
                "Use larger tiles, less overlap or a roi."
            )
        whole = [(left, top, right, bottom)] if with_whole and tiles > 1 else []
        return whole + [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]

    def _spans(self, start: int, end: int) -> list[tuple[int, int]]:
        """Tiles are spread evenly, so that all have the full size and at least the overlap."""
        spare = end - start - self.tile
        if not self.tile or spare <= 0:
            return [(start, end)]
        steps = math.ceil(spare / int(self.tile * (1 - self.tile_overlap)))
        firsts = [start + spare * step // steps for step in range(steps + 1)]
        return [(first, first + self.tile) for first in firsts]


def cores(windows: Sequence[Window]) -> list[Window]:
    """Cut a grid of tiles back to the middle of each overlap, where the model has seen the most context."""

    def halved(spans: set[tuple[int, int]]) -> dict[int, tuple[int, int]]:
        starts, ends = zip(*sorted(spans), strict=True)
        cuts = [starts[0], *((one + two) // 2 for one, two in zip(starts[1:], ends, strict=False)), ends[-1]]
        return {start: (cuts[index], cuts[index + 1]) for index, start in enumerate(starts)}

    xs, ys = (halved({(each[axis], each[axis + 2]) for each in windows}) for axis in (0, 1))
    return [(xs[left][0], ys[top][0], xs[left][1], ys[top][1]) for left, top, _, _ in windows]


def find_objects(boxes: Array, class_ids: Array, windows: Array) -> list[tuple[int, list[int]]]:
    """Group the boxes, sorted best first, that show one object. `windows` has the window of each box.

    Return each object's best row, and the rows that make up its shape: one row if some window saw all of it,
    otherwise every piece, the largest first.
    """
    objects = []
    for rows in _match(boxes, class_ids, windows):
        # A piece is whole unless another one goes on beyond its window.
        whole = [row for row in rows if _holds(windows[row], enclosing(boxes[rows]))]
        objects.append((rows[0], whole[:1] or sorted(rows, key=lambda row: -float(_area(boxes[row])))))
    extents = np.array([enclosing(boxes[rows]) for _, rows in objects]).reshape(-1, 4)
    classes, region = class_ids[[best for best, _ in objects]], enclosing(windows)

    def is_fragment(index: int, rows: list[int]) -> bool:
        """A piece at a seam that matched nothing, and lies inside a larger box of its class."""
        box, window = extents[index], enclosing(windows[rows])
        if not ((np.abs(box - window) <= _EDGE_PX) & (window != region)).any():
            return False
        others = extents[(classes == classes[index]) & (_area(extents) > _area(box))]
        others = others[~_holds(window, others)]
        return bool((_area(_clipped(others, box)) > _FRAGMENT_SHARE * _area(box)).any())

    return [each for index, each in enumerate(objects) if not is_fragment(index, each[1])]


def enclosing(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _match(boxes: Array, class_ids: Array, windows: Array) -> list[list[int]]:
    """Two windows show the same object if their boxes agree in the area that both cover."""
    outwards, pairs = np.array([-1, -1, 1, 1]), []
    grown = boxes + _EDGE_PX * outwards
    for row, box in enumerate(grown):
        later = slice(row + 1, None)
        near = (class_ids[later] == class_ids[row]) & (_area(_clipped(grown[later], box)) > 0)
        others = row + 1 + np.flatnonzero(near)
        # One pixel more, so that tiles with no overlap still share a strip.
        shared = _clipped(windows[others] + outwards, windows[row] + outwards)
        own, theirs = _clipped(box, shared), _clipped(grown[others], shared)
        both = _area(_clipped(own, theirs))
        ious = both / np.maximum(_area(own) + _area(theirs) - both, 1e-9)
        matches = ious > _SAME_OBJECT_IOU
        pairs += [(-iou, row, other) for iou, other in zip(ious[matches], others[matches], strict=True)]
    groups = [{tuple(window): row} for row, window in enumerate(windows.tolist())]
    for _, row, other in sorted(pairs):
        # A window has each object once, which keeps the neighbours in a crowd apart.
        if groups[row].keys().isdisjoint(groups[other]):
            joined = groups[row] | groups[other]
            for member in joined.values():
                groups[member] = joined
    return [sorted(group.values()) for row, group in enumerate(groups) if row == min(group.values())]


def _clipped(boxes: Array, limits: Array) -> Array:
    corners = np.maximum(boxes[..., :2], limits[..., :2]), np.minimum(boxes[..., 2:], limits[..., 2:])
    return np.concatenate(corners, axis=-1)


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1))


def _holds(window: Array, boxes: Array) -> Array:
    return np.asarray(((boxes[..., :2] >= window[:2]) & (boxes[..., 2:] <= window[2:])).all(axis=-1))
