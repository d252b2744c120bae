"""Founding reports 2, 3 and 5, from PyTorch to an engine. Their full sizes are in test_full_size.py."""

import onnx
import pytest

from engine_builder.export import export_model
from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt import load
from quantrt.options import Effort, EngineChoice
from tests.doubles.machines import require_rtx
from tests.engine_builder.export import quantizing
from tests.engine_builder.export.pytorch import quiet
from tests.engine_builder.export.quantizing import nn, quantization, torch
from tests.engine_builder.export.test_torchvision import narrow_ssd
from tests.graphs import checked, run, sqnr

pytestmark = quiet


def engine_of(exported, **options):
    require_rtx()
    out = exported.model.with_suffix("")
    result = build_bundle(BuildOptions(model=exported.model, out=out, engine=EngineChoice.RTX, **options))
    assert result.bundle.manifest.coverage.int8_multiply_add_share > 0.85
    assert result.engine.int8_kernels > 0.7 * result.engine.kernels > 0
    return result.bundle


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.block, self.pool = nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.AdaptiveAvgPool2d(1)
        self.add, self.join = (torch.ao.nn.quantized.FloatFunctional() for _ in range(2))
        self.head = nn.Conv2d(32, 10, 1)
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()

    def forward(self, pixels):
        x = self.stem(self.quant(pixels))
        x = self.add.add_relu(x, self.block(x))
        x = self.join.cat([x, nn.functional.interpolate(self.pool(x), x.shape[2:], mode="bilinear")], dim=1)
        logits = nn.functional.interpolate(self.dequant(self.head(x)), pixels.shape[2:], mode="bilinear")
        return {"out": logits, "aux": 2 * logits}


def test_2_an_fbgemm_segmenter_runs_in_int8(scene_folder, tmp_path):
    torch.manual_seed(0)
    model = quantization.fuse_modules(Segmenter().eval(), ["stem.0", "stem.1", "stem.2"])
    model.qconfig = quantization.get_default_qconfig("fbgemm")
    model, pixels = quantization.prepare(model), torch.randn(1, 3, 48, 64)
    model(pixels)
    model = quantization.convert(model)

    bundle = engine_of(export_model(model, tmp_path / "m.onnx", size_hw=(48, 64), preset="deeplab"))

    found = run(checked(onnx.load(bundle.model_path)), {"input": pixels.numpy()})
    assert sqnr(model(pixels)["out"].numpy().ravel(), found) > 20
    with load(bundle.path, backend="onnxruntime") as loaded:
        assert loaded.predict(scene_folder / "00.jpg").to_dict()["segments"]


def test_2_outputs_that_are_all_zero_in_pytorch_are_pointed_out(tmp_path):
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    nn.init.constant_(layers[0].bias, -9)
    pixels = torch.rand(1, 3, 8, 8)
    (note,) = export_model(quantizing.eager(layers, pixels), tmp_path / "m.onnx", example=pixels).notes
    assert "every value of 'output' is 0" in note and "residual add" in note


@pytest.mark.parametrize("layer", ["linear", "linear_relu", "conv2d"])
def test_3_bare_fx_layers_export(layer, tmp_path):
    model, example = quantizing.quantized(layer, quantizing.fx)
    torch.manual_seed(0)
    original = quantizing.LAYERS[layer][0]()

    bundle = engine_of(export_model(model, tmp_path / "m.onnx", example=example))

    example = 0.5 * example + 0.25
    found = run(checked(onnx.load(bundle.model_path)), {"input": example.numpy()})
    assert sqnr(original(example).detach().numpy().ravel(), found) > 28


def test_5_an_ssd_is_quantized_with_no_tracing_by_fx(scene_folder, tmp_path):
    torch.manual_seed(0)
    detector = narrow_ssd()
    with pytest.raises(torch.fx.proxy.TraceError, match="Proxy object cannot be iterated"):
        torch.fx.symbolic_trace(detector)
    exported = export_model(detector, tmp_path / "m.onnx")

    bundle = engine_of(exported, calib=scene_folder, effort=Effort.FAST, gate=False)

    with load(bundle.path, backend="onnxruntime") as model:
        assert len(model.predict(scene_folder / "00.jpg").result)
