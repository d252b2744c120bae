"""Remove Q/DQ nodes of any type and scale from activations, and record their ranges.

Each integer tensor is tracked as the float tensor that it represents. Operators that ran on the integers run
on those floats instead, and a quantizer's saturation becomes a clamp.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, detach, optional_input, producer, substitute, tidy, values_of
from engine_builder.ir.export import onnx_type
from engine_builder.ir.float_model import FloatModel, Grid
from engine_builder.ir.operators import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE, selected_inputs
from engine_builder.ir.shapes import infer_types
from engine_builder.normalize.dialects.codes import Codes, rounding_parameters
from engine_builder.normalize.dialects.weights import code_limits, code_type
from quantrt.errors import InputError
from quantrt.tensors import Array

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def lift_activations(model: FloatModel) -> dict[str, Grid]:
    """Replace Q ... DQ with a clamp. Exact except for rounding.

    Mutates `model` and returns the grids by tensor name.
    """
    lifter = _Lifter(model)
    for node in list(model.graph.nodes):
        lifter.visit(node)
    lifter.write_integer_outputs()
    tidy(model.graph)
    return lifter.grids


class _Lifter:
    def __init__(self, model: FloatModel) -> None:
        self.model, self.graph, self.editor = model, model.graph, Editor(model.graph)
        self.grids: dict[str, Grid] = {}
        self.codes: dict[str, Codes] = {}
        # Only scales by channel need ranks, and those must be read before the graph changes.
        pairs = [node for node in self.graph.nodes if node.op in (QUANTIZE, DEQUANTIZE)]
        by_channel = any(
            (scale := values_of(node.inputs[1])) is not None and scale.size > 1 for node in pairs
        )
        self.types = infer_types(self.graph) if by_channel else {}
        self.raw = {tensor.name for tensor in self.graph.inputs if tensor.dtype in _BYTES}
        for tensor in self.graph.inputs:
            if tensor.name in self.raw:
                self.codes[tensor.name] = self._plain(tensor, tensor.dtype)

    def visit(self, node: gs.Node) -> None:
        coded = [tensor.name in self.codes for tensor in node.inputs]
        if node.op in (QUANTIZE, DYNAMIC_QUANTIZE):
            self._quantize(node)
        elif node.op == DEQUANTIZE:
            self._dequantize(node)
        elif not any(coded):
            return
        elif node.op == "Cast":
            self._cast(node)
        elif node.op == "Clip" and all(not t.name or isinstance(t, gs.Constant) for t in node.inputs[1:]):
            self._narrow(node)
        elif node.op in ("Shape", "Size", "ArgMax", "ArgMin"):
            node.inputs[0] = self.codes[node.inputs[0].name].real
        else:
            data = _data_slots(node)
            for index in (index for index, known in enumerate(coded) if known and index not in data):
                self._restore(node, index)
            if any(known and index in data for index, known in enumerate(coded)):
                self._move(node)

    def write_integer_outputs(self) -> None:
        for output in self.graph.outputs:
            codes = self.codes.get(output.name)
            if codes is None or output.name in self.raw:
                continue
            output.inputs.clear()
            whole = self._count(codes, output.name)
            self.editor.add_node("Cast", f"{output.name}/Cast", [whole], [output], to=onnx_type(codes.dtype))

    def _plain(self, tensor: gs.Tensor, dtype: np.dtype[Any]) -> Codes:
        """Describe integers that do not come from a Q: scale 1, zero point 0."""
        real = self.editor.add("Cast", f"{tensor.name}/float", [tensor], to=onnx.TensorProto.FLOAT)
        return Codes(
            real, np.ones((), np.float32), np.zeros((), np.float32), code_limits(dtype), dtype, tensor.name
        )

    def _coded_by(self, node: gs.Node, codes: Codes) -> Codes:
        """Return `codes` with the scale and zero point of a Q or DQ node."""
        scale, zero = node.inputs[1], optional_input(node, 2)
        known = self.types.get(node.outputs[0].name)
        rank = len(known.shape) if known and known.shape else 0
        trailing = rank - 1 - node.attrs.get("axis", 1) % rank if rank else 0

        def spread(constant: gs.Constant) -> Array:
            shape = (-1, *[1] * trailing) if constant.values.size > 1 else ()
            return np.asarray(constant.values.astype(np.float32).reshape(shape))

        return replace(
            codes,
            scale=spread(scale) if isinstance(scale, gs.Constant) else scale,
            zero=spread(zero)
            if isinstance(zero, gs.Constant)
            else None
            if zero
            else np.zeros((), np.float32),
            origin=node.name,
            aligned=rank > 0,
        )

    def _quantize(self, node: gs.Node) -> None:
        dynamic = node.op == DYNAMIC_QUANTIZE
        dtype = np.dtype(np.uint8) if dynamic else code_type(node)
        codes = Codes(node.inputs[0], node.outputs[int(dynamic)], None, code_limits(dtype), dtype, node.name)
        self.codes[node.outputs[0].name] = self._saturate(codes if dynamic else self._coded_by(node, codes))

    def _saturate(self, codes: Codes) -> Codes:
        grid, real, name = codes.grid(), codes.real, codes.origin
        ends = codes.ends()
        for op, own in zip(("Max", "Min"), () if ends is None or not codes.aligned else ends, strict=False):
            if np.ptp(own):  # A Clip has one limit for all channels.
                real = self.editor.add(
                    op, f"{name}/{op}", [real, self.editor.constant(f"{name}/limits", own)]
                )
                self.model.saturations[real.inputs[0].name] = grid
        # A range that starts at zero stands in for a ReLU, which is part of the model and must stay.
        if grid.low == 0:
            real = self.editor.add("Relu", f"{name}/Relu", [real])
            self.model.saturations[real.inputs[0].name] = grid
        low, high = (-np.inf if grid.low == 0 else grid.low), grid.high
        limits = [
            self.editor.constant(f"{name}/{side}", limit, np.float32)
            if np.isfinite(limit)
            else gs.Variable.empty()
            for side, limit in (("low", low), ("high", high))
        ]
        real = self.editor.add("Clip", f"{name}/saturation", [real, *limits])
        self.model.saturations[real.inputs[0].name] = self.grids[real.name] = grid
        return replace(codes, real=real)

    def _narrow(self, node: gs.Node) -> None:
        codes = self.codes[node.inputs[0].name]
        low, high = (values_of(optional_input(node, index)) for index in (1, 2))
        limits = (
            codes.limits[0] if low is None else max(codes.limits[0], int(low.item())),
            codes.limits[1] if high is None else min(codes.limits[1], int(high.item())),
        )
        self.codes[node.outputs[0].name] = self._saturate(replace(codes, limits=limits))

    def _dequantize(self, node: gs.Node) -> None:
        source, result = node.inputs[0], node.outputs[0]
        codes = self.codes.get(source.name)
        if codes is None:
            given = values_of(optional_input(node, 2))
            codes = self._plain(source, np.dtype(np.int32) if given is None else given.dtype)
        wanted = self._coded_by(node, codes)
        if not codes.reads_like(wanted):
            codes = replace(wanted, real=self._recode(codes, wanted))
        self.grids.setdefault(codes.real.name, codes.grid())
        detach(node)
        substitute(self.graph, result, codes.real)

    def _recode(self, codes: Codes, wanted: Codes) -> gs.Tensor:
        """Add nodes that reinterpret the same integers with the scale and zero point of `wanted`."""
        (scale, zero), (new_scale, new_zero) = codes.constants(), wanted.constants()
        return self._affine(codes.real, wanted.origin, new_scale / scale, (zero - new_zero) * new_scale)

    def _affine(self, real: gs.Tensor, name: str, factor: Array, offset: Array) -> gs.Tensor:
        for op, operand, neutral in (("Mul", factor, 1), ("Add", offset, 0)):
            if (operand != neutral).any():
                constant = self.editor.constant(f"{name}/{op}/operand", operand, np.float32)
                real = self.editor.add(op, f"{name}/{op}", [real, constant])
        return real

    def _count(self, codes: Codes, name: str) -> gs.Tensor:
        """Add nodes that compute the integer values, as floats."""
        scale, zero = codes.constants()
        if codes.origin in self.raw:
            return codes.real
        whole = codes.real
        while (maker := producer(whole)) is not None and maker.name in self.model.saturations:
            whole = maker.inputs[0]
        if (scale != 1).any() or zero.any() or rounding_parameters(whole) is None:
            step = self.editor.constant(f"{name}/scale", scale)
            whole = self.editor.add(
                "Round", f"{name}/Round", [self.editor.add("Div", f"{name}/steps", [codes.real, step])]
            )
            whole = self._affine(whole, name, np.ones(()), zero)
        limits = [self.editor.constant(f"{name}/limit", limit, np.float32) for limit in codes.limits]
        return self.editor.add("Clip", f"{name}/Clip", [whole, *limits])

    def _cast(self, node: gs.Node) -> None:
        source, result = node.inputs[0], node.outputs[0]
        codes, dtype = (
            self.codes[source.name],
            np.dtype(onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"])),
        )
        if (
            dtype.kind in "iu"
            and code_limits(dtype)[0] <= codes.limits[0]
            and codes.limits[1] <= code_limits(dtype)[1]
        ):
            self.codes[result.name] = replace(codes, dtype=dtype)
        elif dtype.kind != "f":
            self._restore(node, 0)
        elif source.name not in self.raw:
            node.inputs[0] = self._count(codes, source.name)

    def _move(self, node: gs.Node) -> None:
        """Rewrite an operator that ran on integers to run on their real values."""
        data = _data_slots(node)
        codes = next(
            self.codes[t.name] for slot, t in enumerate(node.inputs) if slot in data and t.name in self.codes
        )
        op, inputs = node.op, list(node.inputs)
        compares = op == "Relu" or "Max" in op or "Min" in op
        if compares and isinstance(codes.scale, np.ndarray) and (codes.scale < 0).any():
            raise InputError(
                f"{op} '{node.name}' compares integers with a negative scale. Quantize the model again."
            )
        if op == "Relu":
            op, data = "Max", (0, 1)
            inputs.append(self.editor.constant(f"{node.name}/zero", 0, codes.dtype))
        if op == "Pad" and optional_input(node, 2) is None and (codes.zero is None or codes.zero.any()):
            inputs = [*inputs[:2], self.editor.constant(f"{node.name}/value", 0, codes.dtype), *inputs[3:]]
        for index in (index for index in data if index < len(inputs) and inputs[index].name):
            inputs[index] = self._real_like(inputs[index], codes)
        outputs = list(node.outputs)
        moved = outputs if op == "Split" else outputs[:1]
        reals = [self.editor.variable(f"{output.name}/real") for output in moved]
        detach(node)
        node.op, node.inputs, node.outputs = op, inputs, [*reals, *outputs[len(moved) :]]
        for output, real in zip(moved, reals, strict=True):
            self.codes[output.name] = replace(codes, real=real, aligned=False)

    def _real_like(self, tensor: gs.Tensor, like: Codes) -> gs.Tensor:
        if isinstance(tensor, gs.Constant):
            if like.zero is not None and (tensor.values == like.zero).all():
                return self.editor.constant(f"{tensor.name}/real", np.zeros(tensor.shape), np.float32)
            scale, zero = like.constants()
            return self.editor.constant(f"{tensor.name}/real", (tensor.values - zero) * scale, np.float32)
        codes = self.codes.get(tensor.name) or self._plain(tensor, like.dtype)
        return codes.real if codes.reads_like(like) else self._recode(codes, like)

    def _restore(self, node: gs.Node, index: int) -> None:
        """Recompute the original integers for an operator that needs them."""
        name = node.inputs[index].name
        if name not in self.raw:
            codes = self.codes[name]
            whole = self._count(codes, name)
            node.inputs[index] = self.editor.add("Cast", f"{name}/Cast", [whole], to=onnx_type(codes.dtype))


def _data_slots(node: gs.Node) -> Sequence[int]:
    """Return the inputs that a node only selects from, and so can take as real values."""
    if node.op in ("Concat", "Max", "Min"):
        return range(len(node.inputs))
    if node.op in ("Pad", "Where"):
        return (0, 2) if node.op == "Pad" else (1, 2)
    return (0,) if selected_inputs(node) or node.op in ("Resize", "Relu") else ()
