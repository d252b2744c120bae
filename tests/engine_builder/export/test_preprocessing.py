"""The exported [preprocess] table against each framework's own transform."""

import numpy as np
import pytest
from PIL import Image

from engine_builder.export import export_model
from quantrt.errors import InputError
from quantrt.runtime.cpu import cpu_session
from quantrt.spec.file import read_spec
from quantrt.vision.preprocess import Preprocess, preprocess
from tests.engine_builder.export.pytorch import needs

torch, transformers, timm = needs("torch"), needs("transformers"), needs("timm")
from engine_builder.export.preprocessing import read_processor  # noqa: E402
from engine_builder.export.timm_models import read_timm_transform  # noqa: E402

RGB = np.random.default_rng(1).integers(0, 256, (107, 163, 3), np.uint8)
SMALL = {"height": 32, "width": 32}


def levels_apart(steps, wanted):
    settings = Preprocess(**steps.table, layout="NCHW", height=steps.size_hw[0], width=steps.size_hw[1])
    return np.abs(preprocess(RGB, settings, "float32")[0][0] - wanted.numpy()).max() * settings.std[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": 32, "crop_pct": 0.8}),
        ("PoolFormer", {"size": 32, "crop_size": SMALL}),
        ("Levit", {"size": 32, "crop_size": SMALL}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SMALL}),
        ("MobileViT", {"size": 40, "crop_size": SMALL}),
        ("ViT", {"size": SMALL, "resample": 1, "do_normalize": False}),
        ("EfficientNet", {"size": SMALL, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"size": SMALL, "include_top": False}),
        ("RfDetr", {"size": SMALL}),
    ],
)
def test_a_processor_of_transformers_is_reproduced(name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps = read_processor(processor, 3, may_crop=True)
    assert not steps.notes
    assert levels_apart(steps, processor(images=RGB, return_tensors="pt")["pixel_values"][0]) < 2.1


@pytest.mark.parametrize(("mode", "fraction"), [("center", 0.875), ("center", 1.0), ("squash", 0.9)])
def test_a_data_config_of_timm_is_reproduced(mode, fraction):
    config = {"input_size": (3, 32, 32), "interpolation": "bicubic", "crop_pct": fraction, "crop_mode": mode}
    steps = read_timm_transform({**config, "mean": (0.4, 0.5, 0.6), "std": (0.2,) * 3})
    transform = timm.data.create_transform(**config, mean=(0.4, 0.5, 0.6), std=(0.2,) * 3)
    assert not steps.notes and levels_apart(steps, transform(Image.fromarray(RGB))) < 1.1


@pytest.mark.parametrize(
    ("name", "settings", "may_crop", "note"),
    [
        ("Donut", {"size": SMALL}, True, "cannot express all"),
        ("MobileViT", {"size": 24, "crop_size": SMALL}, True, "cannot express all"),
        ("MobileNetV2", {"size": 40, "crop_size": SMALL}, False, "stretches it instead"),
    ],
)
def test_a_setting_that_a_spec_cannot_hold_is_reported(name, settings, may_crop, note):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps = read_processor(processor, 3, may_crop=may_crop)
    assert note in steps.notes[0]
    assert may_crop or steps.table["resize"] == "stretch"


def test_a_processor_that_gives_no_image_is_refused():
    with pytest.raises(InputError, match="not an image of 3 channels"):
        read_processor(transformers.Siglip2ImageProcessor(), 3, may_crop=True)


@pytest.mark.parametrize("source", ["name", "timm's folder"])
def test_a_timm_model_gives_timms_own_logits(source, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet").eval()
    if source == "name":
        torch.save(model.state_dict(), tmp_path / "w.pth")
        exported = export_model("timm:test_resnet", tmp_path / "m.onnx", weights=tmp_path / "w.pth")
    else:
        timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
        exported = export_model(tmp_path / "model", tmp_path / "m.onnx")
    spec = read_spec(exported.spec).spec
    pixels, _ = preprocess(RGB, spec.preprocess.fitted_to(exported.inputs[0], None), "float32")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.fromarray(RGB))[
        None
    ]

    (logits,) = cpu_session(exported.model).run(None, {exported.inputs[0].name: pixels})

    assert not exported.notes and spec.labels[0].startswith("tench")
    np.testing.assert_allclose(pixels, theirs, atol=0.02)
    np.testing.assert_allclose(logits, model(theirs).detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("resnet_18", {}, "Did you mean 'resnet18'"), ("resnet18", {"num_classes": 3}, "would be random")],
)
def test_a_timm_name_that_cannot_work_is_refused(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(f"timm:{name}", tmp_path / "m.onnx", **options)


@pytest.mark.parametrize("channels", [1, 4])
def test_grey_models_get_a_spec_and_those_of_four_channels_a_note(channels, tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_channels=channels, **sizes)
    )
    model.save_pretrained(tmp_path)
    colours = {"image_mean": [0.5] * channels, "image_std": [0.25] * channels}
    transformers.ViTImageProcessor(size=SMALL, **colours).save_pretrained(tmp_path)

    exported = export_model(tmp_path, tmp_path / "m.onnx")

    assert exported.inputs[0].shape == (1, channels, 32, 32)
    if channels == 1:
        settings = read_spec(exported.spec).spec.preprocess
        assert (settings.channel_order, settings.std[0], exported.notes) == ("GRAY", 63.75, [])
    else:
        assert exported.spec is None and "takes 4 channels" in exported.notes[0]
