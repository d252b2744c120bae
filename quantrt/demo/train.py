"""Train the two sample models on generated scenes, export them to `samples/` and score the exported files.

Run `python -m quantrt.demo.train [--only detector|segmenter] [--out DIR]`. It needs PyTorch, and takes
a few minutes of one CPU core for each model. Scenes, weights and batches are all seeded.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if not __package__:
    # Run as a file, Python searches this folder rather than the one that holds the package.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.nn import functional

from quantrt.demo import networks
from quantrt.demo.networks import ANCHORS_WH, INPUT_PX
from quantrt.demo.scenes import SHAPES, Scene, make_scene

TRAINING_SEED, HELD_OUT_SEED = 0, 1
TRAINING_SCENES, HELD_OUT_SCENES = 6000, 200
BATCH_SIZE = 16
SCORE_THRESHOLD = 0.5
MATCH_IOU, SUPPRESSION_IOU = 0.5, 0.45

# Runs an exported model on a scene.
Predict = Callable[[Scene], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Recipe:
    """How one sample is trained, exported, described and scored."""

    network: Callable[[], Any]
    steps: int
    mean: float
    std: float
    outputs: tuple[str, ...]
    loss: Callable[[Any, list[Scene]], Tensor]
    score: Callable[[Predict, list[Scene]], dict[str, float]]
    spec_toml: str


def generate(seed: int, count: int) -> Iterator[Scene]:
    """Yield scenes of several sizes, with aspect ratios from 1:2 to 2:1."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        side_px, stretch = rng.uniform(160, 420), 2 ** rng.uniform(-0.5, 0.5)
        yield make_scene(rng, (round(side_px / stretch), round(side_px * stretch)))


def stretch_to_input(scene: Scene) -> Scene:
    """Resize a scene to the networks' input size."""
    height, width = scene.label_map.shape
    size = (INPUT_PX, INPUT_PX)
    return Scene(
        np.asarray(cv2.resize(scene.rgb, size, interpolation=cv2.INTER_LINEAR)),
        scene.boxes_xyxy * np.array([INPUT_PX / width, INPUT_PX / height] * 2, np.float32),
        scene.class_ids,
        np.asarray(cv2.resize(scene.label_map, size, interpolation=cv2.INTER_NEAREST_EXACT)),
    )


def augment(rng: np.random.Generator, scene: Scene) -> Scene:
    """Shuffle the colours and perhaps mirror: much cheaper than drawing another scene."""
    rgb = scene.rgb[..., rng.permutation(3)]
    if rng.integers(2):
        return Scene(rgb, scene.boxes_xyxy, scene.class_ids, scene.label_map)
    boxes_xyxy = scene.boxes_xyxy.copy()
    boxes_xyxy[:, [0, 2]] = INPUT_PX - scene.boxes_xyxy[:, [2, 0]]
    return Scene(rgb[:, ::-1], boxes_xyxy, scene.class_ids, scene.label_map[:, ::-1])


def _to_images(recipe: Recipe, batch: list[Scene]) -> Tensor:
    pixels = torch.from_numpy(np.stack([scene.rgb for scene in batch])).permute(0, 3, 1, 2)
    return (pixels.contiguous(memory_format=torch.channels_last).float() - recipe.mean) / recipe.std


def _detector_loss(grids: tuple[Tensor, Tensor], batch: list[Scene]) -> Tensor:
    objects = [
        [image, class_id, *box]
        for image, scene in enumerate(batch)
        for class_id, box in zip(scene.class_ids.tolist(), scene.boxes_xyxy.tolist(), strict=True)
    ]
    return networks.detection_loss(grids, torch.tensor(objects))


def _segmenter_loss(logits: Tensor, batch: list[Scene]) -> Tensor:
    labels = torch.from_numpy(np.stack([scene.label_map for scene in batch])).long()
    return functional.cross_entropy(logits.contiguous(), labels)


def fit(recipe: Recipe, scenes: list[Scene]) -> Any:
    """Train a fresh network on scenes of the input's size."""
    torch.manual_seed(TRAINING_SEED)
    rng = np.random.default_rng(TRAINING_SEED)
    network = recipe.network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=recipe.steps, pct_start=0.1)
    for step in range(recipe.steps):
        batch = [augment(rng, scenes[index]) for index in rng.integers(len(scenes), size=BATCH_SIZE)]
        loss = recipe.loss(network(_to_images(recipe, batch)), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"  step {step}/{recipe.steps}: loss {loss.item():.4f}", flush=True)
    return network.eval()


def export(recipe: Recipe, network: Any, path: Path) -> None:
    """Write the ONNX file and its spec."""
    buffer: Any = io.BytesIO()
    # The TorchScript exporter follows `symbolic`, and writes no stack traces into the file.
    torch.onnx.export(
        network,
        (torch.rand(1, 3, INPUT_PX, INPUT_PX),),
        buffer,
        input_names=["images"],
        output_names=list(recipe.outputs),
        opset_version=13,
        dynamo=False,
    )
    onnx.checker.check_model(buffer.getvalue(), full_check=True)
    path.write_bytes(buffer.getvalue())
    path.with_suffix(".toml").write_text(recipe.spec_toml, encoding="utf-8")


def load(recipe: Recipe, path: Path) -> Predict:
    """Open an exported model in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def predict(scene: Scene) -> tuple[Tensor, ...]:
        images = _to_images(recipe, [stretch_to_input(scene)]).contiguous().numpy()
        return tuple(map(torch.from_numpy, session.run(None, {"images": images})))

    return predict


def _detect(grids: tuple[Tensor, ...]) -> list[tuple[int, Tensor]]:
    """Return the (class, box_xyxy) pairs left after the score threshold and per-class NMS."""
    boxes, logits = (batch[0] for batch in networks.decode_grids(grids))
    scores, class_ids = (logits[:, :1].sigmoid() * logits[:, 1:].sigmoid()).max(1)
    kept: list[tuple[int, Tensor]] = []
    for slot in scores.argsort(descending=True)[: int((scores >= SCORE_THRESHOLD).sum())]:
        rivals = [box for class_id, box in kept if class_id == class_ids[slot]]
        if all(networks.box_iou(boxes[slot], box) <= SUPPRESSION_IOU for box in rivals):
            kept.append((int(class_ids[slot]), boxes[slot]))
    return kept


def _score_detector(predict: Predict, scenes: list[Scene]) -> dict[str, float]:
    hits = reported = 0
    for scene in scenes:
        detections = _detect(predict(scene))
        reported += len(detections)
        # Shapes never overlap, so one detection cannot match two of them.
        for true_id, truth in zip(scene.class_ids, stretch_to_input(scene).boxes_xyxy, strict=True):
            candidates = [box for class_id, box in detections if class_id == true_id]
            hits += any(networks.box_iou(box, torch.from_numpy(truth)) >= MATCH_IOU for box in candidates)
    shapes = sum(len(scene.class_ids) for scene in scenes)
    return {"recall": hits / shapes, "precision": hits / max(reported, 1)}


def _score_segmenter(predict: Predict, scenes: list[Scene]) -> dict[str, float]:
    classes = 1 + len(SHAPES)
    confusion = np.zeros((classes, classes), np.int64)
    for scene in scenes:
        logits = functional.interpolate(predict(scene)[0], scene.label_map.shape, mode="bilinear")
        pairs = scene.label_map * classes + logits[0].numpy().argmax(0)
        confusion += np.bincount(pairs.ravel(), minlength=classes**2).reshape(classes, classes)
    shared = confusion.diagonal()
    return {"mIoU": float((shared / (confusion.sum(0) + confusion.sum(1) - shared)).mean())}


_DETECTOR_SPEC = f"""\
preset = "yolov3"
labels = {json.dumps(SHAPES)}

[decoder]
anchors = {json.dumps(ANCHORS_WH)}
score_threshold = {SCORE_THRESHOLD}
"""

_SEGMENTER_SPEC = f"""\
preset = "deeplab"
labels = {json.dumps(["background", *SHAPES])}

[preprocess]
mean = [127.5, 127.5, 127.5]
std = [127.5, 127.5, 127.5]
"""

RECIPES = {
    "detector": Recipe(
        network=networks.Detector,
        steps=3500,
        mean=0,
        std=255,
        outputs=("coarse", "fine"),
        loss=_detector_loss,
        score=_score_detector,
        spec_toml=_DETECTOR_SPEC,
    ),
    "segmenter": Recipe(
        network=networks.Segmenter,
        steps=3000,
        mean=127.5,
        std=127.5,
        outputs=("logits",),
        loss=_segmenter_loss,
        score=_score_segmenter,
        spec_toml=_SEGMENTER_SPEC,
    ),
}


def main() -> None:
    """Train, export and score the samples."""
    parser = argparse.ArgumentParser(description="Train the sample models of `quantrt demo`.")
    parser.add_argument("--only", choices=list(RECIPES), help="train this model alone")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "samples", help="output folder")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    # With more threads the order of sums, and so the weights, would depend on the number of cores.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    training = [stretch_to_input(scene) for scene in generate(TRAINING_SEED, TRAINING_SCENES)]
    held_out = list(generate(HELD_OUT_SEED, HELD_OUT_SCENES))
    for name in [arguments.only] if arguments.only else RECIPES:
        recipe, path, started_s = RECIPES[name], arguments.out / f"{name}.onnx", time.process_time()
        export(recipe, fit(recipe, training), path)
        scores = recipe.score(load(recipe, path), held_out)
        summary = ", ".join(f"{metric} {value:.3f}" for metric, value in scores.items())
        print(f"{path.name}: {summary}, after {time.process_time() - started_s:.0f} s of CPU")


if __name__ == "__main__":
    main()
