"""Bring a graph into opsets 13 to 17.

Older opsets have no per-channel quantization, and TensorRT 8 does not parse newer ones. ONNX's converter
cannot go down past 18, so lowering is implemented here.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import STANDARD_DOMAINS, Editor, optional_input, tidy, values_of
from engine_builder.ir.load import convert_opset
from engine_builder.ir.shapes import TensorType, infer_types
from quantrt.errors import InputError
from quantrt.tensors import FREE

LOWEST_OPSET = 13

HIGHEST_OPSET = 17
Types = dict[str, TensorType]
# Attributes that apply only to FP8.
_FP8_ONLY = ("saturate", "round_mode")


def raise_opset(graph: gs.Graph) -> list[str]:
    """Convert opset 12 or older to 13. Exact. Mutates `graph` and returns the rewritten nodes."""
    if graph.opset >= LOWEST_OPSET:
        return []
    before = {node.name: (node.op, len(node.inputs), dict(node.attrs)) for node in graph.nodes}
    try:
        raised = convert_opset(graph, LOWEST_OPSET)
    except InputError as error:
        raise InputError(f"{error}.\nExport the model at opset {LOWEST_OPSET} or later.") from error
    if graph.opset <= 10:
        _keep_old_resize_coordinates(raised, may_shrink=graph.opset == 10)
    graph.inputs, graph.outputs = raised.inputs, raised.outputs
    graph.nodes, graph.opset = raised.nodes, LOWEST_OPSET
    changed = [n.name for n in graph.nodes if before.get(n.name) != (n.op, len(n.inputs), dict(n.attrs))]
    return changed or [graph.name]


def _keep_old_resize_coordinates(graph: gs.Graph, *, may_shrink: bool) -> None:
    """Restore Resize's coordinate mode from before opset 11, which ONNX's converter omits."""
    editor = Editor(graph)
    for scope in (graph, *graph.subgraphs(recursive=True)):
        editor.graph = scope
        for node in [node for node in scope.nodes if node.op == "Resize"]:
            node.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
            scales, known = node.inputs[2], values_of(node.inputs[2])
            if not may_shrink or node.attrs.get("mode", "nearest") != "nearest":
                continue
            # Nearest rounded down where it enlarged and up where it shrank, axis by axis.
            if known is not None and not (known > 1).any():
                node.attrs["nearest_mode"] = "ceil"
            elif known is None or (known < 1).any():
                one = editor.constant(f"{node.name}/one", 1, np.float32)
                node.inputs[2], down = (
                    editor.add(op, f"{node.name}/{op}", [scales, one]) for op in ("Max", "Min")
                )
                attrs = {**node.attrs, "nearest_mode": "ceil"}
                editor.insert_after(node, "Resize", f"{node.name}/shrink", node.inputs[1], down, **attrs)
    tidy(graph)


def lower_opset(graph: gs.Graph) -> list[str]:
    """Convert opset 18 or newer to 17, only if every node has an exact form there. Mutates `graph`."""
    if graph.opset <= HIGHEST_OPSET:
        return []
    lowered = graph.copy()
    rewritten, stuck = _lower(lowered)
    if stuck:
        return []
    tidy(lowered)
    graph.nodes, graph.inputs, graph.outputs = lowered.nodes, lowered.inputs, lowered.outputs
    graph.opset = HIGHEST_OPSET
    return rewritten or [graph.name]


def nodes_needing_a_newer_opset(graph: gs.Graph) -> list[str]:
    """Name the nodes that have no exact form in opset 17."""
    return _lower(graph.copy())[1] if graph.opset > HIGHEST_OPSET else []


def _lower(graph: gs.Graph) -> tuple[list[str], list[str]]:
    editor, types, rewritten, stuck = Editor(graph), infer_types(graph), [], []
    for scope in (graph, *graph.subgraphs(recursive=True)):
        editor.graph = scope
        for node in [node for node in scope.nodes if node.domain in STANDARD_DOMAINS]:
            _drop_default_attributes(node, graph.opset)
            rule = _reduce if node.op.startswith("Reduce") else _RULES.get(node.op)
            if rule is not None and rule(editor, node, types):
                rewritten.append(node.name)
            if not _exists_at_17(node):
                stuck.append(node.name)
    return rewritten, stuck


def _drop_default_attributes(node: gs.Node, opset: int) -> None:
    if not (onnx.defs.has(node.op, opset) and onnx.defs.has(node.op, HIGHEST_OPSET)):
        return
    new, old = (onnx.defs.get_schema(node.op, version).attributes for version in (opset, HIGHEST_OPSET))
    for key in [key for key in node.attrs if key in new and key not in old]:
        value = node.attrs[key]
        default = (
            onnx.helper.get_attribute_value(new[key].default_value) if new[key].default_value.type else None
        )
        undilated = key == "dilations" and set(value) == {1}
        if key in _FP8_ONLY or undilated or default == (value.encode() if isinstance(value, str) else value):
            del node.attrs[key]


def _exists_at_17(node: gs.Node) -> bool:
    if not onnx.defs.has(node.op, HIGHEST_OPSET) or node.op == "DFT":  # DFT's default axis changed.
        return False
    schema = onnx.defs.get_schema(node.op, HIGHEST_OPSET)
    while node.inputs and not node.inputs[-1].name:
        node.inputs.pop()
    values = [node.attrs.get(key) for key in ("coordinate_transformation_mode", "reduction", "mode")]
    newer_value = any(value in ("half_pixel_symmetric", "max", "min", "wrap") for value in values)
    newer_type = node.op == "Cast" and node.attrs["to"] > onnx.TensorProto.BFLOAT16
    fits = len(node.inputs) <= schema.max_input and set(node.attrs) <= set(schema.attributes)
    return fits and not newer_value and not newer_type


def _shape(types: Types, tensor: gs.Tensor) -> tuple[int, ...] | None:
    return types[tensor.name].shape if tensor.name in types else None


def _reduce(editor: Editor, node: gs.Node, types: Types) -> bool:
    axes = values_of(optional_input(node, 1))
    if (data := types.get(node.inputs[0].name)) and data.element == onnx.TensorProto.BOOL:
        return False
    if node.op == "ReduceSum" or axes is None or (not axes.size and node.attrs.get("noop_with_empty_axes")):
        return False
    node.inputs.pop()
    node.attrs.pop("noop_with_empty_axes", None)
    if axes.size:
        node.attrs["axes"] = axes.ravel().tolist()
    return True


def _split(editor: Editor, node: gs.Node, types: Types) -> bool:
    parts, shape = node.attrs.get("num_outputs"), _shape(types, node.inputs[0])
    if parts is None or shape is None or (size := shape[node.attrs.get("axis", 0)]) == FREE:
        return False
    chunk = math.ceil(size / parts)
    editor.set_values(
        node, 1, np.array([chunk] * (parts - 1) + [size - chunk * (parts - 1)], np.int64), "split"
    )
    del node.attrs["num_outputs"]
    return True


def _pad(editor: Editor, node: gs.Node, types: Types) -> bool:
    pads, axes, shape = (
        values_of(node.inputs[1]),
        values_of(optional_input(node, 3)),
        _shape(types, node.inputs[0]),
    )
    if pads is None or axes is None or shape is None:
        return False
    full = np.zeros((2, len(shape)), np.int64)
    full[:, axes] = pads.reshape(2, -1)
    node.inputs.pop()
    editor.set_values(node, 1, full.ravel())
    return True


def _resize(editor: Editor, node: gs.Node, types: Types) -> bool:
    slot = 3 if optional_input(node, 3) is not None else 2
    given, shape = values_of(optional_input(node, slot)), _shape(types, node.inputs[0])
    if "axes" not in node.attrs or given is None or shape is None or optional_input(node, 1) is not None:
        return False
    full = np.array(shape, np.int64) if slot == 3 else np.ones(len(shape), np.float32)
    full[node.attrs["axes"]] = given
    if (full == FREE).any():
        return False
    editor.set_values(node, slot, full)
    del node.attrs["axes"]
    return True


def _grid_sample(editor: Editor, node: gs.Node, types: Types) -> bool:
    if node.attrs.get("mode") not in ("linear", "cubic"):
        return False
    node.attrs["mode"] = "bi" + node.attrs["mode"]
    return True


def _gated(editor: Editor, node: gs.Node, types: Types) -> bool:
    """Decompose Gelu, Mish or Swish into x times a gate."""
    x = node.inputs[0]

    def apply(op: str, *operands: gs.Tensor | float) -> gs.Variable:
        name = f"{node.name}/{op}"
        tensors = [
            editor.constant(f"{name}/operand", o, np.float32) if isinstance(o, float) else o for o in operands
        ]
        return editor.add(op, name, tensors)

    if node.op == "Mish":
        gate = apply("Tanh", apply("Softplus", x))
    elif node.op == "Swish":
        gate = apply("Sigmoid", apply("Mul", x, float(node.attrs.get("alpha", 1))))
    elif node.attrs.get("approximate") == "tanh":
        cubic = apply("Add", x, apply("Mul", apply("Mul", apply("Mul", x, x), x), 0.044715))
        gate = apply(
            "Mul", apply("Add", apply("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi))), 1.0), 0.5
        )
    else:
        gate = apply("Mul", apply("Add", apply("Erf", apply("Div", x, math.sqrt(2))), 1.0), 0.5)
    node.op, node.attrs, node.inputs = "Mul", {}, [x, gate]
    return True


def _group_norm(editor: Editor, node: gs.Node, types: Types) -> bool:
    x, gain, shift = node.inputs[0], values_of(node.inputs[1]), values_of(node.inputs[2])
    shape, groups, name = _shape(types, x), node.attrs["num_groups"], node.name
    if gain is None or shift is None or shape is None or shape[1] == FREE:
        return False
    grouped = editor.add(
        "Reshape", f"{name}/groups", [x, editor.constant(f"{name}/shape", [0, groups, -1], np.int64)]
    )
    unit = [editor.constant(f"{name}/unit", np.full(groups, value), np.float32) for value in (1, 0)]
    epsilon = node.attrs.get("epsilon", 1e-5)
    normal = editor.add("InstanceNormalization", f"{name}/normal", [grouped, *unit], epsilon=epsilon)
    normal = editor.add("Reshape", f"{name}/Reshape", [normal, editor.add("Shape", f"{name}/Shape", [x])])
    # Opset 18 has a gain for each group, and 21 one for each channel.
    gains, shifts = (
        editor.constant(f"{name}/affine", v.repeat(shape[1] // v.size).reshape(-1, *[1] * (len(shape) - 2)))
        for v in (gain, shift)
    )
    node.op, node.attrs, node.inputs = "Add", {}, [editor.add("Mul", f"{name}/Mul", [normal, gains]), shifts]
    return True


_RULES: dict[str, Callable[[Editor, gs.Node, Types], bool]] = {
    "Split": _split,
    "Pad": _pad,
    "Resize": _resize,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    **dict.fromkeys(("Gelu", "Mish", "Swish"), _gated),
}
