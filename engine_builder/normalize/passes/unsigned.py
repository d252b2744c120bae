"""Carry uint8 tensors as floats. TensorRT takes uint8 only at a graph's ends, next to a Cast."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, is_output, tidy, values_of
from engine_builder.ir.operators import selected_inputs
from engine_builder.ir.shapes import infer_types

_TYPES = onnx.TensorProto
# Given the same values as floats, these give the same values.
_SELECTIONS = ("Where", "Pad", "Min", "Max", "Clip", "GatherElements", "GatherND", "ScatterND")
_READERS = (
    *("Cast", "Shape", "Size", "ArgMax", "ArgMin", "NonZero"),
    *("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"),
)
_WRAPPING = ("Add", "Sub", "Mul")


def widen_uint8_tensors(graph: gs.Graph) -> list[str]:
    """Cast(uint8) -> moves, comparisons, Add, Sub, Mul -> Cast becomes the same on float32. Exact.

    Mutates `graph`. Its inputs and outputs keep their types, and other operators keep their uint8 inputs.
    """
    casts = any(node.op == "Cast" and node.attrs["to"] == _TYPES.UINT8 for node in graph.nodes)
    if not casts and not any(tensor.dtype == np.uint8 for tensor in graph.inputs):
        return []
    elements = {name: found.element for name, found in infer_types(graph).items()}
    editor, wide, changed = Editor(graph), dict[str, gs.Tensor](), []

    def widened(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in wide:
            name, values = f"{tensor.name}/float", values_of(tensor)
            wide[tensor.name] = (
                editor.add("Cast", name, [tensor], to=_TYPES.FLOAT)
                if values is None
                else editor.constant(name, values, np.float32)
            )
        return wide[tensor.name]

    for node in list(graph.nodes):
        narrow = [index for index, t in enumerate(node.inputs) if elements.get(t.name) == _TYPES.UINT8]
        keeps_type = bool(selected_inputs(node)) or node.op in (*_SELECTIONS, *_WRAPPING)
        if node.op == "Cast" and node.attrs["to"] == _TYPES.UINT8:
            result = node.outputs[0]
            if result.outputs or not is_output(graph, result):
                source = node.inputs[0]
                wide[result.name] = (
                    widened(source) if narrow else _as_cast(editor, node, elements.get(source.name))
                )
                changed.append(node.name)
        elif node.op in ("Cast", "Shape") and node.inputs[0].name not in wide:
            continue
        elif narrow and (keeps_type or node.op in _READERS):
            for index in narrow:
                node.inputs[index] = widened(node.inputs[index])
            changed.append(node.name)
            for index, result in enumerate(node.outputs if keeps_type else ()):
                if elements.get(result.name) == _TYPES.UINT8:
                    node.outputs[index] = values = editor.variable(f"{result.name}/float")
                    wide[result.name] = _wrapped(editor, values) if node.op in _WRAPPING else values
                    # `tidy` drops this unless something still needs the uint8 tensor.
                    editor.add_node(
                        "Cast", f"{result.name}/uint8", [wide[result.name]], [result], to=_TYPES.UINT8
                    )
    tidy(graph)
    return changed


def _as_cast(editor: Editor, cast: gs.Node, element: int | None) -> gs.Tensor:
    """Return the float values of a Cast to uint8."""
    values = cast.inputs[0]
    if element == _TYPES.BOOL:
        return editor.add("Cast", f"{cast.name}/float", [values], to=_TYPES.FLOAT)
    whole = editor.add("Cast", f"{cast.name}/whole", [values], to=_TYPES.INT32)
    return _wrapped(editor, editor.add("Cast", f"{cast.name}/float", [whole], to=_TYPES.FLOAT))


def _wrapped(editor: Editor, values: gs.Tensor) -> gs.Variable:
    """Return `values` modulo 256. TensorRT has no Mod before 8.5."""
    name = f"{values.name}/wrap"
    size = editor.constant(f"{name}/256", 256, np.float32)
    turns = editor.add("Floor", f"{name}/Floor", [editor.add("Div", f"{name}/Div", [values, size])])
    return editor.add("Sub", name, [values, editor.add("Mul", f"{name}/Mul", [turns, size])])
