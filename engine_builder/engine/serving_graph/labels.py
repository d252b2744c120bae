"""Move a segmenter's argmax into the graph, so that only one byte per pixel leaves the GPU."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.ir.edit import Editor, detach, produced_by, tidy
from quantrt.tensors import Shape, Tensors
from quantrt.vision.decoders.semantic import Semantic

_TYPES = onnx.TensorProto
_AXES_AS_INPUT_OPSET = 18


def append_argmax(
    graph: gs.Graph,
    decoder: Semantic,
    size_hw: tuple[int, int],
    feeds: Tensors,
    facts: GraphFacts | None = None,
) -> bool:
    """Replace the outputs with the label map that the decoder would compute. Exact except for ties.

    Returns False and changes nothing unless the first output is logits or an ArgMax.
    """
    first = graph.outputs[0]
    maker = produced_by(first, "ArgMax", "Cast")
    # Quantized logits are a Cast of integer-valued floats, which have the same argmax.
    is_coded = maker is not None and maker.op == "Cast" and np.dtype(first.dtype).itemsize == 1
    is_argmax = maker is not None and maker.op == "ArgMax"
    source = maker.inputs[0] if maker is not None and (is_coded or is_argmax) else first
    values, editor = (facts or GraphFacts()).specs(graph, [source.name], feeds)[source.name], Editor(graph)
    if maker is not None and is_argmax:
        labels, classes = first, values.shape[maker.attrs.get("axis", 0)]
    elif len(values.shape) == 4 and values.dtype.startswith("float") and min(values.shape[1::2]) > 1:
        labels, classes = _argmax(editor, source, values.shape, decoder, size_hw)
    else:
        return False
    if classes <= 256:  # TensorRT casts to uint8 only from a float.
        labels = editor.add("Cast", "labels/float", [labels], to=_TYPES.FLOAT)
    output = editor.add("Cast", "labels", [labels], to=_TYPES.UINT8 if classes <= 256 else _TYPES.INT32)
    output.dtype = np.dtype(np.uint8 if classes <= 256 else np.int32)
    graph.outputs = [output]
    tidy(graph)
    return True


def _argmax(
    editor: Editor, logits: gs.Tensor, shape: Shape, decoder: Semantic, size_hw: tuple[int, int]
) -> tuple[gs.Variable, int]:
    sides = {"NCHW": shape[2:], "NHWC": shape[1:3]}
    skews = {name: np.ptp(np.log(np.divide(own, size_hw))) for name, own in sides.items()}
    layout = decoder.layout or ("NHWC" if skews["NHWC"] < skews["NCHW"] else "NCHW")
    axis = 1 if layout == "NCHW" else 3
    classes = shape[axis]
    if sides[layout] != size_hw:
        if layout == "NHWC":  # TensorRT interpolates only along the last axes.
            logits, axis = editor.add("Transpose", "labels/planes", [logits], perm=[0, 3, 1, 2]), 1
        sizes = editor.constant("labels/sizes", [shape[0], classes, *size_hw], np.int64)
        logits = editor.add(
            "Resize",
            "labels/resized",
            [logits, gs.Variable.empty(), gs.Variable.empty(), sizes],
            mode="linear",
            coordinate_transformation_mode="half_pixel",
        )
    return editor.add("ArgMax", "labels/argmax", [logits], axis=axis, keepdims=0), classes


def reduce_argmax(graph: gs.Graph, node: gs.Node, shape: Shape) -> None:
    """ArgMax(x) -> ReduceMin(Where(x < ReduceMax(x), last id, ids)), in FP16. Exact for FP16 logits.

    `shape` is that of x. The Cast makes both readers see the same rounding, whatever precision x gets.
    """
    editor, name, (result,) = Editor(graph), node.name, node.outputs
    axis, keepdims = node.attrs.get("axis", 0) % len(shape), node.attrs.get("keepdims", 1)

    def reduce(op: str, tensor: gs.Tensor, keep: int) -> gs.Variable:
        if graph.opset < _AXES_AS_INPUT_OPSET:
            return editor.add(op, f"{name}/{op}", [tensor], axes=[axis], keepdims=keep)
        axes = editor.constant(f"{name}/axes", [axis], np.int64)
        return editor.add(op, f"{name}/{op}", [tensor, axes], keepdims=keep)

    ids = np.arange(shape[axis]).reshape([-1 if index == axis else 1 for index in range(len(shape))])
    choices = [editor.constant(f"{name}/ids", one, np.float16) for one in (ids.max(keepdims=True), ids)]
    logits = editor.add("Cast", f"{name}/logits", [node.inputs[0]], to=_TYPES.FLOAT16)
    is_less = editor.add("Less", f"{name}/less", [logits, reduce("ReduceMax", logits, 1)])
    labels = reduce("ReduceMin", editor.add("Where", f"{name}/where", [is_less, *choices]), keepdims)
    detach(node)
    editor.add_node("Cast", f"{name}/labels", [labels], [result], to=_TYPES.INT64)
    tidy(graph)
