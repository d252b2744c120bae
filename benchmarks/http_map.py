"""COCO mAP of a detection bundle as a client sees it: through `quantrt serve`, over HTTP.

    python benchmarks/http_map.py BUNDLE IMAGES instances.json

Needs pycocotools. The model's labels are matched to the annotations' categories by name.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from quantrt.cli.demo.processes import request_json, running_server
from quantrt.console import note, say, track
from quantrt.errors import InputError, MachineError, QuantrtError

QUERY = "?score_threshold=0.01&iou_threshold=0.65&max_detections=100"


def load_annotations(path: Path) -> Any:
    try:
        from pycocotools.coco import COCO
    except ImportError as error:
        raise MachineError("This benchmark needs pycocotools: pip install pycocotools") from error
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO(str(path))
    except (ValueError, AssertionError, KeyError) as error:
        raise InputError(f"'{path}' is not a COCO instances file ({error}). Check the path.") from error
    truth.dataset.setdefault("info", {})  # Some releases of pycocotools require it.
    return truth


def enlarged(path: Path, factor: int) -> bytes:
    """Enlarge an image to camera size. COCO's images are too small to trigger scaled decoding."""
    if factor == 1:
        return path.read_bytes()
    file = io.BytesIO()
    with Image.open(path) as image:
        size = (factor * image.width, factor * image.height)
        image.convert("RGB").resize(size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=90)
    return file.getvalue()


def detect_all(url: str, truth: Any, images: Path, factor: int) -> list[dict[str, Any]]:
    """Post every annotated image, and return the detections in COCO's result format."""
    model = request_json(url, "/v1/models")["models"][0]
    category_ids = {category["name"]: category["id"] for category in truth.cats.values()}
    if model["task"] != "detection" or not category_ids.keys() & set(model["labels"]):
        raise InputError(f"'{model['name']}' detects none of the annotated categories. Check its labels.")
    results = []
    for image in track(truth.imgs.values(), "Posting images", len(truth.imgs)):
        reply = request_json(url, model["route"] + QUERY, enlarged(images / image["file_name"], factor))
        for found in reply["detections"]:
            x1, y1, x2, y2 = (edge / factor for edge in found["box"])
            if (category_id := category_ids.get(found["label"])) is not None:
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": found["score"]}
                results.append({"image_id": image["id"], "category_id": category_id, **box})
    return results


def score(truth: Any, results: list[dict[str, Any]]) -> tuple[float, float]:
    """AP@[.5:.95] and AP@.5, in percent."""
    from pycocotools.cocoeval import COCOeval

    if not results:
        return 0.0, 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0], 100 * evaluation.stats[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path, help="the folder of images")
    parser.add_argument("annotations", type=Path, help="a COCO instances file")
    parser.add_argument("--backend", default="auto", help="as for quantrt serve")
    parser.add_argument("--no-scaled-decode", action="store_true", help="as for quantrt serve")
    parser.add_argument("--enlarge", type=int, default=1, help="enlarge each image by this factor")
    arguments = parser.parse_args()
    flags = [
        "--port",
        0,
        "--backend",
        arguments.backend,
        *["--no-scaled-decode"] * arguments.no_scaled_decode,
    ]
    try:
        truth = load_annotations(arguments.annotations)
        with running_server(arguments.bundle, *flags) as server:
            results = detect_all(server.url, truth, arguments.images, arguments.enlarge)
    except (QuantrtError, OSError) as error:
        note(f"error: {error}")
        sys.exit(getattr(error, "exit_status", InputError.exit_status))
    mean_ap, ap50 = score(truth, results)
    say(f"mAP {mean_ap:.2f}  AP50 {ap50:.2f}  ({len(results)} detections in {len(truth.imgs)} images)")


if __name__ == "__main__":
    main()
