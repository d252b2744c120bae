"""Decode colour JPEGs with simplejpeg. It is twice as fast as Pillow, but rejects slightly damaged files."""

from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from quantrt.tensors import Array

_Size = tuple[int, int]

_METADATA, _START_OF_SCAN = 0xE1, 0xDA
_MAX_SEGMENTS = 32
_END = b"\xff\xd9"
_OWN_COLOURS = {"CMYK": "CMYK", "YCCK": "CMYK", "RGB": "RGB"}
# Pillow's transposes on an array: whether to swap the axes, and then cv2.flip's code.
_ARRAY_TRANSPOSES = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, 1),
    Image.Transpose.ROTATE_180: (False, -1),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, 0),
    Image.Transpose.TRANSPOSE: (True, None),
    Image.Transpose.ROTATE_270: (True, 1),
    Image.Transpose.TRANSVERSE: (True, -1),
    Image.Transpose.ROTATE_90: (True, 0),
}


def plain_size(data: bytes) -> _Size | None:
    """Return the height and width of a colour JPEG with no EXIF or XMP segment, otherwise None."""
    at = 2
    for _ in range(_MAX_SEGMENTS):
        segment = data[at : at + 4]
        if (
            data[:2] != b"\xff\xd8"
            or len(segment) < 4
            or segment[0] != 0xFF
            or segment[1] in (_METADATA, 0xFF)
        ):
            return None
        if segment[1] == _START_OF_SCAN:
            try:
                height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
                return None
            return (height, width) if colours == "YCbCr" else None
        at += 2 + int.from_bytes(segment[2:], "big")
    return None


def with_end_marker(data: bytes) -> bytes:
    """Add the end marker that some cameras leave out. `is_cut_off` still sees if more is missing."""
    return data + _END if data.startswith(b"\xff\xd8\xff") and not data.endswith(_END) else data


def is_cut_off(data: bytes) -> bool:
    """Return whether the image data ends early. Pillow would fill the rest with grey, in silence."""
    try:
        simplejpeg.decode_jpeg(
            data,
            colorspace=_OWN_COLOURS.get(simplejpeg.decode_jpeg_header(data)[2], "GRAY"),
            min_height=1,
            min_width=1,
        )
    except (ValueError, KeyError) as error:
        return "premature end" in str(error).lower() or "instead of RST" in str(error)
    return False


def decode_jpeg(
    data: bytes, stored_hw: _Size, turn: Image.Transpose | None, needed_hw: Callable[[_Size], _Size] | None
) -> tuple[Array, _Size] | None:
    """Return the oriented pixels and the oriented full size, or None if Pillow should decode the file."""
    swapped, flip = (False, None) if turn is None else _ARRAY_TRANSPOSES[turn]
    size_hw, shrink = stored_hw[::-1] if swapped else stored_hw, 1
    if needed_hw:
        room = min(own / needed for own, needed in zip(size_hw, needed_hw(size_hw), strict=True))
        # Only a factor that divides both sides keeps the image's edges where they are.
        shrink = next((n for n in (8, 4, 2) if n <= room and not size_hw[0] % n + size_hw[1] % n), 1)
    least = {"min_height": stored_hw[0] // shrink, "min_width": stored_hw[1] // shrink} if shrink > 1 else {}
    try:
        rgb = simplejpeg.decode_jpeg(data, colorspace="RGB", **least)
    except ValueError:
        return None
    rgb = cv2.transpose(rgb) if swapped else rgb
    return np.asarray(rgb if flip is None else cv2.flip(rgb, flip)), size_hw
