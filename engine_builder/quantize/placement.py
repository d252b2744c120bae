"""Q/DQ placement: choose the inputs that get a pair.

Layers get pairs on their inputs, so the decode tail and the outputs stay in float. The operators between
layers get pairs where the cost model predicts a faster engine.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.checks.targets import Target
from engine_builder.ir.edit import producer
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import CLAMPS, LAYERS, WEIGHTED, selected_inputs
from engine_builder.ir.shapes import infer_types
from engine_builder.quantize.cost.dataflow import Op, attention_blocks, read_graph, tensor_shapes
from engine_builder.quantize.cost.estimate import Estimate, LocalEstimator, estimate
from engine_builder.quantize.cost.fusion import has_int8_kernel
from engine_builder.quantize.cost.rules import rules_for
from engine_builder.quantize.links import Link, connect, find_links
from engine_builder.quantize.sharing import ScaleGroups
from quantrt.tensors import Shape

NO_RANGE = "the source has no range for its input, and there was no data"
FASTER_IN_FLOAT = "its reformats would cost more than INT8 saves"
NO_ATTENTION_KERNEL = "TensorRT fuses attention of this size only in float"

# At batch 1 launches dominate, so pairs that split a kernel stop at this multiple of FP16's kernels.
MAX_KERNEL_RATIO = 1.15
# Only layers with little of the work are left in float for speed: the estimate is too coarse for the rest.
_MAX_FASTER_IN_FLOAT_SHARE = 0.04
# Tensor cores need every dimension of a matrix product to be about this large.
_MIN_MATRIX_SIDE = 16


@dataclass(frozen=True)
class Placement:
    activations: list[Edge]
    weights: list[Edge]
    float_layers: dict[str, str]  # node name -> why
    # Nodes whose pairs make sense only together, such as the Sigmoid and the Mul of a SiLU.
    together: list[list[str]] = field(default_factory=list)


def place(
    model: FloatModel,
    *,
    can_measure: bool,
    keep_float: Mapping[str, str] | None = None,
    target: Target = Target.PORTABLE,
    shapes: Mapping[str, Shape] | None = None,
) -> Placement:
    """Place pairs for the fastest predicted engine, leaving out the nodes in `keep_float` (name -> why).

    `shapes` are those of all tensors (default: inferred, for a batch of one).
    """
    return Placer(model, can_measure=can_measure, target=target, shapes=shapes).place(keep_float or {})


class Placer:
    """Places one model's pairs, and estimates the engine's time, for any set of nodes kept in float."""

    def __init__(
        self, model: FloatModel, *, can_measure: bool, target: Target, shapes: Mapping[str, Shape] | None
    ) -> None:
        graph = model.graph
        self._model, self._rules = model, rules_for(target)
        self._flow = flow = read_graph(graph, shapes or tensor_shapes(graph, may_run=False))[0]
        self._layers = {node.name: node for node in graph.nodes if node.op in WEIGHTED}
        self._scales = self._expected_scales()
        self._unfit = {**self._unfused_attention(), **_unfit_layers(graph)}
        for name in self._layers:
            if not can_measure and not all(edge in model.grids for edge in self._operands(name, False)):
                self._unfit.setdefault(name, NO_RANGE)
        self._links = [
            link
            for link in find_links(flow, self._rules)
            if can_measure or all(edge in model.grids for edge in link.edges)
        ]

    def place(self, keep_float: Mapping[str, str]) -> Placement:
        in_float = {**self._unfit, **keep_float}
        in_float |= dict.fromkeys(self._faster_in_float(in_float), FASTER_IN_FLOAT)
        layers, links = self._int8_layers(in_float), self._worthwhile_links(in_float)
        return Placement(
            [edge for name in layers for edge in self._operands(name, False)]
            + [edge for link in links for edge in link.edges],
            [edge for name in layers for edge in self._operands(name, True)],
            {name: in_float[name] for name in self._layers if name in in_float},
            [list(dict.fromkeys(edge.node for edge in link.edges)) for link in links],
        )

    def estimate(self, placement: Placement, in_float: Collection[str] = ()) -> Estimate:
        """Estimate `placement` with the nodes `in_float` moved to float too."""
        placed, in_float = set(placement.activations), {*placement.float_layers, *in_float}
        links = [link for link in self._connected(in_float) if placed.issuperset(link.edges)]
        return estimate(self._flow, self._pairs(in_float, links), self._rules)

    def estimate_fp16(self) -> Estimate:
        return estimate(self._flow, {}, self._rules)

    def _operands(self, layer: str, constant: bool) -> list[Edge]:
        inputs = self._layers[layer].inputs
        return [Edge(layer, slot) for slot in (0, 1) if isinstance(inputs[slot], gs.Constant) == constant]

    def _int8_layers(self, in_float: Collection[str]) -> list[str]:
        return [name for name in self._layers if name not in in_float]

    def _connected(self, in_float: Collection[str]) -> list[Link]:
        allowed = (link for link in self._links if not any(edge.node in in_float for edge in link.edges))
        return connect(self._flow, allowed, set(self._int8_layers(in_float)))

    def _pairs(self, in_float: Collection[str], links: list[Link]) -> dict[Edge, Hashable]:
        edges = [Edge(name, slot) for name in self._int8_layers(in_float) for slot in (0, 1)]
        edges += [edge for link in links for edge in link.edges]
        return {edge: self._scales.get(edge, "weights") for edge in edges}

    def _expected_scales(self) -> dict[Edge, Hashable]:
        """For each input, a value that is equal wherever the plan's scales will be."""
        groups, reads = ScaleGroups(self._model.graph), [read for op in self._flow.ops for read in op.reads]
        trained = {read: self._model.grids[read.edge].step for read in reads if self._is_trained(read.edge)}
        of_tensor = {read.tensor: step for read, step in trained.items()}
        return {
            read.edge: trained.get(read) or of_tensor.get(read.tensor) or groups.of(read.tensor)
            for read in reads
        }

    def _is_trained(self, edge: Edge) -> bool:
        grid = self._model.grids.get(edge)
        return grid is not None and grid.fits_int8 and not grid.merged

    def _unfused_attention(self) -> dict[str, str]:
        """In INT8 these would be three kernels that write the whole matrix of scores."""
        flow = self._flow
        blocks = [
            b for b in attention_blocks(flow) if flow.shape(b[0].result) and not has_int8_kernel(flow, b)
        ]
        return {
            op.name: NO_ATTENTION_KERNEL
            for block in blocks
            if not self._is_trained(Edge(block[0].name, 0))
            for op in (block[0], block[-1])
        }

    def _faster_in_float(self, in_float: Collection[str]) -> list[str]:
        layers = [op for op in self._flow.ops if op.name in self._layers]
        allowance = _MAX_FASTER_IN_FLOAT_SHARE * sum(op.multiply_adds for op in layers)
        # A layer that the source quantized stays INT8.
        layers = [
            op
            for op in layers
            if op.name not in in_float and Edge(op.name, 1) not in self._model.weight_steps
        ]
        layers = [op for op in layers if 0 < op.multiply_adds <= allowance and self._gains_little(op)]
        if not layers:
            return []
        links = self._connected(in_float)
        local = LocalEstimator(self._flow, self._pairs(in_float, links), self._rules)
        activations = {link.depthwise: link.edges for link in links}
        chosen = []
        for op in layers:
            edges = [Edge(op.name, 0), Edge(op.name, 1), *activations.get(op, ())]
            if op.multiply_adds <= allowance and local.change_without(edges).time < 0:
                local.remove(edges)
                allowance -= op.multiply_adds
                chosen.append(op.name)
        return chosen

    def _gains_little(self, layer: Op) -> bool:
        """True for depthwise and very narrow Convs, and for matrix-vector and very small products."""
        if layer.kind == "Conv":
            return layer.depthwise or min(layer.weights[:2]) < _MIN_MATRIX_SIDE
        rows = math.prod(self._flow.shape(layer.result)[:-1])
        return rows == 1 or min(layer.weights[-2:], default=1) < _MIN_MATRIX_SIDE

    def _worthwhile_links(self, in_float: Collection[str]) -> list[Link]:
        links, rules = self._connected(in_float), self._rules
        # An INT8 skip into a Conv always pays.
        optional = [link for link in links if link.host is None]
        if rules.rejects_depthwise_activation:
            optional = [link for link in optional if link.depthwise is None]
        if not optional:
            return links
        local = LocalEstimator(self._flow, self._pairs(in_float, links), rules)
        dropped, splitting = set(), []
        for link in reversed(optional):
            change = local.change_without(link.edges)
            if change.time <= 0:
                dropped.add(link)
                local.remove(link.edges)
            elif change.kernels < 0:
                splitting.append((change, link))
        excess = (
            estimate(self._flow, local.pairs, rules).kernels - MAX_KERNEL_RATIO * self.estimate_fp16().kernels
        )
        for change, link in sorted(splitting, key=lambda entry: entry[0].time):
            if excess > 0:
                dropped.add(link)
                excess += change.kernels
        return [link for link in links if link not in dropped]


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
