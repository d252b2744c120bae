"""Clean up after TensorFlow converters: transpose pairs, and an unsupported Resize mode."""

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, all_nodes, bypass, produced_by, tidy
from engine_builder.ir.float_model import FloatModel
from engine_builder.ir.fold import remove_identities

_POINTWISE = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Softplus")
# floor(x + 1/2) is x rounded half up, and x + 1/2 rounded half down is ceil(x).
_HALF_PIXEL_ROUNDING = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


def replace_tf_resize_mode(graph: gs.Graph) -> list[str]:
    """Rewrite nearest Resize from tf_half_pixel_for_nn, which TensorRT rejects, to half_pixel.

    Exact. Mutates `graph`.
    """
    replaced = []
    for node in all_nodes(graph):
        attrs = node.attrs
        if attrs.get("coordinate_transformation_mode") != "tf_half_pixel_for_nn":
            continue
        rounding = _HALF_PIXEL_ROUNDING.get(attrs.get("nearest_mode", "round_prefer_floor"))
        if rounding and attrs.get("mode", "nearest") == "nearest":
            attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
            replaced.append(node.name)
    return replaced


def cancel_transposes(model: FloatModel) -> list[str]:
    """Remove a Transpose and its inverse around pointwise nodes. Exact. Mutates `model`."""
    graph, editor, cancelled = model.graph, Editor(model.graph), []
    untransposed: dict[str, gs.Tensor] = {}
    for node in [node for node in graph.nodes if node.op == "Transpose" and "perm" in node.attrs]:
        chain, tensor = [], node.inputs[0]
        while (step := produced_by(tensor, *_POINTWISE)) is not None:
            chain.append(step)
            tensor = step.inputs[0]
        first = produced_by(tensor, "Transpose")
        if first is None or "perm" not in first.attrs:
            continue
        if [first.attrs["perm"][axis] for axis in node.attrs["perm"]] != list(range(len(node.attrs["perm"]))):
            continue
        tensor = first.inputs[0]
        for step in reversed(chain):
            # The chain is copied, since others may read it in its transposed form.
            if step.name not in untransposed:
                copy = editor.add(step.op, step.name, [tensor, *step.inputs[1:]], **step.attrs)
                untransposed[step.name] = copy
                if step.name in model.saturations:
                    model.saturations[copy.inputs[0].name] = model.saturations[step.name]
            tensor = untransposed[step.name]
        cancelled.append(node.name)
        node.inputs[0] = tensor
        bypass(graph, node)
    tidy(graph)
    remove_identities(graph)
    return cancelled
