"""Anchor-free heads with scores and a box for each cell of each stride: NanoDet, PicoDet, SCRFD, YuNet."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.decoders.base import (
    BoxDecoder,
    Fraction,
    activate,
    bounded_exp,
    grid_cells_xy,
    softmax,
)
from quantrt.vision.results import Detections, stacked


@dataclass(frozen=True)
class Level:
    """The outputs for one stride, each with a row for every anchor of every cell."""

    stride: int
    cells_xy: Array
    scores: Array
    boxes: Array
    objectness: Array | None
    after_boxes: list[Array]


class Cells(BoxDecoder):
    """For each stride, scores [batch, cells, classes] and boxes [batch, cells, 4 * bins], in strides."""

    type: str = "cells"
    strides: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (8, 16, 32)
    # "joined" is one output with every stride's rows, and the scores before the boxes. None accepts both.
    heads: Literal["separate", "joined"] | None = None
    # "distances" run from the cell to the left, top, right and bottom. "centre" is an offset and a log size.
    box_coding: Literal["distances", "centre"] = "distances"
    # With several bins, a distance is the mean of a softmax over 0, 1, 2... strides.
    bins: PositiveInt = 1
    # The point of a cell that boxes are measured from: 0 is its corner, and 0.5 its centre.
    cell_offset: Fraction = 0.5
    anchors_per_cell: PositiveInt = 1
    # One more output follows the scores, and a score is the geometric mean of the two.
    objectness: bool = False
    activation: Literal["none", "sigmoid"] = "none"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._levels(outputs, input_hw)[0].scores.shape[1])

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self._gather(outputs, input_hw, every_row=False)

    def every_anchor(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self._gather(outputs, input_hw, every_row=True)

    def _gather(self, outputs: Sequence[Array], input_hw: tuple[int, int], *, every_row: bool) -> Detections:
        parts = []
        for level in self._levels(outputs, input_hw):
            table = activate(level.scores, self.activation)
            if level.objectness is not None:
                table = np.sqrt(table.clip(0, 1) * activate(level.objectness, self.activation).clip(0, 1))
            if every_row:
                rows, class_ids = np.arange(len(table)), table.argmax(axis=1)
            else:
                rows, class_ids = np.divmod(np.flatnonzero(table > self.score_threshold), table.shape[1])
            parts.append(self._detections(level, rows, table[rows, class_ids], class_ids))
        return stacked(parts)

    def _detections(self, level: Level, rows: Array, scores: Array, class_ids: Array) -> Detections:
        return Detections(self._corners(level, rows), scores, class_ids)

    def _widths_after_boxes(self) -> list[int]:
        return []

    def _corners(self, level: Level, rows: Array) -> Array:
        points, raw = level.cells_xy[rows] + self.cell_offset, level.boxes[rows]
        if self.bins > 1:
            raw = softmax(raw.reshape(-1, 4, self.bins)) @ np.arange(self.bins)
        if self.box_coding == "centre":
            centres, halves = points + raw[:, :2], bounded_exp(raw[:, 2:]) / 2
            return np.hstack([centres - halves, centres + halves]) * level.stride
        return np.hstack([points - raw[:, :2], points + raw[:, 2:]]) * level.stride

    def _levels(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> list[Level]:
        grids = [_cells(input_hw, stride, self.anchors_per_cell) for stride in self.strides]
        # What follows the scores, by its width.
        widths = [1] * self.objectness + [4 * self.bins, *self._widths_after_boxes()]
        levels = []
        for stride, cells, tables in zip(
            self.strides, grids, self._tables(outputs, grids, widths), strict=False
        ):
            # Outputs of one width keep the model's order, so each is sought from the end.
            parts: list[Array] = []
            for width in reversed(widths):
                places = [place for place, table in enumerate(tables) if table.shape[1] == width]
                if places:
                    parts.insert(0, tables.pop(places[-1]))
            if len(parts) == len(widths) and len(tables) == 1:
                objectness = parts.pop(0) if self.objectness else None
                levels.append(Level(stride, cells, tables[0], parts[0], objectness, parts[1:]))
        if len(levels) != len(grids) or len({level.scores.shape[1] for level in levels}) != 1:
            raise self._shape_error(outputs, grids, widths)
        return levels

    def _tables(
        self, outputs: Sequence[Array], grids: list[Array], widths: list[int]
    ) -> Iterator[list[Array]]:
        """Yield each stride's [rows, width] tables. Yield nothing if the outputs have another form."""
        if not all(out.ndim in (2, 3) and out.size and out.dtype.kind == "f" for out in outputs):
            return
        tables = [out[0] if out.ndim == 3 else out for out in outputs]  # SCRFD may have no batch axis.
        ends = np.cumsum([len(cells) for cells in grids])
        if self.heads != "joined" and len(tables) == len(grids) * (1 + len(widths)):
            yield from ([table for table in tables if len(table) == len(cells)] for cells in grids)
        elif self.heads != "separate" and len(tables) == 1:
            classes = tables[0].shape[1] - sum(widths)
            if classes > 0 and len(tables[0]) == ends[-1]:
                for rows in np.split(tables[0], ends[:-1]):
                    yield np.split(rows, np.cumsum([classes, *widths[:-1]]), axis=1)

    def _shape_error(self, outputs: Sequence[Array], grids: list[Array], widths: list[int]) -> InputError:
        columns, counts = ["classes", *map(str, widths)], [len(cells) for cells in grids]
        separate = ", ".join(f"[batch, n, {width}]" for width in columns) + f" for each n of {counts}"
        joined = f"one output of [batch, {sum(counts)}, {' + '.join(columns)}]"
        expected = {"separate": separate, "joined": joined, None: f"{separate}, or {joined}"}[self.heads]
        return self.misfit(outputs, expected, "Check the preset, and strides and bins under [decoder].")


@lru_cache(maxsize=64)
def _cells(input_hw: tuple[int, int], stride: int, anchors: int) -> Array:
    return grid_cells_xy(*(math.ceil(side / stride) for side in input_hw)).repeat(anchors, axis=0)
