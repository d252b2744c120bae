"""Generated scenes, saved with their labels in each format."""

import json

import numpy as np
from PIL import Image

from quantrt.demo.scenes import SHAPES, make_scene

# Neither in the bundle's order nor in its spelling.
CATEGORY_IDS = (7, 3, 5)


def write_dataset(root, images=10):
    rng = np.random.default_rng(5)
    categories = [{"id": own, "name": name.title()} for own, name in zip(CATEGORY_IDS, SHAPES, strict=True)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for folder in ("images", "labels", "masks"):
        (root / folder).mkdir(parents=True)
    for index in range(images):
        scene, name, lines = make_scene(rng, (180, 240)), f"場面 {index}", []
        Image.fromarray(scene.rgb).save(root / "images" / f"{name}.jpg", quality=95)
        Image.fromarray(scene.label_map).save(root / "masks" / f"{name}.png")
        coco["images"].append({"id": index, "file_name": f"{name}.jpg", "width": 240, "height": 180})
        for (x1, y1, x2, y2), own in zip(scene.boxes_xyxy.tolist(), scene.class_ids.tolist(), strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            coco["annotations"].append({"image_id": index, "category_id": CATEGORY_IDS[own], "bbox": box})
            lines.append(f"{own} {(x1 + x2) / 480} {(y1 + y2) / 360} {box[2] / 240} {box[3] / 180}\n")
        (root / "labels" / f"{name}.txt").write_text("".join(lines))
    (root / "instances.json").write_text(json.dumps(coco))
    return root


def touch(root, *names, mode="RGB"):
    """Small images, or empty files where the name is not an image's."""
    for path in (root / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".jpg", ".png"):
            Image.new(mode, (20, 10)).save(path)
        else:
            path.touch()
    return [root / name for name in names]
