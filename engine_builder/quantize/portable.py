"""Write a float model and its plan as a Q/DQ graph that TensorRT 8.0 and later accept."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, producer, replace_output, tidy
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from engine_builder.normalize.dialects.codes import output_coding
from engine_builder.normalize.passes.affine import add_to_bias
from engine_builder.normalize.passes.clamps import clamp_limits, merge_clamps, trim_saturations
from engine_builder.quantize.plan import Plan, edge_tensors
from engine_builder.quantize.zero_points import apply_zero_points
from quantrt.tensors import Array


def portable_graph(model: FloatModel, plan: Plan) -> gs.Graph:
    """Build the Q/DQ graph for `plan`. Does not mutate `model`."""
    model = model.copy()
    graph = model.graph
    if model.saturations:
        trim_saturations(model, {edge: entry.scale for edge, entry in plan.activations.items()})
    merge_clamps(graph, apart={edge.node for edge in plan.activations})
    editor, nodes = Editor(graph), {node.name: node for node in graph.nodes}
    for name, offsets in plan.bias_offsets.items():
        add_to_bias(editor, nodes[name], offsets)
    apply_zero_points(editor, plan)
    pairs: dict[tuple[str, bytes, int | None], gs.Tensor] = {}

    def quantize(edge: Edge, scales: Array, axis: int | None) -> None:
        tensor = nodes[edge.node].inputs[edge.slot]
        # Layers that share weights each get a pair: TensorRT 8 may not fuse a shared DQ.
        key = (f"{edge}" if isinstance(tensor, gs.Constant) else tensor.name, scales.tobytes(), axis)
        if key not in pairs:
            pairs[key] = editor.variable(f"{tensor.name}/dequantized")
            _add_pair(editor, tensor, pairs[key], scales, axis)
        nodes[edge.node].inputs[edge.slot] = pairs[key]

    for edge, tensor in edge_tensors(graph).items():
        if edge in plan.weights:
            # Stored already rounded, so that every runtime finds the same integers.
            rounded = plan.weights[edge].rounded(tensor.values)
            if rounded.tobytes() != tensor.values.tobytes():
                editor.set_values(nodes[edge.node], edge.slot, rounded)
            quantize(edge, plan.weights[edge].scales, plan.weights[edge].axis)
        elif edge in plan.activations and edge.node:
            quantize(edge, np.array(plan.activations[edge].step, np.float32), None)
        elif edge in plan.activations:
            _quantize_output(editor, graph.outputs[edge.slot], plan.activations[edge].scale)
    _convert_int8_at_the_boundary(editor)
    tidy(graph)
    return graph


def float_graph(model: FloatModel) -> gs.Graph:
    graph = model.graph.copy()
    merge_clamps(graph)
    return graph


def _coding(editor: Editor, name: str, scales: Array) -> list[gs.Constant]:
    zeros = np.zeros(scales.shape, np.int8)
    return [editor.constant(f"{name}/scale", scales), editor.constant(f"{name}/zero_point", zeros)]


def _add_pair(editor: Editor, source: gs.Tensor, result: gs.Tensor, scales: Array, axis: int | None) -> None:
    coding, attrs = _coding(editor, source.name, scales), {} if axis is None else {"axis": axis}
    codes = editor.add(QUANTIZE, f"{source.name}/quantized", [source, *coding], **attrs)
    editor.add_node(DEQUANTIZE, f"{source.name}/dequantized", [codes, *coding], [result], **attrs)


def _quantize_output(editor: Editor, output: gs.Tensor, scale: float) -> None:
    if (maker := producer(output)) is not None:
        inner = editor.variable(f"{output.name}/float")
        replace_output(maker, output, inner)
        _add_pair(editor, inner, output, np.array(scale, np.float32), None)


def _convert_int8_at_the_boundary(editor: Editor) -> None:
    """TensorRT 8 cannot Cast int8; with a scale of one, Q and DQ do the same for whole numbers."""
    unit = np.ones((), np.float32)
    for tensor in (tensor for tensor in editor.graph.inputs if tensor.dtype == np.int8):
        for node in list(tensor.outputs):
            if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT:
                node.op, node.attrs, node.inputs = (
                    DEQUANTIZE,
                    {},
                    [tensor, *_coding(editor, tensor.name, unit)],
                )
    for tensor in (tensor for tensor in editor.graph.outputs if tensor.dtype == np.int8):
        if output_coding(tensor) is not None:
            cast = tensor.inputs[0]
            clip = cast.inputs[0].inputs[0]
            source = clip.inputs[0] if clamp_limits(clip) == (-128, 127) else cast.inputs[0]
            cast.op, cast.attrs, cast.inputs = QUANTIZE, {}, [source, *_coding(editor, tensor.name, unit)]
