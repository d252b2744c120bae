"""Decoders: raw outputs to boxes, masks or classes. A spec names one by `type`."""

from importlib.metadata import EntryPoint, entry_points

from quantrt.vision.decoders.anchored import RetinaNet, Ssd
from quantrt.vision.decoders.base import BoxDecoder, Decoder, Result
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.decoders.decoded import Boxes, Final, Rows
from quantrt.vision.decoders.detr import Detr, RtDetr
from quantrt.vision.decoders.grids import YoloV3, YoloV5Raw
from quantrt.vision.decoders.prototypes import RowsMasks, YoloV5Masks, YoloV8Masks
from quantrt.vision.decoders.semantic import Binary, Semantic
from quantrt.vision.decoders.ssd import TensorFlowSsd
from quantrt.vision.decoders.yolo import YoloV5, YoloV8, YoloX

__all__ = ["BoxDecoder", "Decoder", "Result", "decoder_class"]

_ENTRY_POINTS = "quantrt.decoders"
_BUILT_IN: tuple[type[Decoder], ...] = (
    *(YoloV3, YoloV5Raw, YoloV5, YoloV8, YoloX, TensorFlowSsd, Ssd, RetinaNet, Detr, RtDetr),
    *(Boxes, Rows, Final, YoloV5Masks, YoloV8Masks, RowsMasks, Semantic, Binary, Classify),
)
_DECODERS = {decoder.model_fields["type"].default: decoder for decoder in _BUILT_IN}


def decoder_class(name: object) -> type[Decoder]:
    """A built-in decoder, or else the one that an installed package offers under this name."""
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
