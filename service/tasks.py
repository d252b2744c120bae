"""What each kind of model is called in a URL, takes and gives. A new task is one more entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from quantrt.vision.tasks.segmentation import outline_classes
from service.jobs import Answer
from service.schemas import (
    ClassifyParameters,
    ClassifyReply,
    DetectParameters,
    DetectReply,
    Parameters,
    SegmentParameters,
    SegmentReply,
)

Encoder = Callable[[Any, Sequence[str]], Answer]


@dataclass(frozen=True)
class Task:
    verb: str
    summary: str
    parameters: type[Parameters]
    reply: type[BaseModel]
    media_types: Sequence[str] = ("image/jpeg",)
    # From a result and the labels, for each `format` besides json and overlay.
    encoders: Mapping[str, Encoder] = field(default_factory=dict)


TASKS: dict[str, Task] = {
    "detection": Task("detect", "Find boxes", DetectParameters, DetectReply),
    "segmentation": Task(
        "segment",
        "Give every pixel a class",
        SegmentParameters,
        SegmentReply,
        ("image/png", "image/jpeg"),
        {
            "png": lambda result, _: Answer(result.to_png(), "image/png"),
            "polygons": lambda result, labels: Answer(
                {"segments": outline_classes(result.label_map, labels)}
            ),
        },
    ),
    "classification": Task("classify", "Find the best classes", ClassifyParameters, ClassifyReply),
}

PARAMETER_NAMES = frozenset(name for task in TASKS.values() for name in task.parameters.model_fields)
