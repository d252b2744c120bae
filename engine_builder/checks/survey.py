"""Cached facts about a graph, shared by the checks."""

from functools import cached_property

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.checks.targets import LIMITS, Target
from engine_builder.ir.edit import all_nodes, optional_input, producer, values_of
from engine_builder.ir.export import onnx_type
from engine_builder.ir.fold import fold_constants
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, selected_inputs
from engine_builder.ir.run import RunError, guessed_shapes
from engine_builder.ir.shapes import TensorType, infer_types
from quantrt.tensors import Array, Shape

_KEEP_CODES = ("Clip", "Relu", "Pad", "Resize")


def type_name(dtype: object) -> str:
    """Return ONNX's lower-case name of a type: `int8`, `float16`, or `float` for float32."""
    number = onnx_type(dtype)
    known = number in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(number)).lower() if known else f"type {number}"


class Survey:
    """A read-only view of a graph from `load_graph`, for one target."""

    def __init__(self, graph: gs.Graph, target: Target = Target.PORTABLE) -> None:
        self.graph, self.target, self.limits = graph, target, LIMITS[target]
        self.nodes = list(all_nodes(graph))
        self.qdq = [n for n in self.nodes if n.op in (QUANTIZE, DEQUANTIZE) and len(n.inputs) >= 2]
        self._static: set[str] = set()
        self._code_types = {t.name: type_name(t.dtype) for t in graph.inputs}
        for node in self.nodes:
            self._note(node)

    def _note(self, node: gs.Node) -> None:
        if not node.outputs:
            return
        if node.inputs and all(map(self.is_static, node.inputs)) and not any(node.subgraphs()):
            self._static.update(tensor.name for tensor in node.outputs)
        if node.op == QUANTIZE:
            zero = optional_input(node, 2)
            declared = node.attrs.get("output_dtype") or onnx.TensorProto.UINT8
            kind = self.stored_type(zero) if zero else type_name(declared)
        elif node.op == "Cast":
            kind = type_name(node.attrs.get("to", 0))
        elif node.inputs and (node.op in _KEEP_CODES or selected_inputs(node)):
            kind = self.stored_type(node.inputs[0])
        else:
            return
        if kind:
            self._code_types.update({tensor.name: kind for tensor in node.outputs})

    def is_static(self, tensor: gs.Tensor) -> bool:
        """Check whether the tensor is independent of the graph's inputs."""
        return not tensor.name or isinstance(tensor, gs.Constant) or tensor.name in self._static

    def stored_type(self, tensor: gs.Tensor) -> str | None:
        """Return the type traced from constants, inputs, Q and Cast, or None if unknown.

        ONNX's type inference cannot be used: it stops at vendor operators.
        """
        if isinstance(tensor, gs.Constant):
            return type_name(tensor.values.dtype)
        return self._code_types.get(tensor.name)

    def code_type(self, node: gs.Node) -> str | None:
        """Return the quantized type that a Q writes or a DQ reads."""
        zero = optional_input(node, 2)
        codes = node.outputs[0] if node.op == QUANTIZE else node.inputs[0]
        return self.stored_type(codes) or (self.stored_type(zero) if zero else None)

    def values(self, tensor: gs.Tensor | None) -> Array | None:
        """Return the values of a constant or a constant-foldable tensor, or None."""
        if tensor is None or isinstance(tensor, gs.Constant) or not self.is_static(tensor):
            return values_of(tensor)
        return self._folded.get(tensor.name)

    def operators_behind(self, tensor: gs.Tensor) -> set[str]:
        """List the operators that compute a static tensor."""
        seen: dict[int, str] = {}
        stack = [tensor]
        while stack:
            node = producer(stack.pop())
            if node is not None and id(node) not in seen:
                seen[id(node)] = node.op
                stack.extend(node.inputs)
        return set(seen.values())

    def shape(self, tensor: gs.Tensor) -> Shape | None:
        """Infer a tensor's shape, using guessed sizes for dynamic input dimensions."""
        while (maker := producer(tensor)) is not None and maker.op in (QUANTIZE, DEQUANTIZE, "Cast", "Clip"):
            tensor = maker.inputs[0]
        if isinstance(tensor, gs.Constant):
            return tuple(tensor.values.shape)
        known = self._types.get(tensor.name)
        return known.shape if known else None

    def scale_axes(self, node: gs.Node) -> tuple[int, ...]:
        """Return the target's axis for per-channel scales, or two if its releases disagree."""
        if "axis" in node.attrs:
            return (int(node.attrs["axis"]),)
        return self.limits.default_axes if self.graph.opset >= 13 else (0,)

    @cached_property
    def _types(self) -> dict[str, TensorType]:
        return infer_types(self.graph, guessed_shapes(self.graph))

    @cached_property
    def _folded(self) -> dict[str, Array]:
        copy = self.graph.copy()
        try:
            fold_constants(copy)
        except RunError:
            return {}  # The trial run reports it.
        inputs = (tensor for node in all_nodes(copy) for tensor in node.inputs)
        return {t.name: np.asarray(t.values) for t in inputs if isinstance(t, gs.Constant)}
