"""The two sample networks and their losses. Needs PyTorch; only `train` imports it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quantrt.demo.scenes import SHAPES

if TYPE_CHECKING:
    # PyTorch is optional, so the types must check whether or not it is installed.
    Module: Any = object
    Function: Any = object
else:
    Module, Function = nn.Module, torch.autograd.Function

INPUT_PX = 128
# [width, height] in input pixels, finest grid first.
ANCHORS_WH = (((15, 23), (24, 22)), ((28, 41), (42, 38)))
_ANCHORS_PER_GRID = len(ANCHORS_WH[0])
_FIELDS = 5 + len(SHAPES)


class _RuntimeQuantize(Function):  # type: ignore[misc]
    """INT8 rounding with a scale taken from the tensor itself, as TensorFlow's `range_given=False` does."""

    @staticmethod
    def forward(_context: Any, x: Tensor) -> Tensor:
        # One scale per image, because the exported model sees one image at a time.
        low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
        scale = torch.maximum(low / -128, high / 127)
        return (x / scale).round_().mul_(scale)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        def constant(value: int, dtype: Any = torch.float32) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value, dtype=dtype))

        low = graph.op("Div", graph.op("ReduceMin", x, keepdims_i=0), constant(-128))
        high = graph.op("Div", graph.op("ReduceMax", x, keepdims_i=0), constant(127))
        scale, zero = graph.op("Max", low, high), constant(0, torch.int8)
        steps = graph.op("QuantizeLinear", x, scale, zero)
        return graph.op("DequantizeLinear", steps, scale, zero).setType(x.type())


def _conv_bn(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> Any:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Leaky(Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = _conv_bn(inputs, outputs, kernel, stride)

    def forward(self, x: Tensor) -> Any:
        return _RuntimeQuantize.apply(functional.leaky_relu(self.conv(x), 0.1, inplace=True))


def _yolo_head(inputs: int) -> Any:
    head = nn.Conv2d(inputs, _ANCHORS_PER_GRID * _FIELDS, 1)
    # Nearly every cell is empty; starting there keeps the first steps from being spent on it.
    nn.init.constant_(head.bias[4::_FIELDS], -4.5)
    return head


class Detector(Module):  # type: ignore[misc]
    """A tiny YOLOv3 with grids of stride 16 and 8, returned in that order."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_Leaky(3, 16, stride=2), nn.MaxPool2d(2), _Leaky(16, 24), nn.MaxPool2d(2))
        self.middle = nn.Sequential(_Leaky(24, 32), _Leaky(32, 32))
        self.deep = nn.Sequential(nn.MaxPool2d(2), _Leaky(32, 64), _Leaky(64, 64), _Leaky(64, 32, 1))
        self.coarse_head = nn.Sequential(_Leaky(32, 64), _yolo_head(64))
        self.lateral = nn.Sequential(_Leaky(32, 16, 1), nn.Upsample(scale_factor=2, mode="nearest"))
        self.fine_head = nn.Sequential(_Leaky(48, 40), _yolo_head(40))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        middle = self.middle(self.stem(images))
        deep = self.deep(middle)
        return self.coarse_head(deep), self.fine_head(torch.cat([self.lateral(deep), middle], 1))


def _relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> Any:
    return nn.Sequential(*_conv_bn(inputs, outputs, kernel, stride), nn.ReLU(inplace=True))


def _bilinear(factor: int) -> Any:
    return nn.Upsample(scale_factor=factor, mode="bilinear")


class _Residual(Module):  # type: ignore[misc]
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_relu(channels, channels), _conv_bn(channels, channels, 3, 1, dilation))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


class Segmenter(Module):  # type: ignore[misc]
    """A small DeepLabV3+: dilated context at stride 8 names each shape, and a skip finds its edge."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_relu(3, 16, stride=2), _relu(16, 24, stride=2))
        self.context = nn.Sequential(
            _relu(24, 32, stride=2), _Residual(32, 2), _Residual(32, 3), _relu(32, 16, 1), _bilinear(2)
        )
        self.head = nn.Sequential(
            _relu(40, 16, 1), _relu(16, 16), nn.Conv2d(16, 1 + len(SHAPES), 1), _bilinear(4)
        )

    def forward(self, images: Tensor) -> Any:
        detail = self.stem(images)
        return self.head(torch.cat([self.context(detail), detail], 1))


def decode_grids(grids: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Decode grids, coarse first, to boxes_xyxy [batch, slots, 4] and logits [batch, slots, 1 + classes]."""
    boxes, logits = [], []
    for grid, anchors_wh in zip(grids, reversed(ANCHORS_WH), strict=True):
        cells = grid.shape[-1]
        raw = grid.unflatten(1, (_ANCHORS_PER_GRID, _FIELDS)).permute(0, 1, 3, 4, 2)
        cell_xy = torch.stack(torch.meshgrid([torch.arange(cells)] * 2, indexing="xy"), -1)
        centre = (raw[..., :2].sigmoid() + cell_xy) * (INPUT_PX / cells)
        half = raw[..., 2:4].exp() * torch.tensor(anchors_wh)[:, None, None] / 2
        boxes.append(torch.cat([centre - half, centre + half], -1).flatten(1, 3))
        logits.append(raw[..., 4:].flatten(1, 3))
    return torch.cat(boxes, 1), torch.cat(logits, 1)


def box_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Compute intersection over union, broadcast over the leading axes."""
    near = torch.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    far = torch.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:])
    shared = (far - near).clamp(min=0).prod(-1)
    first, second = ((box[..., 2:] - box[..., :2]).prod(-1) for box in (first_xyxy, second_xyxy))
    return shared / (first + second - shared)


def detection_loss(grids: tuple[Tensor, Tensor], objects: Tensor) -> Tensor:
    """Compute the YOLO loss. `objects` has a row of (image, class, x1, y1, x2, y2) for each shape."""
    boxes, logits = decode_grids(grids)
    image, class_id, truth = objects[:, 0].long(), objects[:, 1].long(), objects[:, 2:]
    # Zero logits decode to the anchors. Every anchor near the best one learns the shape: with a single
    # owner, a shape between two cells would get half a score from each and miss the threshold.
    anchors, _ = decode_grids(tuple(torch.zeros_like(grid[:1]) for grid in grids))
    fit = box_iou(anchors, truth[:, None])
    shape, slot = (fit >= 0.8 * fit.amax(1, keepdim=True)).nonzero(as_tuple=True)
    owners = image[shape], slot

    present = torch.zeros_like(logits[..., 0])
    present[owners] = 1
    # As in YOLOv3, a good box from another anchor is not punished: suppression removes it.
    good = (box_iou(boxes.detach()[image], truth[:, None]) > 0.6).float()
    ignored = torch.zeros_like(present).index_add_(0, image, good) > 0
    weight = torch.maximum(present, (~ignored).float())

    bce = functional.binary_cross_entropy_with_logits
    classes = functional.one_hot(class_id[shape], len(SHAPES)).float()
    objectness_loss = bce(logits[..., 0], present, weight, reduction="sum")
    class_loss = bce(logits[owners][:, 1:], classes, reduction="sum")
    box_loss = (1 - box_iou(boxes[owners], truth[shape])).sum()
    return (objectness_loss + class_loss + 5 * box_loss) / len(slot)
