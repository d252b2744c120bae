"""Replace a final NMS plugin with standard operators, so that every backend can run the graph.

Only operators whose form is the same from opset 11 on are used.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, detach, tidy
from engine_builder.ir.export import onnx_type
from engine_builder.ir.plugins import (
    CANDIDATES,
    EFFICIENT,
    MMDEPLOY,
    NmsSettings,
    final_nms_plugins,
    nms_settings,
)
from engine_builder.ir.shapes import TensorType, infer_types

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32
_EMPTY = -1e30  # The score of a slot that holds no detection.


class _Nodes:
    """Adds nodes named after the plugin. Plain numbers become int64 or float32 constants."""

    def __init__(self, editor: Editor, name: str) -> None:
        self.editor, self.name = editor, name

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        return self.editor.add(op, f"{self.name}/{op}", [self._tensor(each) for each in inputs], **attrs)

    def _tensor(self, given: Any) -> gs.Tensor:
        if isinstance(given, gs.Tensor):
            return given
        dtype = np.float32 if np.asarray(given).dtype.kind == "f" else np.int64
        return self.editor.constant(f"{self.name}/constant", given, dtype)

    def candidates(self, role: str, values: gs.Tensor, shape: Sequence[int]) -> gs.Variable:
        """Reshape `values`, under a name by which a build finds them."""
        return self.editor.add("Reshape", f"{self.name}/{role}{CANDIDATES}", [values, self._tensor(shape)])

    def top(self, values: gs.Tensor, count: int) -> Sequence[gs.Variable]:
        results = [self.editor.variable(f"{self.name}/top_{role}") for role in ("values", "indices")]
        self.editor.add_node("TopK", f"{self.name}/TopK", [values, self._tensor([count])], results)
        return results

    def pick(self, table: gs.Tensor, *indices: gs.Tensor) -> gs.Variable:
        """Return `table[indices]`, as NumPy indexes with vectors."""
        return self(
            "GatherND", table, self("Concat", *(self("Reshape", i, [-1, 1]) for i in indices), axis=1)
        )

    def halves(self, boxes: gs.Tensor) -> Sequence[gs.Variable]:
        return [self("Slice", boxes, [start], [start + 2], [-1]) for start in (0, 2)]

    def indices_along(self, tensor: gs.Tensor, axis: int) -> gs.Variable:
        return self("Range", 0, self("Gather", self("Shape", tensor), axis), 1)


class _Selected(NamedTuple):
    """One row for each detection in the batch."""

    images: gs.Tensor
    boxes: gs.Tensor
    scores: gs.Tensor
    classes: gs.Tensor


def replace_nms_plugins(graph: gs.Graph) -> list[str]:
    """EfficientNMS or a batched NMS plugin -> NonMaxSuppression, sorted and padded to the same outputs.

    Mutates `graph`. Lossy in one way: the plugins look only at their best few thousand candidates, and this
    looks at all of them.
    """
    plugins = final_nms_plugins(graph)
    if not plugins:
        return []
    editor, types = Editor(graph), infer_types(graph)
    for node in plugins:
        _replace(_Nodes(editor, node.name), node, types)
    tidy(graph)
    return [node.name for node in plugins]


def _replace(add: _Nodes, node: gs.Node, types: dict[str, TensorType]) -> None:
    settings, inputs, outputs = nms_settings(node), list(node.inputs), list(node.outputs)
    element, shape = types.get(inputs[0].name, (_FLOAT, None))
    shared = bool(shape and (len(shape) == 3 or shape[2:3] == (1,)))
    detach(node)
    boxes, scores, *anchors = (add("Cast", tensor, to=_FLOAT) for tensor in inputs)
    boxes = add.candidates("boxes", _corners(add, boxes, anchors, settings), [0, 0, -1, 4])
    scores = add.candidates("scores", add("Sigmoid", scores) if settings.sigmoid else scores, [0, 0, -1])
    selected = _select(add, boxes, _without_background(add, scores, settings), settings, shared=shared)
    efficient = node.op == EFFICIENT
    count, boxes, scores, classes = _padded(
        add, selected, add.indices_along(scores, 0), settings.max_boxes, no_class=0 if efficient else -1
    )
    if settings.clip:
        boxes = add("Clip", boxes, 0.0, 1.0)
    if len(outputs[0].shape or ()) == 1:  # BatchedNMS_TRT's count may have no second axis.
        count = add("Reshape", count, [-1])
    results = [
        (count, _INT32),
        (boxes, element),
        (scores, element),
        (classes, _INT32 if efficient else element),
    ]
    if node.op == MMDEPLOY:
        rows = add("Concat", boxes, add("Reshape", scores, [0, 0, 1]), axis=2)
        results = [(rows, element), (classes, _INT32)]
    for output, (result, usual) in zip(outputs, results, strict=True):
        declared = usual if output.dtype is None else onnx_type(output.dtype)
        output.dtype = onnx.helper.tensor_dtype_to_np_dtype(declared)
        if output.name:
            add.editor.add_node("Cast", f"{add.name}/Cast", [result], [output], to=declared)


def _corners(
    add: _Nodes, boxes: gs.Tensor, anchors: Sequence[gs.Tensor], settings: NmsSettings
) -> gs.Variable:
    """Return corners as [batch, n, 1 or classes, 4], decoded with the anchors if there are any."""
    boxes, *anchors = (add("Reshape", each, [0, 0, -1, 4]) for each in (boxes, *anchors))
    if not settings.centre_size:
        if not anchors:
            return boxes
        ordered = [
            add("Concat", add("Min", *ends), add("Max", *ends), axis=3)
            for ends in (add.halves(boxes), add.halves(anchors[0]))
        ]
        return add("Add", *ordered)
    centre, size = add.halves(boxes)
    if anchors:
        origin, unit = add.halves(anchors[0])
        centre, size = add("Add", add("Mul", centre, unit), origin), add("Mul", add("Exp", size), unit)
    half = add("Mul", size, 0.5)
    return add("Concat", add("Sub", centre, half), add("Add", centre, half), axis=3)


def _without_background(add: _Nodes, scores: gs.Tensor, settings: NmsSettings) -> gs.Variable:
    if settings.background_class < 0:
        return scores
    is_background = add("Equal", add.indices_along(scores, 2), settings.background_class)
    return add("Where", is_background, settings.score_threshold - 1, scores)


def _select(
    add: _Nodes, boxes: gs.Tensor, scores: gs.Tensor, settings: NmsSettings, *, shared: bool
) -> _Selected:
    """Arrange the candidates for NonMaxSuppression, which works class by class on shared boxes."""
    if shared:
        boxes = add("Reshape", boxes, [0, -1, 4])
        if not settings.class_agnostic:
            return _suppress(add, boxes, add("Transpose", scores, perm=[0, 2, 1]), settings)[0]
        # A box's best class suppresses its others.
        best, best_class = add.top(scores, 1)
        found, rows = _suppress(add, boxes, add("Transpose", best, perm=[0, 2, 1]), settings)
        return found._replace(classes=add.pick(best_class, found.images, rows, found.classes))
    shape = add("Shape", scores)
    boxes, classes = add("Expand", boxes, add("Concat", shape, [4], axis=0)), add("Gather", shape, 2)
    if settings.class_agnostic:  # All of an image's boxes, as one class.
        found, rows = _suppress(
            add, add("Reshape", boxes, [0, -1, 4]), add("Reshape", scores, [0, 1, -1]), settings
        )
        return found._replace(classes=add("Mod", rows, classes))
    # Each class, as an image of its own.
    boxes = add("Reshape", add("Flatten", add("Transpose", boxes, perm=[0, 2, 1, 3]), axis=2), [0, -1, 4])
    scores = add("Reshape", add("Flatten", add("Transpose", scores, perm=[0, 2, 1]), axis=2), [0, 1, -1])
    found = _suppress(add, boxes, scores, settings)[0]
    return found._replace(images=add("Div", found.images, classes), classes=add("Mod", found.images, classes))


def _suppress(
    add: _Nodes, boxes: gs.Tensor, scores: gs.Tensor, settings: NmsSettings
) -> tuple[_Selected, gs.Tensor]:
    """Return the detections that are kept, and their rows in `boxes`."""
    compared = add("Add", boxes, [0.0, 0.0, 1.0, 1.0]) if settings.inclusive_pixels else boxes
    limits = [settings.max_boxes], [settings.iou_threshold], [settings.score_threshold]
    kept = add("NonMaxSuppression", compared, scores, *limits)
    images, classes, rows = (add("Gather", kept, column, axis=1) for column in range(3))
    return _Selected(images, add.pick(boxes, images, rows), add("GatherND", scores, kept), classes), rows


def _padded(
    add: _Nodes, found: _Selected, batch: gs.Tensor, slots: int, no_class: int
) -> Sequence[gs.Variable]:
    """Return each image's count, and its best `slots` boxes, scores and classes."""
    is_own = add("Equal", add("Reshape", batch, [-1, 1]), found.images)
    # Spare rows, so that TopK always has enough. Others' detections rank below even these.
    ranked = add("Pad", add("Where", is_own, found.scores, 2 * _EMPTY), [0, 0, 0, slots], _EMPTY)
    best, rows = add.top(ranked, slots)
    boxes, scores, classes = (
        add("Gather", add("Concat", values, spare, axis=0), rows)
        for values, spare in (
            (found.boxes, np.zeros((slots, 4))),
            (found.scores, np.zeros(slots)),
            (found.classes, np.full(slots, no_class)),
        )
    )
    filled = add("Cast", add("Greater", best, _EMPTY), to=_INT32)
    return add("Gather", add("CumSum", filled, 1), [slots - 1], axis=1), boxes, scores, classes
