"""Convert quantized constants to float, and keep their scales."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import detach, is_output, optional_input, substitute, tidy, values_of
from engine_builder.ir.fold import fold_constants
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, RESHAPES
from engine_builder.normalize.dialects.repair import usable
from quantrt.errors import InputError
from quantrt.tensors import Array, Shape

_MOVES = (*RESHAPES, "Transpose", "Cast")


def code_type(quantize: gs.Node) -> np.dtype[Any]:
    """Return a Q node's output type: its zero point's, else `output_dtype`, else uint8."""
    zero = optional_input(quantize, 2)
    if zero is not None and isinstance(zero.dtype, np.dtype):
        return zero.dtype
    return np.dtype(
        onnx.helper.tensor_dtype_to_np_dtype(quantize.attrs.get("output_dtype") or onnx.TensorProto.UINT8)
    )


def code_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    bits = int(dtype.name.removeprefix("u").removeprefix("int"))  # NumPy's iinfo knows no 4-bit types.
    return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def repair_weight_scales(graph: gs.Graph) -> list[str]:
    """Replace zero and non-finite scales on float weights with min-max scales.

    Lossy. Mutates `graph`.
    """
    repaired = []
    for node in graph.nodes:
        if node.op != QUANTIZE:
            continue
        weights, scale = map(values_of, node.inputs[:2])
        if weights is None or scale is None or usable(scale).all() or node.attrs.get("block_size"):
            continue
        channels = np.moveaxis(weights, node.attrs.get("axis", 1) if scale.size > 1 else 0, 0)
        peaks = np.abs(channels).reshape(scale.size, -1).max(axis=1).reshape(scale.shape)
        safe = np.where(peaks > 0, peaks / 127, 1).astype(scale.dtype)
        operands = [gs.Constant(f"{node.name}/repaired_scale", np.where(usable(scale), scale, safe))]
        # The new scale is symmetric, so zero has to lie in the middle of the codes.
        dtype, zero = code_type(node), values_of(optional_input(node, 2))
        zeros = np.where(usable(scale), 0 if zero is None else zero, (sum(code_limits(dtype)) + 1) // 2)
        operands.append(gs.Constant(f"{node.name}/repaired_zero", zeros.astype(dtype)))
        for user in (node, *_dequantizers_after(node)):
            user.inputs = [user.inputs[0], *operands]
        repaired.append(node.name)
    return repaired


def _dequantizers_after(node: gs.Node) -> list[gs.Node]:
    readers = list(node.outputs[0].outputs)
    return [r for r in readers if r.op == DEQUANTIZE] + [
        found for r in readers if r.op in ("Cast", "Clip") for found in _dequantizers_after(r)
    ]


def integer_constants(graph: gs.Graph) -> list[str]:
    """Name the DQ nodes that read a constant."""
    return [
        node.name for node in graph.nodes if node.op == DEQUANTIZE and isinstance(node.inputs[0], gs.Constant)
    ]


def store_as_integers(graph: gs.Graph) -> None:
    """Fold Q of a constant into integers, which take a quarter of the memory.

    Exact. Mutates `graph`.
    """
    _fold_quantizers(graph, {}, (QUANTIZE,))


def dequantize_constants(graph: gs.Graph) -> dict[str, Array]:
    """Fold Q and DQ of constants into float constants. Exact.

    Mutates `graph` and returns each constant's scales, shaped to broadcast over it.
    """
    steps: dict[str, Array] = {}
    while _fold_quantizers(graph, steps, (QUANTIZE, DEQUANTIZE)):
        moves = [(n.op, n.attrs, n.inputs[0].name, n.outputs[0]) for n in graph.nodes if n.op in _MOVES]
        shapes = {t.name: t.shape for n in graph.nodes for t in n.inputs if isinstance(t, gs.Constant)}
        fold_constants(graph)
        for op, attrs, source, result in moves:
            if source in steps and source in shapes:
                _follow(op, attrs, source, result, shapes, steps)
    return steps


def _follow(
    op: str,
    attrs: dict[str, Any],
    source: str,
    result: gs.Tensor,
    shapes: dict[str, Shape],
    steps: dict[str, Array],
) -> None:
    """Apply a folded reshape or transpose to the weights' scales. Mutates `shapes` and `steps`."""
    own, shape = steps[source], shapes[source]
    if op == "Transpose":
        order = attrs.get("perm", range(len(shape))[::-1])
        steps[result.name] = own.transpose(order) if own.ndim else own
        shapes[result.name] = tuple(shape[axis] for axis in order)
    elif op in ("Cast", "Identity"):
        steps[result.name], shapes[result.name] = own, shape
    elif isinstance(result, gs.Constant):
        steps[result.name] = np.broadcast_to(own, shape).reshape(result.shape)
        shapes[result.name] = result.shape


def _fold_quantizers(graph: gs.Graph, steps: dict[str, Array], ops: tuple[str, ...]) -> bool:
    folded, origins = False, dict[str, gs.Constant]()
    for node in list(graph.nodes):
        if node.op not in ops or is_output(graph, node.outputs[0]):
            continue
        if not all(isinstance(tensor, gs.Constant) or not tensor.name for tensor in node.inputs):
            continue
        source, result = node.inputs[0], node.outputs[0]
        scale, zero = (_per_element(node, index, source.shape) for index in (1, 2))
        if node.op == QUANTIZE:
            dtype = code_type(node)
            values = (np.rint(source.values / scale) + zero).clip(*code_limits(dtype)).astype(dtype)
            origins[result.name] = source
        else:
            values = _dequantize(node, source.values.astype(np.float32) - zero, scale)
        only_reader = len(source.outputs) == 1
        detach(node)
        origin = origins.get(source.name)
        if node.op == DEQUANTIZE and origin is not None and only_reader and not origin.outputs:
            # The weights keep their name, and their memory is given back.
            origin.values = values
            substitute(graph, result, origin)
            result = origin
        else:
            result.to_constant(values)
        if node.op == DEQUANTIZE:
            steps[result.name] = np.abs(scale)
        folded = True
    tidy(graph)
    return folded


def _dequantize(node: gs.Node, counts: Array, scale: Array) -> Array:
    finite = np.isfinite(scale)
    if not finite.all() and np.where(finite, 0, counts).any():
        raise InputError(
            f"{node.op} '{node.name}' has a scale that is not finite, so its weights are lost. "
            "Quantize the float model again, or build from it."
        )
    return np.asarray(counts * np.where(finite, scale, np.float32(0)))


def _per_element(node: gs.Node, index: int, shape: Shape) -> Array:
    """Return the scale or zero point as float32 that broadcasts over the data."""
    given = values_of(optional_input(node, index))
    values = np.zeros((), np.float32) if given is None else given.astype(np.float32)
    if values.size == 1:
        return values.reshape(())
    axis = node.attrs.get("axis", 1) % len(shape)
    if block := node.attrs.get("block_size"):
        return np.asarray(values.repeat(block, axis).take(range(shape[axis]), axis))
    return values.reshape([-1 if own == axis else 1 for own in range(len(shape))])
