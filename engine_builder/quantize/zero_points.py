"""Use all 256 codes for tensors that are never far below zero, although TensorRT's zero point is always 0.

Behind a ReLU or a SiLU, a symmetric scale leaves half the codes unused. Shifting the tensor down before its Q
and back up in the readers' biases halves the step. That is exact only if no reader pads with zeros.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, produced_by, producer, sole_consumer, tensors_read
from engine_builder.ir.float_model import EVERYTHING, Edge
from engine_builder.ir.operators import selected_inputs
from engine_builder.normalize.passes.affine import add_to_bias, has_constant_parameters, output_channels
from engine_builder.normalize.passes.clamps import clamp_limits, set_limits
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.sharing import ScaleGroups

_SILU_MINIMUM, _HARD_SWISH_MINIMUM = -0.2785, -0.375
# A smaller shift gains too little to be worth a changed graph.
_MIN_SHIFT = 64


@dataclass
class _Group:
    """A scale group: the tensors that enter it, and the inputs that read from it."""

    sources: list[gs.Tensor] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


def choose_zero_points(graph: gs.Graph, plan: Plan) -> Plan:
    """Give a zero point to each scale group that can be shifted without an extra kernel."""
    nodes, minima, activations = (
        {node.name: node for node in graph.nodes},
        _minima(graph),
        dict(plan.activations),
    )

    def can_shift(edge: Edge) -> bool:
        entry, layer = activations.get(edge), nodes.get(edge.node)
        if entry is None or entry.origin == "trained" or layer is None or edge.slot:
            return False
        pads = any(layer.attrs.get("pads", ())) or (
            layer.attrs.get("auto_pad", "").startswith("SAME") and math.prod(layer.inputs[1].shape[2:]) > 1
        )
        return layer.op != "ConvTranspose" and has_constant_parameters(layer) and not pads

    for group in _groups(graph):
        if not group.edges or not all(map(can_shift, group.edges)):
            continue
        if not all(tensor.name in minima and _shifts_for_free(graph, tensor) for tensor in group.sources):
            continue
        low, scales = (
            min(0, *(minima[t.name] for t in group.sources)),
            {activations[e].scale for e in group.edges},
        )
        zero_point = math.ceil(255 * low / (low - 127 * max(scales))) - 128
        if len(scales) == 1 and zero_point <= -_MIN_SHIFT:
            activations |= {edge: replace(activations[edge], zero_point=zero_point) for edge in group.edges}
    return replace(plan, activations=activations)


def apply_zero_points(editor: Editor, plan: Plan) -> None:
    """x -> x + shift before each such Q, and bias -> bias - shift * sum(weights) in its readers. Exact."""
    graph = editor.graph
    shifts = {
        edge: entry.zero_point * entry.step for edge, entry in plan.activations.items() if entry.zero_point
    }
    if not shifts:
        return
    nodes, left = {node.name: node for node in graph.nodes}, dict(shifts)
    for group in _groups(graph):
        wanted = {shifts.get(edge) for edge in group.edges}
        if (
            len(wanted) == 1
            and (shift := wanted.pop())
            and all(len(t.inputs) == 1 == len(t.inputs[0].outputs) for t in group.sources)
        ):
            for tensor in group.sources:
                _shift_result(editor, tensor.inputs[0], shift)
            for edge in group.edges:
                del left[edge]
    for edge, shift in left.items():  # Only a part of the plan is applied, so other readers are not shifted.
        layer, name = nodes[edge.node], f"{edge.node}/shift"
        layer.inputs[0] = editor.add(
            "Add", name, [layer.inputs[0], editor.constant(f"{name}/by", shift, np.float32)]
        )
    for edge, shift in shifts.items():
        layer = nodes[edge.node]
        scales, weights = plan.weights.get(Edge(layer.name, 1)), layer.inputs[1].values
        weights = (scales.rounded(weights) if scales else weights).astype(np.float64)
        by_output = weights.T if layer.op == "Gemm" and not layer.attrs.get("transB") else weights
        add_to_bias(
            editor,
            layer,
            -shift * layer.attrs.get("alpha", 1) * by_output.reshape(len(by_output), -1).sum(axis=1),
        )


def _groups(graph: gs.Graph) -> list[_Group]:
    sharing, groups = ScaleGroups(graph), defaultdict[str, _Group](_Group)
    for tensor in graph.inputs:
        groups[sharing.of(tensor.name)].sources.append(tensor)
    for node in graph.nodes:
        inside = selected_inputs(node) if node.name in sharing.movers else []
        for slot, tensor in enumerate(tensors_read(node) if node.op not in ("Shape", "Size") else ()):
            moved = any(tensor is source for source in inside)
            if moved and isinstance(tensor, gs.Constant):
                groups[sharing.of(node.outputs[0].name)].sources.append(tensor)
            elif not moved:
                groups[sharing.of(tensor.name)].edges.append(Edge(node.name, slot))
        for tensor in () if inside else node.outputs:
            groups[sharing.of(tensor.name)].sources.append(tensor)
    for position, tensor in enumerate(graph.outputs):
        groups[sharing.of(tensor.name)].edges.append(Edge.output(position))
    return list(groups.values())


def _minima(graph: gs.Graph) -> dict[str, float]:
    """Lower bounds of the activations' results, and of their sums."""
    minima: dict[str, float] = {}
    for node in graph.nodes:
        limits, operands = clamp_limits(node), [tensor.name for tensor in node.inputs]
        if limits is not None:
            low = max(limits[0], min(minima.get(operands[0], -math.inf), limits[1]))
        elif node.op == "Add":
            low = sum(minima.get(name, -math.inf) for name in operands)
        elif node.op == "HardSwish":
            low = _HARD_SWISH_MINIMUM
        elif node.op == "Mul" and any(_gates(gate, x) for x, gate in (node.inputs, node.inputs[::-1])):
            low = _SILU_MINIMUM
        else:
            continue
        if math.isfinite(low):
            minima[node.outputs[0].name] = low
    return minima


def _gates(gate: gs.Tensor, x: gs.Tensor) -> bool:
    return (sigmoid := produced_by(gate, "Sigmoid")) is not None and sigmoid.inputs[0] is x


def _shifts_for_free(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """A clamp must pass the shift to its layer's bias. Other pointwise kernels take one more constant."""
    maker = tensor.inputs[0]
    return clamp_limits(maker) is None or _clamps_of_a_layer(graph, maker) is not None


def _clamps_of_a_layer(graph: gs.Graph, node: gs.Node) -> tuple[gs.Node, list[gs.Node]] | None:
    clamps = []
    while clamp_limits(node) is not None:
        clamps.append(node)
        maker = producer(node.inputs[0])
        if maker is None or sole_consumer(graph, node.inputs[0]) is None:
            return None
        node = maker
    return (node, clamps) if has_constant_parameters(node) else None


def _shift_result(editor: Editor, node: gs.Node, shift: float) -> None:
    if (found := _clamps_of_a_layer(editor.graph, node)) is None:
        name = f"{node.name}/shift"
        editor.insert_after(node, "Add", name, editor.constant(f"{name}/by", shift, np.float32))
        return
    layer, clamps = found
    add_to_bias(editor, layer, np.full(output_channels(layer), shift))
    for clamp in clamps:
        low, high = clamp_limits(clamp) or EVERYTHING
        set_limits(editor, clamp, (low + shift, high + shift))
