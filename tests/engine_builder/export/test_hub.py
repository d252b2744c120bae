"""Small models of Transformers, saved as folders, and our decoding against the library's own."""

import json

import numpy as np
import pytest

from engine_builder.export import export_model
from quantrt.errors import InputError
from quantrt.runtime.cpu import cpu_session
from quantrt.spec.file import read_spec
from quantrt.vision.preprocess import preprocess
from tests.engine_builder.export.pytorch import needs

torch, transformers = needs("torch"), needs("transformers")
LABELS = {"id2label": {0: "cat", 1: 'a "dog"', 2: "œuf"}}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SIZE = {"size": {"height": 64, "width": 96}}
SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 20,
}


def detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, init_std=0.2, **SMALL, **LABELS)
    return transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor(**SIZE)


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    widths = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = transformers.RTDetrConfig(
        backbone_config=backbone, initializer_range=0.1, **widths, **SMALL, **LABELS
    )
    return transformers.RTDetrForObjectDetection(config), transformers.RTDetrImageProcessor(**SIZE)


def deimv2():
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    widths = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    sizes = {**SMALL, **widths, "decoder_layers": 2}
    config = transformers.Deimv2Config(backbone_config=backbone, initializer_range=0.1, **sizes, **LABELS)
    return transformers.Deimv2ForObjectDetection(config), transformers.RTDetrImageProcessor(**SIZE)


VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}
WINDOWED = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "num_queries": 20, "group_detr": 1}
SQUARE = {"size": {"height": 64, "width": 64}}


def rf_detr():
    backbone = transformers.RfDetrDinov2Config(**VIT, num_windows=2, out_indices=[1, 2])
    config = transformers.RfDetrConfig(backbone_config=backbone, c2f_num_blocks=1, **WINDOWED, **LABELS)
    return lively(transformers.RfDetrForObjectDetection(config)), transformers.RfDetrImageProcessor(**SQUARE)


def lw_detr():
    backbone = transformers.LwDetrViTConfig(
        **VIT, num_windows=4, window_block_indices=[0], out_indices=[1, 2]
    )
    config = transformers.LwDetrConfig(
        backbone_config=backbone, projector_scale_factors=[1.0], c2f_num_blocks=1, **WINDOWED, **LABELS
    )
    model = lively(transformers.LwDetrForObjectDetection(config))
    return model, transformers.DeformableDetrImageProcessor(**SQUARE)


def lively(model):
    """Fresh weights give every query nearly one score."""
    for name, parameter in model.named_parameters():
        if "bbox" in name or "reference_point" in name:  # Random ones give boxes with no area.
            continue
        if parameter.dim() > 1:
            torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
        elif parameter.abs().max() > 2:
            torch.nn.init.zeros_(parameter)
    return model


def segformer():
    config = transformers.SegformerConfig(
        hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8, initializer_range=0.3, **LABELS
    )
    return transformers.SegformerForSemanticSegmentation(config), transformers.SegformerImageProcessor(**SIZE)


def both_sides(make, folder):
    torch.manual_seed(0)
    model, processor = make()
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    exported = export_model(folder / "model", folder / "m.onnx")
    spec, rgb = (
        read_spec(exported.spec).spec,
        np.random.default_rng(0).integers(0, 256, (*exported.inputs[0].shape[2:], 3), np.uint8),
    )
    assert spec.labels == list(LABELS["id2label"].values())
    pixels, framing = preprocess(rgb, spec.preprocess.fitted_to(exported.inputs[0], None), "float32")
    with torch.no_grad():
        theirs = model.eval()(**processor(images=rgb, return_tensors="pt"))
    return (
        spec.decoder,
        cpu_session(exported.model).run(None, {"pixel_values": pixels}),
        framing,
        processor,
        theirs,
    )


@pytest.mark.parametrize(
    "make", [detr, rt_detr, deimv2, lw_detr, pytest.param(rf_detr, marks=pytest.mark.large)]
)
def test_a_detector_finds_what_transformers_finds(make, tmp_path):
    decoder, outputs, framing, processor, theirs = both_sides(make, tmp_path)
    options = {"top_k": 20} if make is lw_detr else {}  # Its processor is another family's, and keeps 100.
    (wanted,) = processor.post_process_object_detection(theirs, 0.01, [(270, 500)], **options)

    found = decoder.model_copy(update={"score_threshold": 0.01}).decode(outputs, framing.for_size((270, 500)))

    assert len(found) == len(wanted["scores"]) == 20
    np.testing.assert_allclose(found.scores, np.sort(wanted["scores"].numpy())[::-1], atol=1e-4)
    for box, label in zip(
        wanted["boxes"].numpy().clip(0, [500, 270] * 2), wanted["labels"].tolist(), strict=True
    ):
        assert np.abs(found.boxes_xyxy[found.class_ids == label] - box).max(axis=1).min() < 0.05


def test_logits_at_a_quarter_size_give_the_labels_of_transformers(tmp_path):
    decoder, outputs, framing, processor, theirs = both_sides(segformer, tmp_path)
    (wanted,) = processor.post_process_semantic_segmentation(theirs, [(64, 96)])
    assert outputs[0].shape == (1, 3, 16, 24) and len(wanted.unique()) > 1
    assert np.mean(decoder.decode(outputs, framing).label_map == wanted.numpy()) > 0.999


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "remote code are not run"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel, not a classifier"),
    ],
)
def test_a_model_with_its_own_code_or_another_task_is_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match=message):
        export_model(tmp_path, tmp_path / "m.onnx")
    assert not (tmp_path / "ran").exists()
