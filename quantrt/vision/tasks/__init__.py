"""The tasks and their decoders. To add a task, write its module and list it in `TASKS`."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from quantrt.vision.decoders import Decoder
from quantrt.vision.tasks.base import Task
from quantrt.vision.tasks.classification import ClassificationTask
from quantrt.vision.tasks.detection import DetectionTask, InstanceSegmentationTask
from quantrt.vision.tasks.pose import PoseTask
from quantrt.vision.tasks.rotated import RotatedBoxTask
from quantrt.vision.tasks.segmentation import SegmentationTask

__all__ = ["TASKS", "Task", "decoder_class", "describe_reply", "list_reply", "task_of"]

# A task that refines another shares its name and route, and comes after it.
TASKS: tuple[Task, ...] = (
    DetectionTask(),
    InstanceSegmentationTask(),
    PoseTask(),
    RotatedBoxTask(),
    SegmentationTask(),
    ClassificationTask(),
)

_ENTRY_POINTS = "quantrt.decoders"
_DECODERS = {decoder.model_fields["type"].default: decoder for task in TASKS for decoder in task.decoders}


def task_of(decoder: Decoder | None) -> Task:
    """Return the decoder's task. Without a decoder, or for an unknown task, return the empty `Task`."""
    for task in reversed(TASKS):
        if decoder is not None and decoder.task == task.name and isinstance(decoder, task.decoder_base):
            return task
    return Task()


def list_reply(reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
    """Return `Task.list_reply` of the task that gave a JSON reply."""
    task = next((task for task in TASKS if task.reply.model_fields.keys() <= reply.keys()), Task())
    return task.list_reply(reply)


def describe_reply(reply: Mapping[str, Any]) -> str:
    """Format a JSON reply, from `Prediction.to_dict` or the server, for a terminal."""
    heading, rows = list_reply(reply)
    column = max((len(label) for label, _ in rows), default=0)
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in reply["timing_ms"].items())
    return "\n".join(
        [
            f"{reply['image']['width']}x{reply['image']['height']}, {heading}",
            *(f"  {label:<{column}}  {details}" for label, details in rows),
            f"  ms on {reply['backend']}: {stages}",
        ]
    )


def decoder_class(name: object) -> type[Decoder]:
    """Return a built-in decoder, or one that an installed package offers under this name."""
    if isinstance(name, str) and name in _DECODERS:
        return _DECODERS[name]
    offered = {entry.name: entry for entry in entry_points(group=_ENTRY_POINTS)}
    if isinstance(name, str) and name in offered:
        return _load(offered[name])
    found = "is missing. Name a preset" if name is None else f"'{name}' is unknown. Install its package"
    raise ValueError(f"the decoder's type {found}, or choose from: {', '.join([*_DECODERS, *offered])}")


def _load(entry: EntryPoint) -> type[Decoder]:
    try:
        decoder = entry.load()
    except Exception as error:  # Another package's import can raise anything.
        raise ValueError(
            f"the decoder '{entry.name}' does not load ({error!r}). Reinstall its package"
        ) from error
    if not (isinstance(decoder, type) and issubclass(decoder, Decoder) and hasattr(decoder, "task")):
        raise ValueError(f"the decoder '{entry.name}' must be a subclass of quantrt's Decoder with a task")
    return decoder
