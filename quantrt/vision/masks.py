"""Encode masks as COCO RLE, PNG and polygons. The RLE and PNG writers are faster than the libraries'."""

import struct
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from isal import isal_zlib

from quantrt.tensors import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FILTER_UP = 2


def encode_classes(label_map: Array) -> Iterator[tuple[int, int, str]]:
    """Yield (class id, area in pixels, compressed counts) for each class that is present."""
    pixels = cv2.transpose(label_map).ravel()  # COCO counts down the columns.
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    ends = np.append(starts[1:], pixels.size)
    run_classes = pixels[starts]
    for class_id in np.unique(run_classes).tolist():
        own = run_classes == class_id
        edges = np.column_stack([starts[own], ends[own]]).ravel()
        if edges[-1] != pixels.size:
            edges = np.append(edges, pixels.size)
        counts = np.diff(edges, prepend=0)
        yield class_id, int(counts[1::2].sum()), _compress(counts)


def _compress(counts: Array) -> str:
    """Encode counts as COCO's string: differences two apart, in signed five-bit groups, lowest first."""
    values = counts.astype(np.int64)
    values[3:] -= counts[1:-2]
    shifted = values[:, None] >> (5 * np.arange(7))
    more = (shifted < -16) | (shifted > 15)
    written = np.column_stack([np.ones(len(values), bool), more[:, :-1]])
    characters = (shifted & 31) + 32 * more + 48
    return bytes(characters[written].astype(np.uint8)).decode("ascii")


def label_png(label_map: Array) -> bytes:
    """Encode a label map as an 8- or 16-bit greyscale PNG. The Up filter leaves almost only zeros."""
    height, width = label_map.shape
    depth = 1 if label_map.dtype == np.uint8 else 2
    octets = np.ascontiguousarray(label_map, f">u{depth}").view(np.uint8)
    rows = np.empty((height, 1 + depth * width), np.uint8)
    rows[:, 0], rows[0, 1:] = _FILTER_UP, octets[0]
    np.subtract(octets[1:], octets[:-1], out=rows[1:, 1:])
    header = struct.pack(">IIB4x", width, height, 8 * depth)
    chunks = (b"IHDR" + header, b"IDAT" + isal_zlib.compress(rows.data, 1), b"IEND")
    return _SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", isal_zlib.crc32(chunk))
        for chunk in chunks
    )


def outline(mask: Array) -> list[dict[str, Any]]:
    """Return each connected component's border and holes, as [x1, y1, x2, y2, ...] of edge pixels."""
    contours, tree = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return []
    parents = tree[0, :, 3].tolist()
    rings: list[list[int]] = [np.asarray(contour, int).ravel().tolist() for contour in contours]
    holes: dict[int, list[list[int]]] = {index: [] for index, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            holes[parent].append(ring)
    return [{"outer": rings[index], "holes": own} for index, own in holes.items()]
