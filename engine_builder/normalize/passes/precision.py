"""Convert FP16 graphs to FP32."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, all_nodes, producer, redirect, replace_output, tidy
from engine_builder.ir.export import onnx_type
from engine_builder.ir.fold import remove_identities
from engine_builder.ir.shapes import infer_types

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def widen_half_precision(graph: gs.Graph) -> list[str]:
    """Convert FP16 tensors to FP32, keeping the input and output types. Exact. Mutates `graph`.

    Portable scales are float32, and each TensorRT has its own way to run the other layers in FP16.
    """
    editor, widened = Editor(graph), []
    for node in all_nodes(graph):
        halves = [
            t
            for t in (*node.inputs, *node.attrs.values())
            if isinstance(t, gs.Constant) and t.dtype == np.float16
        ]
        attributes = [key for key in _TYPE_ATTRIBUTES if node.attrs.get(key) == _HALF]
        for constant in halves:
            constant.values = constant.values.astype(np.float32)
        node.attrs.update(dict.fromkeys(attributes, _FLOAT))
        if halves or attributes:
            widened.append(node.name)
    for body in graph.subgraphs(recursive=True):
        for tensor in filter(_is_half, (*body.inputs, *body.outputs)):
            tensor.dtype = np.dtype(np.float32)
    widened += _cast_at_the_boundary(editor)
    tidy(graph)
    if widened:
        _turn_idle_casts_into_identities(graph)
        remove_identities(graph)
    return widened


def _is_half(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and onnx_type(tensor.dtype) == _HALF


def _cast_at_the_boundary(editor: Editor) -> list[str]:
    casts = []
    for tensor in filter(_is_half, editor.graph.inputs):
        wide = editor.variable(f"{tensor.name}/float")
        redirect(tensor, wide)
        casts.append(editor.add_node("Cast", wide.name, [tensor], [wide], to=_FLOAT).name)
    for tensor in filter(_is_half, editor.graph.outputs):
        if (maker := producer(tensor)) is not None:
            wide = editor.variable(f"{tensor.name}/float")
            redirect(tensor, wide)
            replace_output(maker, tensor, wide)
            casts.append(editor.add_node("Cast", f"{tensor.name}/half", [wide], [tensor], to=_HALF).name)
    return casts


def _turn_idle_casts_into_identities(graph: gs.Graph) -> None:
    types = infer_types(graph)
    for node in graph.nodes:
        source = types.get(node.inputs[0].name) if node.op == "Cast" else None
        if source is not None and source.element == node.attrs["to"] == _FLOAT:
            node.op, node.attrs = "Identity", {}
