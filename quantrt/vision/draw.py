"""Drawing boxes, keypoints, masks and legends on an image."""

import colorsys
import io
import itertools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from quantrt.tensors import Array

Colour = tuple[int, int, int]

# Lines through COCO's 17 keypoints: the face, the arms, the legs, and the two sides of the trunk.
_COCO_KEYPOINTS = 17
_COCO_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_VISIBLE = 0.5


def to_jpeg(rgb: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "JPEG", quality=90)
    return file.getvalue()


def _colour(class_id: int) -> Colour:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    red, green, blue = colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.75, 1.0)
    return int(255 * red), int(255 * green), int(255 * blue)


def _text_height(image: Image.Image) -> int:
    return max(12, min(image.size) // 28)


def _tag(image: Image.Image, left: float, top: float, text: str, colour: Colour) -> None:
    pen, height = ImageDraw.Draw(image), _text_height(image)
    font = ImageFont.load_default(height)
    width = pen.textlength(text, font) + 6
    left, top = max(0, min(left, image.width - width)), max(0, top)
    pen.rectangle((left, top, left + width, top + height + 4), fill=colour)
    pen.text((left + 3, top), text, fill="black", font=font)


def draw_boxes(rgb: Array, boxes_xyxy: Array, tags: Sequence[tuple[int, str]]) -> Array:
    """Draw each box with its (class id, text) tag. The first box is drawn last, on top."""
    image = Image.fromarray(rgb)
    height = _text_height(image)
    for box, (class_id, text) in reversed(list(zip(boxes_xyxy.tolist(), tags, strict=True))):
        ImageDraw.Draw(image).rectangle(box, outline=_colour(class_id), width=height // 6)
        _tag(image, box[0], box[1] - height - 4, text, _colour(class_id))
    return np.asarray(image)


def draw_polygons(rgb: Array, polygons: Array, tags: Sequence[tuple[int, str]]) -> Array:
    """Draw each [corners, 2] polygon with its (class id, text) tag at its highest corner."""
    image = Image.fromarray(rgb)
    height, reach = _text_height(image), 4 * max(image.size)
    for corners, (class_id, text) in reversed(list(zip(polygons.clip(-reach, reach), tags, strict=True))):
        ring = np.vstack([corners, corners[:1]]).ravel().tolist()
        ImageDraw.Draw(image).line(ring, fill=_colour(class_id), width=height // 6)
        left, top = corners[corners[:, 1].argmin()].tolist()
        _tag(image, left, top - height - 4, text, _colour(class_id))
    return np.asarray(image)


def draw_keypoints(rgb: Array, keypoints: Array) -> Array:
    """Draw the visible ones of [n, keypoints, 3] keypoints. Sets of 17 are joined as COCO's skeleton."""
    image = Image.fromarray(rgb)
    pen, width = ImageDraw.Draw(image), _text_height(image) // 6
    for points in keypoints.tolist():
        for number, limb in enumerate(_COCO_LIMBS if len(points) == _COCO_KEYPOINTS else ()):
            for start, end in itertools.pairwise(points[index] for index in limb):
                if min(start[2], end[2]) > _VISIBLE:
                    pen.line((*start[:2], *end[:2]), fill=_colour(1 + number), width=width)
        for number, (x, y, score) in enumerate(points):
            if score > _VISIBLE:
                pen.ellipse((x - width, y - width, x + width, y + width), fill=_colour(1 + number))
    return np.asarray(image)


def draw_legend(rgb: Array, tags: Sequence[tuple[int, str]]) -> Array:
    """List (class id, text) tags in the top left corner."""
    image = Image.fromarray(rgb)
    for row, (class_id, text) in enumerate(tags):
        _tag(image, 4, 4 + row * (_text_height(image) + 8), text, _colour(class_id))
    return np.asarray(image)


def tint(rgb: Array, masks: Iterable[tuple[int, Array]]) -> Array:
    """Blend each (class id, boolean mask) into the image in its class's colour."""
    tinted = rgb.copy()
    for class_id, mask in masks:
        table = (0.35 * np.arange(256)[:, None, None] + 0.65 * np.array(_colour(class_id))).astype(np.uint8)
        cv2.copyTo(cv2.LUT(rgb, table), mask.view(np.uint8), tinted)
    return tinted
