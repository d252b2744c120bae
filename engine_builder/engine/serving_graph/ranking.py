"""Find the outputs whose rows a TopK orders, as in a DETR, and put them in an order that rounding keeps."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import optional_input, tensors_read, values_of
from quantrt.tensors import Shape, Tensors


def ranked_outputs(graph: gs.Graph) -> dict[str, int]:
    """Return each output that depends on a TopK's indices, with that K, or 0 if K is computed.

    A TopK of one is an argmax, which has no order.
    """
    ranked: dict[str, int] = {}
    for node in graph.nodes:
        if inherited := [ranked[tensor.name] for tensor in tensors_read(node) if tensor.name in ranked]:
            ranked |= {tensor.name: inherited[0] for tensor in node.outputs if tensor.name}
        if node.op == "TopK" and node.outputs[1:] and node.outputs[1].name:
            given = values_of(optional_input(node, 1))
            if (k := 0 if given is None else int(given.item())) != 1:
                ranked[node.outputs[1].name] = k
    return {tensor.name: ranked[tensor.name] for tensor in graph.outputs if tensor.name in ranked}


def sorted_rows(outputs: Tensors, ranked: Mapping[str, int]) -> Tensors:
    """Sort each ranked output along its rows. Columns stay apart."""
    return outputs | {
        name: np.sort(outputs[name], row_axis(outputs[name].shape, k)) for name, k in ranked.items()
    }


def row_axis(shape: Shape, k: int) -> int | None:
    """Return the axis of length K, or else the longest. A scalar has none."""
    return shape.index(k if k in shape else max(shape)) if shape else None
