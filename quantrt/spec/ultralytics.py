"""Read the metadata that Ultralytics' exporters write. Any key may be missing or malformed."""

import ast
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantrt.spec import Spec
from quantrt.spec.file import SpecDraft, read_spec
from quantrt.spec.labels import labels_from
from quantrt.vision.decoders.keypoints import WithKeypoints

_MAX_VALUE_LENGTH = 1 << 20
_RT_DETR_ROWS_SINCE = "2026-05"


def drafts_from_metadata(metadata: Mapping[str, Any]) -> dict[str, SpecDraft]:
    """Return the presets that match the metadata, with its labels and image size applied."""
    values = {key: _literal(value) for key, value in metadata.items()}
    drafts = {}
    for name in _presets(values):
        draft = read_spec(preset=name)
        preprocess = draft.spec.preprocess
        if values.get("channels") == 1:
            preprocess = preprocess.model_copy(update={"channel_order": "GRAY"})
        decoder = draft.spec.decoder
        if isinstance(decoder, WithKeypoints):
            decoder = decoder.model_copy(update=_keypoint_settings(values))
        spec = Spec(labels=metadata_labels(values), preprocess=preprocess, decoder=decoder)
        drafts[name] = replace(draft, spec=spec, usual_size_hw=_size_hw(values) or draft.usual_size_hw)
    return drafts


def metadata_labels(metadata: Mapping[str, Any]) -> list[str]:
    try:
        labels = Spec(labels=labels_from(_literal(metadata.get("names")))).labels
    except ValueError:
        return []
    # With one class, a label map has 1 on the object and 0 elsewhere.
    return ["background", *labels] if metadata.get("task") == "semantic" and len(labels) == 1 else labels


def _literal(value: Any) -> Any:
    if not isinstance(value, str) or len(value) > _MAX_VALUE_LENGTH:
        return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _presets(values: Mapping[str, Any]) -> list[str]:
    if "task" not in values:  # YOLOv5 writes only these two.
        return ["yolov5", "yolov5-seg"] if {"stride", "names"} <= values.keys() else []
    options = values.get("args")
    final = values.get("end2end") is True or (isinstance(options, dict) and options.get("nms") is True)
    if values["task"] == "detect":
        if values.get("head") == "RTDETRDecoder":
            return ["rt-detr-ultralytics"]
        # Older exporters do not name the head, and their RT-DETR gives a score for every class.
        older = [] if "head" in values else ["rt-detr-ultralytics-old"]
        if older and re.match(r"Ultralytics rt-?detr", str(values.get("description")), re.IGNORECASE):
            # With two classes both forms have six columns, and only the date tells them apart.
            is_old = str(values.get("date", _RT_DETR_ROWS_SINCE)) < _RT_DETR_ROWS_SINCE
            return older if is_old else ["rt-detr-ultralytics", *older]
        return ["yolo-end2end"] if final else ["yolov8"]
    if suffix := {"segment": "seg", "pose": "pose", "obb": "obb"}.get(str(values["task"])):
        return [f"{'yolo-end2end' if final else 'yolov8'}-{suffix}"]
    return {"classify": ["yolo-cls"], "semantic": ["yolo-semantic"]}.get(str(values["task"]), [])


def _keypoint_settings(values: Mapping[str, Any]) -> dict[str, int]:
    match values.get("kpt_shape"):
        case [int(keypoints), 2 | 3 as each] if keypoints > 0:
            return {"keypoints": int(keypoints), "keypoint_values": int(each)}
    return {}


def _size_hw(values: Mapping[str, Any]) -> tuple[int, int] | None:
    size = values.get("imgsz")
    sides: Any = size if isinstance(size, list | tuple) else [size, size]
    if len(sides) == 2 and all(type(side) is int and 0 < side <= 16384 for side in sides):
        return sides[0], sides[1]
    return None
