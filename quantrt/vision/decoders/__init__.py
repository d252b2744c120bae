"""Decoders convert raw outputs to boxes, masks or classes. A spec selects one by its `type`."""

from quantrt.vision.decoders.base import BoxDecoder, Decoder

__all__ = ["BoxDecoder", "Decoder"]
