"""Estimate an engine's activation memory, to choose a batch size before the build."""

import math
from collections.abc import Mapping
from itertools import accumulate

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import tensors_read
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from engine_builder.ir.shapes import infer_types
from quantrt.tensors import FREE, Shape

# One execution context may take this share of the device. Two models with two contexts each then fit in the
# half of a 4 GB Jetson that the system, CUDA and TensorRT leave free, with room for weights and for a build.
_DEVICE_SHARE = 1 / 24
# TensorRT fuses these into their producer, or only renames the tensor.
_IN_PLACE = (
    *(QUANTIZE, DEQUANTIZE, "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "BatchNormalization"),
)


def tensor_sizes(graph: gs.Graph, input_shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Return the number of elements of each tensor whose shape can be inferred."""
    shapes = {name: found.shape for name, found in infer_types(graph, input_shapes).items()}
    return {name: math.prod(one) for name, one in shapes.items() if one is not None and FREE not in one}


def peak_elements(graph: gs.Graph, input_shapes: Mapping[str, Shape]) -> int:
    """Return the largest number of activation values that are alive at once, in the graph's order."""
    sizes, buffers = tensor_sizes(graph, input_shapes), {tensor.name: tensor.name for tensor in graph.inputs}
    spans = {name: [0, 0] for name in buffers}
    for step, node in enumerate(graph.nodes):
        read = [buffers[tensor.name] for tensor in tensors_read(node) if tensor.name in buffers]
        for name in read:
            spans[name][1] = step
        for tensor in node.outputs if read else ():
            buffers[tensor.name] = read[0] if node.op in _IN_PLACE else tensor.name
            spans.setdefault(buffers[tensor.name], [step, step])
    for tensor in graph.outputs:
        if tensor.name in buffers:
            spans[buffers[tensor.name]][1] = len(graph.nodes)
    changes = [0] * (len(graph.nodes) + 2)
    for name, (first, last) in spans.items():
        changes[first] += sizes.get(name, 0)
        changes[last + 1] -= sizes.get(name, 0)
    return max(accumulate(changes))


def batch_that_fits(image_bytes: int, memory_gib: int, most: int) -> int:
    """Return the largest batch, halving from `most`, whose activations fit one context's share."""
    while most > 1 and most * image_bytes > memory_gib * 2**30 * _DEVICE_SHARE:
        most //= 2
    return most
