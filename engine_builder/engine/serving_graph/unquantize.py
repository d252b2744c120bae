"""Move a layer from INT8 to float when TensorRT has no INT8 kernel for it."""

import re

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import produced_by, tidy
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, WEIGHTED

_NO_KERNEL = re.compile(r"Could not find any implementation for node (.+)")


def nodes_without_a_kernel(graph: gs.Graph, errors: str, *, implicit: bool = False) -> list[str]:
    """Return the INT8 nodes named in TensorRT's error, which joins fused node names with ' + '."""
    text = " ".join(_NO_KERNEL.findall(errors))

    def is_named(node: gs.Node) -> bool:
        return (
            re.search(rf"(?:^|[ (\[]|\.\.\.){re.escape(node.name)}(?:$|[ ,)\]]|\.(?:$|[ ).]))", text)
            is not None
        )

    quantized = [n for n in graph.nodes if (implicit and n.op in WEIGHTED) or any(map(_pair_of, n.inputs))]
    named = [node for node in quantized if is_named(node)]
    # At times only a quantizer is named.
    named = named or [n for n in quantized if any(is_named(q) for t in n.inputs for q in _pair_of(t))]
    return [node.name for node in [node for node in named if node.op in WEIGHTED] or named]


def unquantize(graph: gs.Graph, names: list[str]) -> None:
    """Remove the Q/DQ pairs on the inputs of the named nodes. Other consumers keep theirs."""
    for node in graph.nodes:
        for slot, tensor in enumerate(node.inputs):
            if node.name in names and (pair := _pair_of(tensor)):
                node.inputs[slot] = pair[0].inputs[0]
    tidy(graph)


def _pair_of(tensor: gs.Tensor) -> list[gs.Node]:
    second = produced_by(tensor, DEQUANTIZE)
    first = produced_by(second.inputs[0], QUANTIZE) if second else None
    return [first, second] if first else []
