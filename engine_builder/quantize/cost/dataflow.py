"""A graph reduced to what decides fusion: the operators that see data, and the Q/DQ pairs between them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.export import tensor_spec
from engine_builder.ir.float_model import Edge
from engine_builder.ir.operators import (
    AVERAGE_POOLS,
    CLAMPS,
    DEQUANTIZE,
    QUANTIZE,
    WEIGHTED,
    selected_inputs,
)
from engine_builder.ir.run import RunError, Runner, guessed_shapes
from engine_builder.ir.shapes import infer_types
from quantrt.tensors import FREE, Shape

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
POINTWISE = (
    *ARITHMETIC,
    *CLAMPS,
    *("LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Mish", "Gelu"),
    *("Erf", "Exp", "Pow", "Sqrt", "Neg", "Min", "Max"),
)
_PASS_THROUGH = (QUANTIZE, DEQUANTIZE, "Cast", "Identity", "Dropout")

Role = Literal["layer", "pointwise", "move", "average", "output", "other"]
# The inputs that have a pair, weights included. Equal values stand for equal scales.
Pairs = Mapping[Edge, Hashable]


@dataclass(eq=False)
class Read:
    tensor: str
    edge: Edge
    reader: "Op"


@dataclass(eq=False)
class Op:
    """A node with one result. A Split becomes one Slice for each of its outputs."""

    name: str
    kind: str
    role: Role
    result: str
    reads: list[Read] = field(default_factory=list)
    per_channel: bool = False  # It has a constant operand with more than one value.
    weights: Shape = ()
    depthwise: bool = False
    multiply_adds: int = 0


@dataclass(frozen=True)
class Dataflow:
    ops: list[Op]
    inputs: list[str]
    shapes: Mapping[str, Shape]
    makers: Mapping[str, Op]
    reads: Mapping[str, list[Read]]
    # Tensors on the way to a layer. The others belong to the decode tail.
    body: set[str]

    def shape(self, tensor: str) -> Shape:
        return self.shapes.get(tensor, ())


def tensor_shapes(
    graph: gs.Graph, input_shapes: Mapping[str, Shape] | None = None, *, may_run: bool = True
) -> dict[str, Shape]:
    """Infer the tensors' shapes, and run the graph for the rest. What neither can tell is left out."""
    inputs = {**guessed_shapes(graph), **(input_shapes or {})}
    shapes = {
        name: kind.shape
        for name, kind in infer_types(graph, inputs).items()
        if kind.shape is not None and FREE not in kind.shape
    }
    unknown = [t.name for node in graph.nodes for t in node.outputs if t.name and t.name not in shapes]
    if unknown and may_run:
        feeds = {spec.name: np.ones(inputs[spec.name], spec.dtype) for spec in map(tensor_spec, graph.inputs)}
        try:
            results = Runner(graph, unknown)(feeds)
        except RunError:
            return shapes
        shapes |= {name: values.shape for name, values in results.items() if isinstance(values, np.ndarray)}
    return shapes


def read_graph(graph: gs.Graph, shapes: Mapping[str, Shape]) -> tuple[Dataflow, dict[Edge, Hashable]]:
    """Separate a graph, with or without Q/DQ nodes, into its dataflow and its pairs."""
    # Each tensor that depends on the input -> the tensor that holds its values, and its scale.
    data: dict[str, tuple[str, Hashable]] = {tensor.name: (tensor.name, None) for tensor in graph.inputs}
    int8_constants: set[str] = set()
    shapes = dict(shapes)
    ops: list[Op] = []
    pairs: dict[Edge, Hashable] = {}

    def connect(op: Op, edge: Edge, tensor: gs.Tensor) -> None:
        source, scale = data[tensor.name]
        op.reads.append(Read(source, edge, op))
        if scale is not None:
            pairs[edge] = scale

    names: set[str] = set()
    for index, node in enumerate(graph.nodes):
        slots = [slot for slot, tensor in enumerate(node.inputs) if tensor.name in data]
        if not slots or node.op in ("Shape", "Size"):
            if node.op == DEQUANTIZE or any(tensor.name in int8_constants for tensor in node.inputs[:1]):
                int8_constants.update(tensor.name for tensor in node.outputs)
            continue
        if node.op in _PASS_THROUGH and slots[0] == 0:
            source, before = data[node.inputs[0].name]
            after = _scale_of(node) if node.op in (QUANTIZE, DEQUANTIZE) else before
            if node.op != QUANTIZE or before in (None, after):
                data[node.outputs[0].name] = source, after
                continue
        shapes.update((t.name, tuple(t.shape)) for t in node.inputs if isinstance(t, gs.Constant))
        if node.op in POINTWISE and node.inputs[slots[0]].name in shapes:
            shapes.setdefault(node.outputs[0].name, shapes[node.inputs[slots[0]].name])
        name = node.name if node.name and node.name not in names else f"{node.op}#{index}"
        names.add(name)
        for output in node.outputs if node.op == "Split" else node.outputs[:1]:
            ops.append(_describe(node, name, output.name, slots, shapes))
            for slot in slots:
                connect(ops[-1], Edge(name, slot), node.inputs[slot])
        for slot, tensor in enumerate(node.inputs[:2]):
            if node.op in WEIGHTED and tensor.name in int8_constants:
                pairs[Edge(name, slot)] = "weights"
        scale = _scale_of(node) if node.op == QUANTIZE else None
        data |= {tensor.name: (tensor.name, scale) for tensor in node.outputs if tensor.name}
    for position, tensor in enumerate(graph.outputs):
        if tensor.name in data:
            ops.append(Op(tensor.name, "Output", "output", f"{tensor.name}#output{position}"))
            connect(ops[-1], Edge.output(position), tensor)
    return _link(ops, [tensor.name for tensor in graph.inputs], shapes), pairs


def _scale_of(node: gs.Node) -> Hashable:
    scale = node.inputs[1]
    if not isinstance(scale, gs.Constant) and scale.inputs and scale.inputs[0].op == "Constant":
        scale = scale.inputs[0].attrs.get("value", scale)
    return float(np.max(scale.values)) if isinstance(scale, gs.Constant) else str(scale.name)


def _describe(node: gs.Node, name: str, result: str, slots: list[int], shapes: Mapping[str, Shape]) -> Op:
    if node.op == QUANTIZE:  # It changes the scale of a tensor that is INT8 already.
        return Op(name, "Identity", "move", result)
    op = Op(name, "Slice" if node.op == "Split" else node.op, "other", result)
    if node.op in WEIGHTED:
        data, op.weights = (shapes.get(tensor.name, ()) for tensor in node.inputs[:2])
        op.role = "layer"
        op.depthwise = node.op == "Conv" and node.attrs.get("group", 1) > 1 and op.weights[1:2] == (1,)
        depth = op.weights[1:] if node.op.startswith("Conv") else data[-1:]
        places = data if node.op == "ConvTranspose" else shapes.get(result, ())
        op.multiply_adds = math.prod(depth) * math.prod(places)
    elif node.op in POINTWISE:
        op.role = "pointwise"
        constants = [t for slot, t in enumerate(node.inputs) if t.name and slot not in slots]
        op.per_channel = any(math.prod(shapes.get(tensor.name, ())) > 1 for tensor in constants)
    elif node.op in (*AVERAGE_POOLS, "ReduceMean"):
        op.role = "average"
    elif node.op == "Pad" or (selected_inputs(node) and not node.op.startswith(("Reduce", "Global"))):
        op.role = "move"
    return op


def _link(ops: list[Op], inputs: list[str], shapes: Mapping[str, Shape]) -> Dataflow:
    reads: dict[str, list[Read]] = defaultdict(list)
    distributions: set[str] = set()  # A fixed weighted sum over these only decodes boxes.
    for op in ops:
        for read in op.reads:
            reads[read.tensor].append(read)
        if op.kind == "Softmax" or (op.role == "move" and op.reads[0].tensor in distributions):
            distributions.add(op.result)
    body: set[str] = set()
    for op in reversed(ops):
        sources = {read.tensor for read in op.reads}
        if op.result in body or (op.role == "layer" and not sources <= distributions):
            body |= sources
    return Dataflow(ops, inputs, shapes, {op.result: op for op in ops}, reads, body)


def attention_blocks(flow: Dataflow) -> list[list[Op]]:
    """Find each MatMul, Softmax, MatMul, with the scaling and masking between them."""
    blocks = []
    for first in (op for op in flow.ops if op.kind == "MatMul" and len(op.reads) == 2):
        block = [first]
        while len(reads := flow.reads[block[-1].result]) == 1:
            block.append(reads[0].reader)
            if block[-1].role not in ("pointwise", "move") and block[-1].kind not in ("Softmax", "Where"):
                break
        last = block[-1]
        if last.kind == "MatMul" and len(last.reads) == 2 and any(op.kind == "Softmax" for op in block):
            blocks.append(block)
    return blocks
