"""Q/DQ placement: choose the inputs that get a pair.

Pairs go on inputs only. So no Q stands between a layer and its activation, and the decode tail and the
outputs stay in float.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import produced_by, producer, sole_consumer
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import AVERAGE_POOLS, CLAMPS, LAYERS, WEIGHTED, selected_inputs
from engine_builder.ir.shapes import infer_types

NO_RANGE = "the source has no range for its input, and there was no data"

_ACTIVATIONS = (
    *CLAMPS,
    "LeakyRelu",
    "PRelu",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Tanh",
    "Softplus",
    "Elu",
)


@dataclass(frozen=True)
class Placement:
    activations: list[Edge]
    weights: list[Edge]
    float_layers: dict[str, str]  # node name -> why


def place(model: FloatModel, *, can_measure: bool, keep_float: Mapping[str, str] | None = None) -> Placement:
    """Quantize every layer that has ranges or can get them, but those in `keep_float` (name -> why)."""
    graph, placement = model.graph, Placement([], [], {})
    unfit = {**_unfit_layers(graph), **(keep_float or {})}

    def has_range(edge: Edge) -> bool:
        return (can_measure or edge in model.grids) and edge.node not in unfit

    for node in (node for node in graph.nodes if node.op in WEIGHTED):
        edges = [Edge(node.name, slot) for slot in (0, 1)]
        weights = [edge for edge in edges if isinstance(node.inputs[edge.slot], gs.Constant)]
        activations = [edge for edge in edges if edge not in weights]
        if node.name in unfit:
            placement.float_layers[node.name] = unfit[node.name]
        elif not all(map(has_range, activations)):
            placement.float_layers[node.name] = NO_RANGE
        else:
            placement.activations.extend(activations)
            placement.weights.extend(weights)
    placement.activations.extend(_between_layers(graph, set(placement.activations), has_range))
    return placement


def keep_placement(model: FloatModel, keep_float: Mapping[str, str] | None = None) -> Placement:
    """Keep the source's own Q/DQ pairs, wherever the portable form allows them."""
    graph, placement = model.graph, Placement([], [], {})
    unfit = {**_unfit_layers(graph), **(keep_float or {})}
    for node in graph.nodes:
        steps = model.weight_steps.get(Edge(node.name, 1))
        if (
            node.op == "ConvTranspose"
            and steps is not None
            and not np.ptp(steps)
            and node.name not in (keep_float or {})
        ):
            del unfit[node.name]
        if node.name in unfit:
            placement.float_layers[node.name] = unfit[node.name]
        if node.name in unfit or node.name in model.saturations:
            continue
        edges = [Edge(node.name, slot) for slot in range(len(node.inputs))]
        constant = [isinstance(tensor, gs.Constant) for tensor in node.inputs]
        own = [e for e in edges if e in model.grids and not model.grids[e].inherited and not constant[e.slot]]
        placement.activations.extend(own)
        if node.op in WEIGHTED:
            placement.weights.extend(e for e in edges[:2] if e in model.weight_steps and constant[e.slot])
            if not all(edge in model.grids or edge in model.weight_steps for edge in edges[:2]):
                placement.float_layers[node.name] = "the source left it so, and --keep-placement was given"
    outputs = map(Edge.output, range(len(graph.outputs)))
    placement.activations.extend(
        edge
        for edge in outputs
        if edge in model.grids
        and not model.grids[edge].inherited
        and graph.outputs[edge.slot].dtype == np.float32
    )
    return placement


def _unfit_layers(graph: gs.Graph) -> dict[str, str]:
    needs_types = any(n.op in LAYERS and not isinstance(n.inputs[1], gs.Constant) for n in graph.nodes)
    types, unfit = infer_types(graph) if needs_types else {}, {}
    for node in (node for node in graph.nodes if node.op in WEIGHTED):
        other = node.inputs[1]
        if isinstance(other, gs.Constant):
            is_float = other.dtype == np.float32
        else:
            is_float = other.name not in types or types[other.name].element == onnx.TensorProto.FLOAT
        if node.op == "ConvTranspose":
            unfit[node.name] = "TensorRT has no dependable INT8 ConvTranspose"
        elif not is_float:
            unfit[node.name] = "it does not compute in float32"
        elif node.op == "Conv" and not isinstance(other, gs.Constant):
            unfit[node.name] = "its kernel is computed at run time"
        elif _decodes_a_distribution(node):
            unfit[node.name] = "it belongs to the decode tail"
    return unfit


def _decodes_a_distribution(layer: gs.Node) -> bool:
    """Detect a fixed weighted sum over a Softmax, as in YOLOv8's box decoding."""
    tensor, weights = layer.inputs[0], layer.inputs[1]
    while (maker := producer(tensor)) is not None and (selected_inputs(maker) or maker.op in CLAMPS):
        tensor = maker.inputs[0]
    one_output = isinstance(weights, gs.Constant) and weights.values.size == max(weights.shape, default=1)
    return one_output and maker is not None and maker.op == "Softmax"


def _between_layers(graph: gs.Graph, layer_edges: set[Edge], has_range: Callable[[Edge], bool]) -> list[Edge]:
    """Skip inputs and average pools, where a pair keeps the data in INT8 from one layer to the next."""
    int8_layers = {edge.node for edge in layer_edges}
    wanted_in_int8: set[str] = set()
    added = []
    for node in reversed(graph.nodes):
        slots = [slot for slot in range(len(node.inputs)) if Edge(node.name, slot) in layer_edges]
        if not slots and any(output.name in wanted_in_int8 for output in node.outputs):
            wanted_in_int8.update(
                t.name for t in (node.inputs[:1] if node.op in _ACTIVATIONS else selected_inputs(node))
            )
            slot = _slot_to_quantize(graph, node, int8_layers)
            if slot is not None and has_range(Edge(node.name, slot)):
                slots = [slot]
                added.append(Edge(node.name, slot))
        wanted_in_int8.update(node.inputs[slot].name for slot in slots)
    return added[::-1]


def _slot_to_quantize(graph: gs.Graph, node: gs.Node, int8_layers: set[str]) -> int | None:
    if node.op in AVERAGE_POOLS:
        source = _before_activation(node.inputs[0])
        if source is not None and source.op == "Add":
            return 0 if _slot_to_quantize(graph, source, int8_layers) is not None else None
        return 0 if source is not None and source.name in int8_layers else None
    if node.op != "Add" or any(isinstance(tensor, gs.Constant) for tensor in node.inputs):
        return None
    branches = []
    for slot, tensor in enumerate(node.inputs):
        conv = _before_activation(tensor)
        if (
            conv is not None
            and conv.op == "Conv"
            and conv.name in int8_layers
            and sole_consumer(graph, tensor)
        ):
            branches.append((len(conv.inputs[0].outputs), slot))
    # Of two Convs, the shortcut is the one that shares its input with the block's first layer.
    return 1 - min(branches)[1] if branches else None


def _before_activation(tensor: gs.Tensor) -> gs.Node | None:
    while (maker := producer(tensor)) is not None:
        gated = (
            [x for x, gate in (maker.inputs, maker.inputs[::-1]) if _is_gate(gate, x)]
            if maker.op == "Mul"
            else []
        )
        if maker.op not in _ACTIVATIONS and not gated:
            return maker
        tensor = gated[0] if gated else maker.inputs[0]
    return None


def _is_gate(gate: gs.Tensor, x: gs.Tensor) -> bool:
    """SiLU, hard swish and Mish multiply x by activations of x."""
    while (maker := produced_by(gate, *_ACTIVATIONS)) is not None:
        gate = maker.inputs[0]
        if gate is x:
            return True
    return False
