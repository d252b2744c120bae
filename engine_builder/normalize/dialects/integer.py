"""Dynamic quantization: integer products whose scales are multiplied in afterwards."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import (
    Editor,
    bypass,
    detach,
    optional_input,
    produced_by,
    producer,
    sole_consumer,
    tidy,
    values_of,
)
from engine_builder.ir.operators import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE, selected_inputs
from engine_builder.normalize.dialects.qoperator import Expansion, dequantize
from quantrt.errors import InputError
from quantrt.tensors import Array


def expand_integer_products(graph: gs.Graph) -> list[str]:
    """Rewrite ConvInteger, MatMulInteger and their fused forms as DQ and a float operator.

    Exact. Mutates `graph`.
    """
    editor, expanded = Editor(graph), []
    for node in list(graph.nodes):
        if node.op in ("ConvInteger", "MatMulInteger"):
            _expand_product(editor, node)
        elif node.op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            _expand_fused(Expansion(editor, node))
        else:
            continue
        expanded.append(node.name)
    tidy(graph)
    return expanded


def _expand_fused(e: Expansion) -> None:
    if e.node.op == "DynamicQuantizeMatMul":
        parts = [e.editor.variable(f"{e.node.name}/{part}") for part in ("codes", "scale", "zero")]
        e.editor.add_node(DYNAMIC_QUANTIZE, f"{e.node.name}/quantize", [e.node.inputs[0]], parts)
        product = e.add("MatMul", e.add(DEQUANTIZE, *parts), e.real(1, 2, 3, axis=-1))
        bias = optional_input(e.node, 4)
    else:
        product = e.add("MatMul", e.real(0, 2, 4), e.real(1, 3, 5, axis=-1))
        bias = optional_input(e.node, 6)
    e.finish(product if bias is None else e.add("Add", product, bias))


def _expand_product(editor: Editor, node: gs.Node) -> None:
    """Move each operand's scale from the Mul nodes after the product into a DQ before it."""
    bias = _take_run_time_bias(editor.graph, node)
    chain, factors = _multipliers(editor.graph, node)
    scales = [_take_scale(editor, node, index, factors) for index in (0, 1)]
    constants = [factor for factor in factors if isinstance(factor, gs.Constant)]
    if scales[1] is None and (weight_scale := _channel_vector(node, constants)) is not None:
        scales[1] = editor.constant(f"{node.name}/weight_scale", weight_scale)
        factors = [factor for factor in factors if not isinstance(factor, gs.Constant)]
    op = node.op.removesuffix("Integer")
    operands = [_dequantize(editor, node, index, scale) for index, scale in enumerate(scales)]
    result = editor.add(op, f"{node.name}/{op}", operands, **node.attrs)
    for factor in factors:
        result = editor.add("Mul", f"{node.name}/Mul", [result, factor])
    if bias is not None:
        result = editor.add("Add", f"{node.name}/Add", [result, bias])
    output = chain[-1].outputs[0]
    for step in chain:
        detach(step)
    if len(chain) > 1:
        editor.add_node("Identity", f"{node.name}/output", [result], [output])
    else:
        whole = editor.add("Round", f"{node.name}/Round", [result])
        editor.add_node("Cast", f"{node.name}/output", [whole], [output], to=onnx.TensorProto.INT32)


def _take_run_time_bias(graph: gs.Graph, node: gs.Node) -> gs.Tensor | None:
    """Remove the Cast(Floor(bias / scales)) that early ONNX Runtime adds, and return the bias."""
    add = sole_consumer(graph, node.outputs[0])
    if add is None or add.op != "Add" or add.inputs[0] is not node.outputs[0]:
        return None
    tensor, shape = add.inputs[1], None
    while (step := produced_by(tensor, "Reshape", "Cast", "Floor", "Round")) is not None:
        tensor, shape = step.inputs[0], values_of(step.inputs[1]) if step.op == "Reshape" else shape
    division = produced_by(tensor, "Div")
    bias = values_of(division.inputs[0]) if division else None
    if bias is None:
        return None
    bypass(graph, add)
    return gs.Constant(f"{node.name}/run_time_bias", bias if shape is None else bias.reshape(shape))


def _multipliers(graph: gs.Graph, node: gs.Node) -> tuple[list[gs.Node], list[gs.Tensor]]:
    """Return the chain of the product, its Cast and its Mul nodes, and the factors they apply."""
    chain, factors = [node], list[gs.Tensor]()
    wanted = [_scale_of(operand) for operand in node.inputs[:2]]
    while (step := sole_consumer(graph, chain[-1].outputs[0])) is not None:
        if len(chain) == 1:
            if step.op != "Cast" or step.attrs["to"] != onnx.TensorProto.FLOAT:
                break
        else:
            others = [tensor for tensor in step.inputs if tensor is not chain[-1].outputs[0]]
            found = _factors(others[0], wanted) if step.op == "Mul" and others else None
            if found is None:
                break
            factors += found
        chain.append(step)
    return chain, factors


def _factors(tensor: gs.Tensor, scales: list[gs.Tensor | None]) -> list[gs.Tensor] | None:
    """Factor `tensor` into constants and `scales`, or return None."""
    if isinstance(tensor, gs.Constant) or any(tensor is scale for scale in scales):
        return [tensor]
    if (product := produced_by(tensor, "Mul")) is None:
        return None
    left, right = (_factors(operand, scales) for operand in product.inputs)
    return None if left is None or right is None else left + right


def _scale_of(codes: gs.Tensor) -> gs.Tensor | None:
    """Find the scale that an activation was quantized with."""
    while (maker := producer(codes)) is not None and selected_inputs(maker):
        codes = maker.inputs[0]
    if maker is None or maker.op not in (QUANTIZE, DYNAMIC_QUANTIZE):
        return None
    return maker.inputs[1] if maker.op == QUANTIZE else maker.outputs[1]


def _take_scale(editor: Editor, node: gs.Node, index: int, factors: list[gs.Tensor]) -> gs.Tensor | None:
    scale = _scale_of(node.inputs[index])
    if scale is None:
        return None
    position = next((at for at, factor in enumerate(factors) if factor is scale), None)
    if position is not None:
        return factors.pop(position)
    if not isinstance(scale, gs.Constant):
        raise InputError(
            f"Cannot normalize {node.op} '{node.name}': its result is not directly multiplied by the "
            f"run-time scale '{scale.name}'. Build from the float model instead."
        )
    if scale.values.size > 1:
        return None
    # The exporter has already multiplied this scale into a constant.
    factors.append(editor.constant(f"{node.name}/inverse_scale", 1 / scale.values))
    return scale


def _channel_vector(node: gs.Node, constants: list[gs.Constant]) -> Array | None:
    """Multiply the constants into a per-tensor or per-channel scale, or return None."""
    product = np.ones((), np.float32)
    for constant in constants:
        product = product * constant.values
    weights = values_of(node.inputs[1])
    if product.size == 1:
        return product.reshape(()).astype(np.float32)
    axis = -1 if node.op == "MatMulInteger" or weights is None else 1 - weights.ndim
    fits = product.ndim >= -axis and product.shape[axis] == product.size
    return product.ravel().astype(np.float32) if fits else None


def _dequantize(editor: Editor, node: gs.Node, index: int, scale: gs.Tensor | None) -> gs.Variable:
    name, zero = f"{node.name}/input{index}", optional_input(node, index + 2)
    scale = scale or editor.constant(f"{name}/unit", 1, np.float32)
    return dequantize(
        editor, name, node.inputs[index], scale, zero, 0 if node.op == "ConvInteger" else index - 2
    )
