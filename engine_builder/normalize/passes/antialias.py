"""Replace antialiased Resize, which no TensorRT has, with constant matrix products."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, optional_input, tidy
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.run import RunError, Runner, noise_feeds
from quantrt.tensors import FREE, Array, Tensors

_AXES = "nchw"
_MAX_SIDE = 8192


def expand_antialiased_resizes(graph: gs.Graph) -> list[str]:
    """Resize(antialias=1) at fixed sizes -> one Einsum for each axis that it changes. Exact. Mutates `graph`.

    Einsum, unlike MatMul, needs no Transpose, and is not quantized as a layer.
    """
    nodes = [node for node in graph.nodes if _is_a_fixed_filter(node)]
    if not nodes or any(FREE in tensor_spec(tensor).shape[1:] for tensor in graph.inputs):
        return []
    try:
        run = Runner(
            graph, [t.name for node in nodes for t in (*node.inputs, *node.outputs) if _is_computed(t)]
        )
        seen, again = (run(noise_feeds(graph, seed)) for seed in (0, 1))
    except RunError:
        return []
    editor, expanded = Editor(graph), []
    for node in nodes:
        if all(seen[t.name].shape == again[t.name].shape for t in (node.inputs[0], node.outputs[0])):
            expanded += [node.name] if _expand(editor, node, seen) else []
    tidy(graph)
    return expanded


def _is_a_fixed_filter(node: gs.Node) -> bool:
    return bool(
        node.op == "Resize"
        and node.attrs.get("antialias")
        and _is_computed(node.inputs[0])
        and node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
        and node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    )


def _is_computed(tensor: gs.Tensor) -> bool:
    return bool(tensor.name) and not isinstance(tensor, gs.Constant)


def _expand(editor: Editor, node: gs.Node, seen: Tensors) -> bool:
    before, after = seen[node.inputs[0].name], seen[node.outputs[0].name]
    if before.dtype != np.float32 or not 2 <= before.ndim <= 4 or len(before) != len(after):
        return False
    # With scales, the sample positions follow the scale as given, not the ratio of the rounded sizes.
    scales: dict[int, float] = {}
    if (given := optional_input(node, 2)) is not None and optional_input(node, 3) is None:
        values = seen[given.name] if _is_computed(given) else given.values
        axes = node.attrs.get("axes", range(before.ndim))
        scales = {axis % before.ndim: float(scale) for axis, scale in zip(axes, values, strict=True)}
    changed = [a for a in range(1, before.ndim) if before.shape[a] != after.shape[a] or scales.get(a, 1) != 1]
    if any(max(before.shape[axis], after.shape[axis]) > _MAX_SIDE for axis in changed):
        return False
    matrices = [_weights(editor.graph, node, before.shape[a], after.shape[a], scales.get(a)) for a in changed]
    node.op, node.attrs, node.inputs = "Identity", {}, [node.inputs[0]]
    letters = _AXES[: before.ndim]
    for axis, matrix in zip(changed, matrices, strict=True):
        weights = editor.constant(f"{node.name}/weights", matrix)
        equation = f"{letters},o{letters[axis]}->{letters.replace(letters[axis], 'o')}"
        if node.op == "Identity":
            node.op, node.attrs, node.inputs = "Einsum", {"equation": equation}, [node.inputs[0], weights]
        else:
            node = editor.insert_after(node, "Einsum", f"{node.name}/axis_{axis}", weights, equation=equation)
    return True


def _weights(graph: gs.Graph, node: gs.Node, size: int, new_size: int, scale: float | None) -> Array:
    """Return the filter along one axis as [new_size, size], by resizing the rows of an identity matrix."""
    identity, result = (
        gs.Variable("identity", onnx.TensorProto.FLOAT, [1, 1, size, size]),
        gs.Variable("weights"),
    )
    empty = gs.Variable.empty
    target = (
        [empty(), gs.Constant("sizes", np.array([1, 1, new_size, size], np.int64))]
        if scale is None
        else [gs.Constant("scales", np.array([1, 1, scale, 1], np.float32))]
    )
    attrs = {key: value for key, value in node.attrs.items() if key != "axes"}
    resize = gs.Node("Resize", "resize", attrs, [identity, empty(), *target], [result])
    run = Runner(gs.Graph([resize], [identity], opset=graph.opset), ["weights"])
    return np.asarray(run({"identity": np.eye(size, dtype=np.float32)[None, None]})["weights"][0, 0])
