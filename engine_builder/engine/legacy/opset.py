"""Lower opsets 13 to 17 for the parsers of TensorRT 7.1 to 8.5."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.checks.targets import FIRST_RELEASE, TargetLimits
from engine_builder.ir.edit import Editor, optional_input, tidy, values_of
from engine_builder.ir.run import Runner
from quantrt.tensors import Shape, Tensors

# Newer attributes, at the value that older opsets imply.
_IMPLIED = {"allowzero": 0, "training_mode": 0, "noop_with_empty_axes": 0, "select_last_index": 0, "start": 0}
_NEEDS_SHAPES = ("Softmax", "LogSoftmax", "Resize", "LayerNormalization")


class _Context(NamedTuple):
    editor: Editor
    shapes: Mapping[str, Shape]

    def apply(self, node: gs.Node, op: str, *operands: gs.Tensor | float, **attrs: object) -> gs.Variable:
        name = f"{node.name}/{op}"
        tensors = [
            self.editor.constant(f"{name}/by", o, np.float32) if isinstance(o, float) else o for o in operands
        ]
        return self.editor.add(op, name, tensors, **attrs)


def lower_for(graph: gs.Graph, limits: TargetLimits, feeds: Tensors) -> None:
    """Lower `graph` in place to the target's opset. Exact, except that Round rounds halves up.

    Nodes with no older equivalent are left for the checker to report.
    """
    opset = min(graph.opset, limits.max_opset)
    names = [
        t.name for node in graph.nodes if node.op in _NEEDS_SHAPES for t in (node.inputs[0], node.outputs[0])
    ]
    context = _Context(Editor(graph), {name: one.shape for name, one in Runner(graph, names)(feeds).items()})
    for node in list(graph.nodes):
        if node.op == "Reshape" and (shape := values_of(node.inputs[1])) is not None and shape.all():
            node.attrs.pop("allowzero", None)  # With no zero in the shape, it changes nothing.
        node.attrs = {
            key: value for key, value in node.attrs.items() if key not in _IMPLIED or value != _IMPLIED[key]
        }
        absent = FIRST_RELEASE.get(node.op, (0, 0)) > limits.tensorrt or not onnx.defs.has(node.op, opset)
        rule = _EXPANSIONS.get(node.op) if absent else _BEFORE_13.get(node.op) if opset < 13 else None
        if rule is not None:
            rule(context, node)
    graph.opset = opset
    tidy(graph)


def _become(node: gs.Node, op: str, *inputs: gs.Tensor, **attrs: object) -> None:
    node.op, node.attrs, node.inputs = op, dict(attrs), list(inputs)


def _hard_swish(context: _Context, node: gs.Node) -> None:
    _become(
        node, "Mul", node.inputs[0], context.apply(node, "HardSigmoid", node.inputs[0], alpha=1 / 6, beta=0.5)
    )


def _round(context: _Context, node: gs.Node) -> None:
    _become(node, "Floor", context.apply(node, "Add", node.inputs[0], 0.5))


def _or_equal(context: _Context, node: gs.Node) -> None:
    _become(
        node, "Not", context.apply(node, "Less" if node.op == "GreaterOrEqual" else "Greater", *node.inputs)
    )


def _layer_norm(context: _Context, node: gs.Node) -> None:
    x, gain, shift = node.inputs[0], node.inputs[1], optional_input(node, 2)
    rank = len(context.shapes[x.name])
    axes = list(range(node.attrs.get("axis", -1) % rank, rank))
    centred = context.apply(node, "Sub", x, context.apply(node, "ReduceMean", x, axes=axes))
    variance = context.apply(node, "ReduceMean", context.apply(node, "Mul", centred, centred), axes=axes)
    spread = context.apply(
        node, "Sqrt", context.apply(node, "Add", variance, float(node.attrs.get("epsilon", 1e-5)))
    )
    normal = context.apply(node, "Div", centred, spread)
    if shift is None:
        _become(node, "Mul", normal, gain)
    else:
        _become(node, "Add", context.apply(node, "Mul", normal, gain), shift)


def _input_to_attribute(context: _Context, node: gs.Node) -> None:
    values = values_of(optional_input(node, 1))
    if values is not None and values.size:
        node.attrs["split" if node.op == "Split" else "axes"] = values.ravel().tolist()
    if values is not None or optional_input(node, 1) is None:
        node.inputs = node.inputs[:1]


def _softmax(context: _Context, node: gs.Node) -> None:
    """Move the axis last. Before opset 13, Softmax ran over the axis and all later ones together."""
    last = len(context.shapes[node.inputs[0].name]) - 1
    axis = node.attrs.get("axis", -1) % (last + 1)
    node.attrs["axis"] = last
    if axis != last:
        order = [last if index == axis else axis if index == last else index for index in range(last + 1)]
        moved = context.apply(node, "Transpose", node.inputs[0], perm=order)
        _become(node, "Transpose", context.apply(node, node.op, moved, axis=last), perm=order)


def _resize(context: _Context, node: gs.Node) -> None:
    """Adapt Resize to TensorRT 7.1: each coordinate mode needs sizes or scales, and nearest needs floor."""
    before, after = (context.shapes[t.name] for t in (node.inputs[0], node.outputs[0]))
    factors, attrs, editor = np.divide(after, before, dtype=np.float32), node.attrs, context.editor
    mode = attrs.get("coordinate_transformation_mode", "half_pixel")
    nearest, rounding = (
        attrs.get("mode", "nearest") == "nearest",
        attrs.get("nearest_mode", "round_prefer_floor"),
    )
    centred = "half_pixel" in mode and rounding.startswith("round")
    if nearest and (set(before[2:]) == {1} or (centred and (factors == factors.round()).all())):
        mode = attrs["coordinate_transformation_mode"] = "asymmetric"  # Each pixel is only repeated.
        attrs["nearest_mode"] = "floor"
    has_sizes = optional_input(node, 3) is not None
    if has_sizes and mode == "asymmetric" and not nearest and tuple(np.floor(factors * before)) == after:
        node.inputs = [*node.inputs[:2], editor.constant(f"{node.name}/scales", factors)]
    elif not has_sizes and mode == "align_corners":
        sizes = editor.constant(f"{node.name}/sizes", after, np.int64)
        node.inputs = [*node.inputs[:2], gs.Variable.empty(), sizes]
    for slot in (1, 2):  # These are optional only from opset 13.
        if optional_input(node, slot) is None:
            node.inputs[slot] = editor.constant(f"{node.name}/unused", [], np.float32)


_Rule = Callable[[_Context, gs.Node], None]
_EXPANSIONS: dict[str, _Rule] = {
    "HardSwish": _hard_swish,
    "Round": _round,
    "LayerNormalization": _layer_norm,
    **dict.fromkeys(("GreaterOrEqual", "LessOrEqual"), _or_equal),
}
_BEFORE_13: dict[str, _Rule] = {
    "Resize": _resize,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum", "Split"), _input_to_attribute),
}
