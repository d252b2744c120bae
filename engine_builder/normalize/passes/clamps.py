"""Remove redundant Relu and Clip nodes, and merge consecutive ones."""

from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, bypass, optional_input, produced_by, sole_consumer, tidy, values_of
from engine_builder.ir.float_model import EVERYTHING, Edge, FloatModel, Interval
from engine_builder.ir.fold import remove_identities
from engine_builder.ir.operators import CLAMPS, averages, selected_inputs

_UNIT_INTERVAL = ("Sigmoid", "HardSigmoid", "Softmax")


def clamp_limits(node: gs.Node) -> Interval | None:
    """Return the limits of a Relu or of a float Clip with constant limits, else None."""
    if node.op == "Relu":
        return 0.0, np.inf
    if node.op != "Clip":
        return None
    limits = list(EVERYTHING)
    for side in (0, 1):
        if (tensor := optional_input(node, side + 1)) is not None:
            values = values_of(tensor)
            if values is None or values.dtype != np.float32:
                return None
            limits[side] = float(values.item())
    return limits[0], limits[1]


def set_limits(editor: Editor, node: gs.Node, limits: Interval) -> None:
    """Turn `node` into the simplest clamp with these limits, or remove it. Mutates the graph."""
    if limits == clamp_limits(node) and limits != EVERYTHING:
        return
    if limits == EVERYTHING:
        bypass(editor.graph, node)
    elif limits == (0, np.inf):
        node.op, node.inputs = "Relu", node.inputs[:1]
    else:
        operands = [
            editor.constant(f"{node.name}/{side}", limit, np.float32)
            if np.isfinite(limit)
            else gs.Variable.empty()
            for side, limit in zip(("min", "max"), limits, strict=True)
        ]
        node.op, node.inputs = "Clip", [node.inputs[0], *operands[: 1 + int(np.isfinite(limits[1]))]]


def value_bounds(graph: gs.Graph) -> dict[str, Interval]:
    """Compute a guaranteed interval for each tensor's values."""
    bounds: dict[str, Interval] = defaultdict(lambda: EVERYTHING)
    for node in graph.nodes:
        if (limits := clamp_limits(node)) is not None:
            own = _clamped(bounds[node.inputs[0].name], limits)
        elif node.op in _UNIT_INTERVAL:
            own = (0.0, 1.0)
        elif averages(node):
            own = _hull([bounds[node.inputs[0].name], (0.0, 0.0)])
        elif sources := selected_inputs(node):
            own = _hull([bounds[tensor.name] for tensor in sources])
        else:
            continue
        for output in node.outputs if node.op == "Split" else node.outputs[:1]:
            bounds[output.name] = own
    return bounds


def remove_redundant_clamps(model: FloatModel) -> None:
    """Drop saturation limits that their input can never exceed. Exact. Mutates `model`."""
    editor, bounds = Editor(model.graph), value_bounds(model.graph)
    for node in list(model.graph.nodes):
        if node.name in model.saturations and (limits := clamp_limits(node)) is not None:
            set_limits(editor, node, _without_sides(limits, bounds[node.inputs[0].name]))
    tidy(model.graph)


def trim_saturations(model: FloatModel, scales: Mapping[Edge, float]) -> None:
    """Drop saturation limits that a later clamp, or a Q in `scales`, repeats. Exact. Mutates `model`."""
    graph, editor = model.graph, Editor(model.graph)
    # Beyond its interval here, a tensor's value makes no difference.
    relevant: dict[str, list[Interval]] = defaultdict(list)
    for position, output in enumerate(graph.outputs):
        relevant[output.name].append(_int8_range(scales.get(Edge.output(position))))
    for node in list(reversed(graph.nodes)):
        later = _hull(
            [interval for output in node.outputs for interval in relevant[output.name]] or [EVERYTHING]
        )
        limits, inputs = clamp_limits(node), list(node.inputs)
        if limits is not None and node.name in model.saturations and node.op == "Clip":
            limits = _without_sides(limits, later)
            set_limits(editor, node, limits)
        for slot, tensor in enumerate(inputs):
            if Edge(node.name, slot) in scales:
                relevant[tensor.name].append(_int8_range(scales[Edge(node.name, slot)]))
            elif limits is not None:
                relevant[tensor.name].append(_clamped(later, limits))
            elif node.op not in ("Shape", "Size"):
                moved = any(tensor is source for source in selected_inputs(node)) and not _gives_indices(node)
                relevant[tensor.name].append(later if moved else EVERYTHING)
        for body in node.subgraphs(recursive=True):
            for name in {tensor.name for inner in body.nodes for tensor in inner.inputs}:
                relevant[name].append(EVERYTHING)
    remove_identities(graph)


def merge_clamps(graph: gs.Graph, apart: Container[str] = ()) -> list[str]:
    """Merge consecutive clamps into one, which TensorRT can fuse into the previous layer.

    Exact. Mutates `graph`. Nodes named in `apart` are not merged into their predecessor.
    """
    editor, merged = Editor(graph), []
    for node in list(graph.nodes):
        second = clamp_limits(node)
        earlier = produced_by(node.inputs[0], *CLAMPS) if second else None
        first = clamp_limits(earlier) if earlier and sole_consumer(graph, node.inputs[0]) else None
        if first and second and node.name not in apart:
            merged.append(node.name)
            bypass(graph, node)
            set_limits(editor, earlier, _clamped(first, second))
    remove_identities(graph)
    return merged


def _gives_indices(node: gs.Node) -> bool:
    return node.op == "MaxPool" and len(node.outputs) > 1


def _int8_range(scale: float | None) -> Interval:
    return EVERYTHING if scale is None else (-128 * scale, 127 * scale)


def _clamped(interval: Interval, limits: Interval) -> Interval:
    low, high = (min(max(end, limits[0]), limits[1]) for end in interval)
    return low, high


def _hull(intervals: list[Interval]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _without_sides(limits: Interval, inner: Interval) -> Interval:
    """Remove each side of `limits` that `inner` already satisfies, up to float32 rounding."""
    low, high = limits
    return (
        -np.inf if inner[0] >= low - 1e-6 * abs(low) else low,
        np.inf if inner[1] <= high + 1e-6 * abs(high) else high,
    )
