"""What tiles find on a 3840x2160 mosaic of 30 labelled photographs.

    python benchmarks/tiles.py BUNDLE IMAGES instances.json

A box is right if it has the label of an annotated object and an IoU of 0.5 with it, and a duplicate if that
object has a better box already. The mosaic is also shifted, so that the seams fall on other objects.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

import quantrt
from quantrt.console import say
from quantrt.vision.images import read_image
from quantrt.vision.results import paired_iou

CELL_WH, COLUMNS, ROWS = (640, 432), 6, 5
SHIFTS_XY = [(0, 0), (213, 144)]


def make_mosaic(folder, annotations):
    """Return the image, and the boxes and labels in it."""
    coco, mosaic, boxes, labels = (
        json.loads(annotations.read_text()),
        np.zeros((2160, 3840, 3), np.uint8),
        [],
        [],
    )
    names = {each["id"]: each["name"] for each in coco["categories"]}
    for index, image in enumerate(
        sorted(coco["images"], key=lambda each: each["file_name"])[: COLUMNS * ROWS]
    ):
        left, top = np.multiply(divmod(index, COLUMNS)[::-1], CELL_WH)
        rgb = cv2.resize(read_image(folder / image["file_name"]), CELL_WH)
        mosaic[top : top + CELL_WH[1], left : left + CELL_WH[0]] = rgb
        factors = np.divide(CELL_WH, (image["width"], image["height"]))
        for each in coco["annotations"]:
            if each["image_id"] == image["id"] and not each.get("iscrowd"):
                corners = np.cumsum(np.reshape(each["bbox"], (2, 2)), axis=0)
                boxes.append((corners * factors + (left, top)).ravel())
                labels.append(names[each["category_id"]])
    return mosaic, np.array(boxes), np.array(labels)


def judge(detections, boxes, labels):
    taken, duplicates = set(), 0
    for each in detections:
        ious = paired_iou(np.array(each["box"]), boxes) * (labels == each["label"])
        matches = [row for row in np.argsort(-ious) if ious[row] >= 0.5]
        free = [row for row in matches if row not in taken]
        taken.update(free[:1])
        duplicates += bool(matches and not free)
    return f"{len(detections)} found, {len(taken)} right, {duplicates} duplicates"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("bundle", "images", "annotations"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tile", type=int, default=640)
    options = parser.parse_args()
    mosaic, boxes, labels = make_mosaic(options.images, options.annotations)
    say(f"{len(boxes)} annotated objects")
    with quantrt.load(options.bundle, threads=1) as model:

        def detect(image, **settings):
            return model.predict(image, max_detections=1000, **settings).to_dict()["detections"]

        say(f"No tiles: {judge(detect(mosaic, tile=0), boxes, labels)}")
        corners = [np.multiply((x, y), CELL_WH) for x in range(COLUMNS) for y in range(ROWS)]
        alone = [each for at in corners for each in detect(mosaic, tile=0, roi=[*at, *(at + CELL_WH)])]
        say(f"Each photograph alone: {judge(alone, boxes, labels)}")
        for x, y in SHIFTS_XY:
            shifted = np.pad(mosaic, ((y, 0), (x, 0), (0, 0)))
            found = detect(shifted, tile=options.tile)
            verdict = judge(found, np.add(boxes, (x, y, x, y)), labels)
            say(f"tile={options.tile}, shifted by {x},{y}: {verdict}")


if __name__ == "__main__":
    main()
