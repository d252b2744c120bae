"""TensorFlow's FakeQuant nodes, which converters sometimes leave in the graph."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, detach, tidy, values_of
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from quantrt.errors import InputError
from quantrt.tensors import Array

_OPS = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")


def lower_fake_quant(graph: gs.Graph) -> list[str]:
    """Rewrite FakeQuantWithMinMax* as Q, Clip, DQ on TensorFlow's nudged range.

    Exact except for rounding ties. Mutates `graph`.
    """
    editor = Editor(graph)
    nodes = [node for node in graph.nodes if node.op in _OPS]
    for node in nodes:
        name, data, output = node.name, node.inputs[0], node.outputs[0]
        low, high = _limits(node)
        first, last = int(node.attrs.get("narrow_range", 0)), 2 ** int(node.attrs.get("num_bits", 8)) - 1
        if last > 255:
            raise InputError(f"{node.op} '{name}' has more than 8 bits. Remove it, or train with 8.")
        scale = (high - low) / np.float32(last - first)
        with np.errstate(divide="ignore", invalid="ignore"):
            zero = np.floor(np.nan_to_num(first - low / scale).clip(first, last) + 0.5)
        coding = [editor.constant(f"{name}/scale", scale), editor.constant(f"{name}/zero", zero, np.uint8)]
        codes = editor.add(QUANTIZE, f"{name}/quantize", [data, *coding], axis=-1)
        if (first, last) != (0, 255):
            limits = [editor.constant(f"{name}/limit", limit, np.uint8) for limit in (first, last)]
            codes = editor.add("Clip", f"{name}/Clip", [codes, *limits])
        detach(node)
        editor.add_node(DEQUANTIZE, f"{name}/dequantize", [codes, *coding], [output], axis=-1)
    tidy(graph)
    return [node.name for node in nodes]


def _limits(node: gs.Node) -> tuple[Array, Array]:
    if node.op == "FakeQuantWithMinMaxArgs":
        return np.array(node.attrs.get("min", -6), np.float32), np.array(node.attrs.get("max", 6), np.float32)
    low, high = map(values_of, node.inputs[1:3])
    if low is None or high is None:
        raise InputError(
            f"{node.op} '{node.name}' computes its limits at run time, so it was exported in training mode. "
            "Export the model with training=False."
        )
    return low.astype(np.float32), high.astype(np.float32)
