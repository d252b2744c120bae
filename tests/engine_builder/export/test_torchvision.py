"""torchvision's models, and our decoding against torchvision's own."""

import numpy as np
import pytest

from engine_builder.export import export_model
from quantrt.errors import InputError
from quantrt.runtime.cpu import cpu_session
from quantrt.spec.file import read_spec
from quantrt.vision.preprocess import preprocess
from tests.engine_builder.export.pytorch import needs

torch, torchvision = needs("torch"), needs("torchvision")
detection = torchvision.models.detection


def small_backbone(channels=8):
    layers = [torch.nn.Conv2d(3, channels, 5, stride=8, padding=2), torch.nn.ReLU()]
    backbone = torch.nn.Sequential(*layers)
    backbone.out_channels = channels
    return backbone


def lively(model, size_hw):
    """Fresh weights give every anchor one score, and then any order is right."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    pixels = model.transform(list(torch.rand(4, 3, *size_hw)))[0].tensors
    with torch.no_grad():
        features = list(model.train().backbone(pixels).values())
        for name, values in model.head(features).items():
            head = model.head.classification_head if name == "cls_logits" else model.head.regression_head
            last = [
                part[-1] if isinstance(part, torch.nn.Sequential) else part
                for part in getattr(head, "module_list", [])
            ]
            for layer in last or [getattr(head, "cls_logits", None) or head.bbox_reg]:
                layer.weight *= (1.5 if name == "cls_logits" else 0.5) / values.std()
    return model.eval()


def ssdlite():
    return lively(detection.ssdlite320_mobilenet_v3_large(num_classes=5, weights_backbone=None), (320, 320))


def ssd300():
    return lively(detection.ssd300_vgg16(num_classes=5, weights_backbone=None), (300, 300))


class Pyramid(torch.nn.Module):
    def __init__(self, out_channels):
        super().__init__()
        self.stem, self.out_channels = small_backbone(), out_channels

    def forward(self, pixels):
        fine = self.stem(pixels)
        return {"0": fine, "1": torch.nn.functional.max_pool2d(fine, 3, 2, 1)}


def narrow_ssd():
    """With ssd300's kind of anchors: steps that the grid does not imply."""
    anchors = detection.anchor_utils.DefaultBoxGenerator(
        [[2], [2, 3]], scales=[0.1, 0.4, 1.05], steps=[8, 16]
    )
    mean, std = [0.48, 0.46, 0.41], [1 / 255] * 3
    model = detection.ssd.SSD(Pyramid([8, 8]), anchors, (150, 100), 5, mean, std, topk_candidates=60)
    return lively(model, (100, 150))


def retinanet():
    anchors = detection.anchor_utils.AnchorGenerator(((16, 20, 25), (32, 40, 50)), ((0.5, 1.0, 2.0),) * 2)
    sizes = {"min_size": 96, "max_size": 160, "topk_candidates": 150}
    return lively(detection.RetinaNet(Pyramid(8), 5, anchor_generator=anchors, **sizes), (96, 160))


def retinanet_resnet50():
    return lively(
        detection.retinanet_resnet50_fpn(num_classes=5, weights_backbone=None, min_size=256, max_size=384),
        (256, 384),
    )


@pytest.mark.parametrize(
    ("make", "size_hw"),
    [
        (narrow_ssd, (100, 150)),
        (ssdlite, (320, 320)),
        (retinanet, (96, 160)),
        pytest.param(ssd300, (300, 300), marks=pytest.mark.large),
        pytest.param(retinanet_resnet50, (256, 384), marks=pytest.mark.large),
    ],
)
def test_the_file_and_its_spec_find_what_torchvision_finds(make, size_hw, tmp_path):
    torch.manual_seed(0)
    model = make()
    exported = export_model(model, tmp_path / "m.onnx", size_hw=size_hw)
    spec, rgb = (
        read_spec(exported.spec).spec,
        np.random.default_rng(0).integers(0, 256, (*size_hw, 3), np.uint8),
    )
    pixels, framing = preprocess(rgb, spec.preprocess.fitted_to(exported.inputs[0], None), "float32")
    decoder = spec.decoder.model_copy(update={"score_threshold": model.score_thresh})

    found = decoder.decode(cpu_session(exported.model).run(None, {"input": pixels}), framing)

    with torch.no_grad():
        (wanted,) = model([torch.from_numpy(rgb).permute(2, 0, 1) / 255])
    boxes, scores, labels = (wanted[key].numpy() for key in ("boxes", "scores", "labels"))
    # torchvision keeps boxes that clipping has left with no area.
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    assert (
        kept.sum() > 40 and len(found) >= kept.sum() and (len(found) == len(kept) or len(found) == kept.sum())
    )
    np.testing.assert_allclose(found.scores[: kept.sum()], scores[kept], atol=1e-4)
    for box, label in zip(boxes[kept], labels[kept], strict=True):  # Near ties may swap places.
        assert np.abs(found.boxes_xyxy[found.class_ids == label] - box).max(axis=1).min() < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "lraspp_mobilenet_v3_large",
        "deeplabv3_mobilenet_v3_large",
        pytest.param("fcn_resnet50", marks=pytest.mark.large),
    ],
)
def test_a_segmenter_takes_its_checkpoint_and_leaves_the_auxiliary_head(name, tmp_path):
    options = {} if name.startswith("lraspp") else {"aux_loss": True}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "w.pth")
    source, common = f"torchvision:{name}", {"weights": tmp_path / "w.pth", "size_hw": (64, 96)}

    exported = export_model(source, tmp_path / "m.onnx", num_classes=3, labels=["a", "b", "c"], **common)

    assert [(each.name, each.shape) for each in exported.outputs] == [("out", (1, 3, 64, 96))]
    spec = read_spec(exported.spec).spec
    assert (spec.task, spec.labels) == ("segmentation", ["a", "b", "c"])
    with pytest.raises(InputError, match=r"size mismatch(.|\n)*--num-classes"):
        export_model(source, tmp_path / "n.onnx", **common)


def test_a_classifier_has_its_labels_and_says_that_its_weights_are_random(tmp_path):
    exported = export_model("torchvision:squeezenet1_1", tmp_path / "m.onnx")
    spec = read_spec(exported.spec).spec
    assert (spec.task, spec.labels[1], exported.inputs[0].shape) == (
        "classification",
        "goldfish",
        (1, 3, 224, 224),
    )
    assert len(exported.notes) == 1 and "random" in exported.notes[0]
    assert (spec.preprocess.resize, spec.preprocess.crop_fraction) == ("center_crop", 224 / 256)


def test_retinanet_is_padded_as_torchvision_pads_it(tmp_path):
    model = retinanet()
    exported = export_model(model, tmp_path / "m.onnx", size_hw=(96, 160))
    settings = read_spec(exported.spec).spec.preprocess.fitted_to(exported.inputs[0], None)
    rgb = np.random.default_rng(0).integers(0, 256, (96, 130, 3), np.uint8)
    wanted = model.transform([torch.from_numpy(rgb).permute(2, 0, 1) / 255])[0].tensors
    np.testing.assert_allclose(preprocess(rgb, settings, "float32")[0], wanted, atol=0.01)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "Did you mean 'resnet18'"),
        ("resnet18", {"weights": "best.pth"}, "not a file.*IMAGENET1K_V1"),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {}, "no decoder for torchvision's FasterRCNN"),
    ],
)
def test_what_cannot_work_is_refused(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(f"torchvision:{name}", tmp_path / "m.onnx", **options)
