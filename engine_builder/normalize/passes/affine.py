"""Per-channel arithmetic after a layer, folded into its weights."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, detach, optional_input, sole_consumer, tidy, values_of
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import output_channel_axis
from quantrt.tensors import Array


def fold_channel_arithmetic(model: FloatModel) -> list[str]:
    """Fold BatchNormalization and per-channel Mul, Div, Add, Sub into the Conv or Gemm before.

    Exact. Mutates `model`. Trained weight scales are rescaled with their channels, so the integer weights do
    not change.
    """
    graph, editor, folded = model.graph, Editor(model.graph), []
    for layer in list(graph.nodes):
        while has_constant_parameters(layer) and (node := sole_consumer(graph, layer.outputs[0])):
            terms = _as_affine(node, layer)
            if terms is None or not np.isfinite(terms).all():
                break
            scale_outputs(model, editor, layer, terms[0])
            add_to_bias(editor, layer, terms[1])
            result = node.outputs[0]
            detach(node)
            layer.outputs[0] = result
            folded.append(node.name)
    tidy(graph)
    return folded


def has_constant_parameters(layer: gs.Node) -> bool:
    if layer.op not in ("Conv", "ConvTranspose", "Gemm") or not layer.outputs:
        return False
    weights, bias = values_of(layer.inputs[1]), optional_input(layer, 2)
    if weights is None or weights.dtype != np.float32 or layer.attrs.get("beta", 1) != 1:
        return False
    return bias is None or (isinstance(bias, gs.Constant) and bias.values.size in (1, *bias.shape[-1:]))


def output_channels(layer: gs.Node) -> int:
    shape = layer.inputs[1].shape
    groups = layer.attrs.get("group", 1) if layer.op == "ConvTranspose" else 1
    return int(shape[output_channel_axis(layer, len(shape))] * groups)


def scale_outputs(model: FloatModel, editor: Editor, layer: gs.Node, factors: Array) -> None:
    """Multiply each output channel of a layer by its factor. Mutates `layer` and `model`."""
    if (factors == 1).all():
        return
    weights, edge = layer.inputs[1].values, Edge(layer.name, 1)
    if layer.op == "ConvTranspose":  # Its weights are [inputs, outputs per group, ...].
        groups = layer.attrs.get("group", 1)
        table = factors.reshape(groups, -1).repeat(len(weights) // groups, axis=0)
        spread = table.reshape(table.shape + (1,) * (weights.ndim - 2))
    else:
        axis = output_channel_axis(layer, weights.ndim)
        spread = factors.reshape([-1 if own == axis else 1 for own in range(weights.ndim)])
    editor.set_values(layer, 1, weights * spread.astype(np.float32))
    if edge in model.weight_steps:
        model.weight_steps[edge] = model.weight_steps[edge] * np.abs(spread).astype(np.float32)
    if (bias := values_of(optional_input(layer, 2))) is not None:
        editor.set_values(layer, 2, (bias.ravel() * factors).astype(np.float32))


def add_to_bias(editor: Editor, layer: gs.Node, offsets: Array) -> None:
    """Add per-channel offsets to the bias. Mutates `layer`."""
    if offsets.any():
        bias = values_of(optional_input(layer, 2))
        editor.set_values(layer, 2, (offsets + (0 if bias is None else bias.ravel())).astype(np.float32))


def _as_affine(node: gs.Node, layer: gs.Node) -> Array | None:
    """Express `node` as per-channel [factors, offsets] on the layer's output, or return None."""
    result, channels = layer.outputs[0], output_channels(layer)
    operands = [values_of(tensor) for tensor in node.inputs if tensor is not result]
    constants = [values.astype(np.float64) for values in operands if values is not None]
    if not constants or len(constants) != len(node.inputs) - 1:
        return None
    if node.op == "BatchNormalization":
        if node.attrs.get("training_mode") or any(values.shape != (channels,) for values in constants):
            return None
        gain, shift, mean, variance = constants
        factors = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return np.array([factors, shift - mean * factors])
    rank, operand = len(layer.inputs[1].shape), constants[0]
    shape = (1,) * (rank - operand.ndim) + operand.shape
    if len(shape) != rank or shape[1] != operand.size or operand.size not in (1, channels):
        return None
    values, first = np.broadcast_to(operand.ravel(), channels), node.inputs[0] is result
    ones, zeros = np.ones(channels), np.zeros(channels)
    if node.op == "Div":
        return np.array([1 / values, zeros]) if first and values.all() else None
    terms = {
        "Mul": [values, zeros],
        "Add": [ones, values],
        "Sub": [ones, -values] if first else [-ones, values],
    }
    return np.array(terms[node.op]) if node.op in terms else None
