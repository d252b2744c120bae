"""Export SSD and RetinaNet up to their heads. The later nodes have data-dependent shapes."""

from typing import Any

import numpy as np
import torch

from engine_builder.export.request import ExportOptions, LoadedModel, explained
from engine_builder.export.wrappers import example_image
from quantrt.errors import InputError
from quantrt.spec.file import Table
from quantrt.tensors import Array
from quantrt.vision.decoders.anchored import AnchorGrid


class Heads(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def features(self, pixels: Any) -> list[Any]:
        maps = self.backbone(pixels)
        return [maps] if isinstance(maps, torch.Tensor) else list(maps.values())

    def forward(self, pixels: Any) -> dict[str, Any]:
        heads = self.head(self.features(pixels))
        return {name: heads[name] for name in ("bbox_regression", "cls_logits")}


def detector_subject(model: Any, request: ExportOptions, *, is_ssd: bool) -> LoadedModel:
    transform, heads = model.transform, Heads(model)
    side = -(-transform.min_size[-1] // transform.size_divisible) * transform.size_divisible
    usual_hw = tuple(transform.fixed_size[::-1]) if transform.fixed_size else (side, side)
    pixels = example_image(request.picture_hw(usual_hw))
    preprocess: Table = {
        "resize": "stretch" if transform.fixed_size else "letterbox_top_left",
        "mean": [255.0 * value for value in transform.image_mean],
        "std": [max(255.0 * value, 1.0) for value in transform.image_std],  # 255 * (1 / 255) may round down.
    }
    notes = []
    if not transform.fixed_size:
        # torchvision pads with zeros after normalizing, which is the mean colour.
        preprocess["pad_value"] = [round(255 * value) for value in transform.image_mean]
        if not request.size_hw:
            notes.append(
                f"torchvision scales an image's short side to {transform.min_size[-1]}, and the long side to "
                f"at most {transform.max_size}. The file has one size, so images are fitted into "
                f"{side}x{side}. Give --size in the shape of your images."
            )
    decoder = {
        "type": "ssd" if is_ssd else "retinanet",
        # torchvision's own thresholds are for scoring mAP, and give hundreds of boxes.
        "score_threshold": max(model.score_thresh, 0.3 if is_ssd else 0.4),
        "iou_threshold": model.nms_thresh,
        "max_detections": model.detections_per_img,
        "top_candidates": model.topk_candidates,
        "box_scales": list(model.box_coder.weights),
        "anchors": _anchor_grids(model, heads, pixels),
    }
    spec = {"preprocess": preprocess, "decoder": decoder}
    return LoadedModel(module=heads, example=(pixels,), spec=spec, notes=notes)


def _anchor_grids(model: Any, heads: Heads, pixels: Any) -> list[Table]:
    """Derive the anchor grids from the generated anchors, so that any generator settings work."""
    from torchvision.models.detection.image_list import ImageList

    with explained("run the detector", "Check --size."), torch.no_grad():
        features = heads.features(pixels)
        (corners,) = model.anchor_generator(ImageList(pixels, [tuple(pixels.shape[2:])]), features)
    corners = corners.double().numpy()
    anchors = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    grids = []
    for feature, per_cell in zip(features, model.anchor_generator.num_anchors_per_location(), strict=True):
        rows, columns = feature.shape[2:]
        own, anchors = np.split(anchors, [rows * columns * per_cell])
        grids.append(_describe(own.reshape(rows, columns, per_cell, 4)))
    return grids


def _describe(anchors: Array) -> Table:
    rows, columns = anchors.shape[:2]
    first, last = anchors[0, 0, 0, :2], anchors[-1, -1, 0, :2]
    table = {
        "cells_hw": [rows, columns],
        "first_xy": first.round(4).tolist(),
        "step_xy": ((last - first) / np.maximum([columns - 1, rows - 1], 1)).round(4).tolist(),
        "sizes_wh": anchors[0, 0, :, 2:].round(4).tolist(),
    }
    if not np.allclose(AnchorGrid(**table).boxes_xywh(), anchors.reshape(-1, 4), atol=0.02):
        raise InputError(
            "This detector's anchors lie on no regular grid, so a spec cannot hold them. "
            "Export a module that decodes its own boxes, with --preset boxes."
        )
    return table
