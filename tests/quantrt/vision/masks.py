"""A plain reader of COCO's compressed RLE, sharing nothing with the product's writer."""

import numpy as np


def decode_rle(rle):
    counts, value, shift = [], 0, 0
    for character in rle["counts"]:
        group = ord(character) - 48
        value |= (group & 0x1F) << shift
        shift += 5
        if group & 0x20:
            continue
        if group & 0x10:
            value -= 1 << shift
        counts.append(value + (counts[-2] if len(counts) > 2 else 0))
        value, shift = 0, 0
    height, width = rle["size"]
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T
