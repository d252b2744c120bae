"""Read the settings of TensorRT's and MMDeploy's NMS plugins."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import all_nodes, tensors_read
from engine_builder.ir.operators import before_layers
from quantrt.errors import InputError

EFFICIENT, MMDEPLOY = "EfficientNMS_TRT", "TRTBatchedNMS"
# Operator -> its numbers of inputs and outputs.
_FORMS = {
    EFFICIENT: ((2, 4), (3, 4)),
    "BatchedNMS_TRT": ((2, 4),),
    "BatchedNMSDynamic_TRT": ((2, 4),),
    MMDEPLOY: ((2, 2),),
}
_MAX_BOXES = 100_000
# Ends the names of the boxes and scores that enter a replaced plugin.
CANDIDATES = "/nms_candidates"


@dataclass(frozen=True, kw_only=True)
class NmsSettings:
    score_threshold: float
    iou_threshold: float
    max_boxes: int
    background_class: int
    sigmoid: bool = False
    centre_size: bool = False
    class_agnostic: bool = False
    clip: bool = False  # To 0..1, after the selection.
    inclusive_pixels: bool = False  # A side is `end - start + 1`, as in Caffe.


def final_nms_plugins(graph: gs.Graph) -> list[gs.Node]:
    """List the NMS plugins that standard operators can replace.

    That is none if a layer follows one, since the layer would then run on the CPU, or if another plugin would
    remain, since ONNX Runtime could still not run the graph.
    """
    plugins = [node for node in all_nodes(graph) if node.op.endswith("_TRT") or node.op in _FORMS]
    if not plugins or graph.opset < 11:
        return []
    tail = {node.name for node in graph.nodes} - before_layers(graph)
    known = all(n.name in tail and (len(n.inputs), len(n.outputs)) in _FORMS.get(n.op, ()) for n in plugins)
    return plugins if known else []


def had_nms_plugin(graph: gs.Graph) -> bool:
    return bool(_candidates(graph))


def _candidates(graph: gs.Graph) -> list[str]:
    return sorted(t.name for node in graph.nodes for t in node.outputs if t.name.endswith(CANDIDATES))


def compared_tensors(graph: gs.Graph) -> list[str]:
    """Name the tensors on which to measure raw error: the outputs, or what enters a replaced plugin.

    After the plugin, the least noise changes which rows there are.
    """
    if not (candidates := _candidates(graph)):
        return [tensor.name for tensor in graph.outputs]
    selected: set[str] = set()
    for node in graph.nodes:
        if node.op == "NonMaxSuppression" or any(tensor.name in selected for tensor in tensors_read(node)):
            selected.update(tensor.name for tensor in node.outputs if tensor.name)
    return [*candidates, *(tensor.name for tensor in graph.outputs if tensor.name not in selected)]


def nms_settings(node: gs.Node) -> NmsSettings:
    def number(key: str, default: float | None = None, most: float = np.inf, least: float = -np.inf) -> float:
        given = node.attrs.get(key, default)
        values = np.ravel(given.values if isinstance(given, gs.Constant) else given)
        valid = values.size == 1 and values.dtype.kind in "biuf" and np.isfinite(values[0])
        if not (valid and least <= values[0] <= most):
            problem = "lacks" if given is None else "has an invalid value for"
            raise InputError(
                f"{node.op} '{node.name}' {problem} the attribute '{key}'. Export the model again."
            )
        return float(values[0])

    if node.op == EFFICIENT:
        return NmsSettings(
            score_threshold=number("score_threshold"),
            iou_threshold=number("iou_threshold", most=1, least=0),
            max_boxes=int(number("max_output_boxes", most=_MAX_BOXES, least=1)),
            background_class=int(number("background_class", -1)),
            sigmoid=bool(number("score_activation", 0)),
            centre_size=bool(number("box_coding", 0, most=1, least=0)),
            class_agnostic=bool(number("class_agnostic", 0)),
        )
    if node.op == MMDEPLOY:
        return NmsSettings(
            score_threshold=number("score_threshold"),
            iou_threshold=number("iou_threshold", most=1, least=0),
            max_boxes=int(number("keep_topk", most=_MAX_BOXES, least=1)),
            background_class=int(number("background_label_id", -1)),
            clip=bool(number("clip_boxes", 0)),
        )
    return NmsSettings(
        score_threshold=number("scoreThreshold"),
        iou_threshold=number("iouThreshold", most=1, least=0),
        max_boxes=int(number("keepTopK", most=_MAX_BOXES, least=1)),
        background_class=int(number("backgroundLabelId", -1)),
        clip=bool(number("clipBoxes", 1)),
        inclusive_pixels=not number("isNormalized", 1) and bool(number("caffeSemantics", 1)),
    )
