"""The properties of ONNX operators that quantization depends on."""

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import tensors_read

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
DYNAMIC_QUANTIZE = "DynamicQuantizeLinear"

# The compute-heavy operators. ConvTranspose is excluded: it has no dependable INT8 kernel.
LAYERS = ("Conv", "Gemm", "MatMul")
WEIGHTED = (*LAYERS, "ConvTranspose")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
AVERAGE_POOLS = ("AveragePool", "GlobalAveragePool")
CLAMPS = ("Relu", "Clip")

_SELECTIONS = (
    *RESHAPES,
    *("Transpose", "Slice", "Split", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
)


def selected_inputs(node: gs.Node) -> list[gs.Tensor]:
    """List the inputs whose values `node` only selects or moves.

    For those inputs, the node commutes with rounding and clamping.
    """
    if node.op == "Concat":
        return list(node.inputs)
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    return [node.inputs[0]] if nearest or node.op in _SELECTIONS else []


def averages(node: gs.Node) -> bool:
    """Check whether the node averages: its results stay within the input's range, extended to zero."""
    return node.op in (*AVERAGE_POOLS, "ReduceMean") or (
        node.op == "Resize" and node.attrs.get("mode") == "linear"
    )


def output_channel_axis(node: gs.Node, weight_rank: int) -> int:
    """Return the output-channel axis of a layer's weights, the one for per-channel scales."""
    if node.op == "Gemm":
        return 0 if node.attrs.get("transB") else 1
    return {"Conv": 0, "ConvTranspose": 1}.get(node.op, weight_rank - 1)


def input_channel_axis(node: gs.Node) -> int:
    """Return the axis of a node's first input that is summed over."""
    if node.op == "Gemm":
        return 0 if node.attrs.get("transA") else 1
    return -1 if node.op == "MatMul" else 1


def before_layers(graph: gs.Graph) -> set[str]:
    """Name the weighted layers and all nodes upstream of one. The rest is the decode tail."""
    names, wanted = set[str](), set[str]()
    for node in reversed(graph.nodes):
        if node.op in WEIGHTED or any(tensor.name in wanted for tensor in node.outputs):
            names.add(node.name)
            wanted.update(tensor.name for tensor in tensors_read(node) if tensor.name)
    return names
