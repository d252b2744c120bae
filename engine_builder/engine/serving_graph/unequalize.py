"""Remove the Muls that only INT8 needs, so that an INT8 bundle's FP16 engine is as fast as the source's."""

import re

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, bypass, is_output, tidy, values_of
from engine_builder.ir.operators import WEIGHTED
from engine_builder.quantize.recovery.noise import grouped_weights

_EQUALIZER = re.compile(r"/equalized(_\d+)?$")


def remove_equalization(graph: gs.Graph) -> list[str]:
    """layer(x * factors, weights) -> layer(x, weights * factors). Exact. Returns the Muls removed."""
    editor, removed = Editor(graph), []
    for node in list(graph.nodes):
        factors = values_of(node.inputs[1]) if node.op == "Mul" and _EQUALIZER.search(node.name) else None
        if factors is None or is_output(graph, node.outputs[0]):
            continue
        layers = list(node.outputs[0].outputs)
        if not all(_takes_factors(layer, factors.shape) for layer in layers):
            continue
        for layer in layers:
            weights = layer.inputs[1].values.copy()
            grouped = grouped_weights(layer, weights)
            grouped *= factors.reshape(len(grouped), 1, -1, 1)
            editor.set_values(layer, 1, weights)
        bypass(graph, node)
        removed.append(node.name)
    tidy(graph)
    return removed


def _takes_factors(layer: gs.Node, shape: tuple[int, ...]) -> bool:
    """Check that there is one factor for each input channel, since a source's node can have any name."""
    weights = values_of(layer.inputs[1]) if layer.op in WEIGHTED else None
    if weights is None or layer.attrs.get("transA") or not (layer.op == "Conv" or weights.ndim == 2):
        return False
    groups, _, inputs, _ = grouped_weights(layer, weights).shape
    return layer.op != "ConvTranspose" and shape == (groups * inputs, *[1] * (weights.ndim - 2))
