"""Old opsets, which cannot say "per channel"."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, tidy, values_of
from engine_builder.ir.load import converted
from quantrt.errors import InputError

LOWEST_OPSET = 13


def raise_opset(graph: gs.Graph) -> list[str]:
    """Opset 12 or older -> 13, by ONNX's converter. Exact. Returns the nodes that were written anew."""
    if graph.opset >= LOWEST_OPSET:
        return []
    before = {node.name: (node.op, len(node.inputs), dict(node.attrs)) for node in graph.nodes}
    try:
        raised = converted(graph, LOWEST_OPSET)
    except InputError as error:
        raise InputError(f"{error}.\nExport the model at opset {LOWEST_OPSET} or later.") from error
    if graph.opset <= 10:
        _keep_old_resize_coordinates(raised, may_shrink=graph.opset == 10)
    graph.inputs, graph.outputs = raised.inputs, raised.outputs
    graph.nodes, graph.opset = raised.nodes, LOWEST_OPSET
    changed = [n.name for n in graph.nodes if before.get(n.name) != (n.op, len(n.inputs), dict(n.attrs))]
    return changed or [graph.name]


def _keep_old_resize_coordinates(graph: gs.Graph, *, may_shrink: bool) -> None:
    """Opset 11 changed Resize's default to half pixels, and the converter does not write the old one."""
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
