"""Every way of quantizing in PyTorch reaches a bundle that is wholly INT8."""

import copy

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

from engine_builder.export import export_model
from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt.errors import InputError
from quantrt.options import EngineChoice
from tests.engine_builder.export import quantizing as routes
from tests.engine_builder.export.pytorch import quiet
from tests.engine_builder.export.quantizing import nn, quantization, quantized, torch

pytestmark = quiet
ROUTES = [
    routes.eager,
    routes.fx,
    routes.fx_reference,
    routes.qat_fused,
    routes.qat_plain,
    routes.qat_fx,
    routes.pt2e,
]


def int8_share(model, out):
    bundle = build_bundle(BuildOptions(model=model, out=out, engine=EngineChoice.NONE)).bundle
    return bundle.manifest.coverage.int8_multiply_add_share


@pytest.mark.parametrize("layer", ["linear_relu", "conv_bn_relu6"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_exports_with_its_scales(route, layer, tmp_path):
    model, example = quantized(layer, route)
    exported = export_model(model, tmp_path / "m.onnx", example=example)
    assert exported.quantized and exported.sqnr_db > 30
    assert exported.exporter == ("dynamo" if route is routes.pt2e else "torchscript")
    assert int8_share(exported.model, tmp_path / "bundle") == 1  # With no data, so from PyTorch's scales.


def test_the_quantized_relu6_module_exports_and_clamps(tmp_path):
    model = nn.Sequential(
        torch.ao.nn.quantized.Quantize(0.1, 100, torch.quint8),
        torch.ao.nn.quantized.ReLU6(),
        torch.ao.nn.quantized.DeQuantize(),
    )
    exported = export_model(model, tmp_path / "m.onnx", example=torch.linspace(-9, 12, 64)[None])
    assert exported.sqnr_db > 100


def test_training_ranges_reach_the_file_and_the_callers_model_is_left_alone(tmp_path):
    model, example = quantized("conv2d", routes.qat_fused)
    before = copy.deepcopy(model.state_dict())
    export_model(model, tmp_path / "m.onnx", example=100 * example)
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    constants = {
        node.output[0]: to_array(node.attribute[0].t) for node in nodes if node.op_type == "Constant"
    }
    first = next(node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] == "input")
    assert constants[first.input[1]] == pytest.approx(model.quant.activation_post_process.scale.item())
    assert model.training and all(
        torch.equal(before[key], value) for key, value in model.state_dict().items()
    )


@pytest.mark.parametrize("limits", [(-127, 127), (-8, 7)])
def test_narrow_ranges_are_kept(limits, tmp_path):
    torch.manual_seed(0)
    narrow = {"quant_min": limits[0], "quant_max": limits[1], "dtype": torch.qint8}
    model = quantization.QuantWrapper(nn.Conv2d(3, 8, 3)).train()
    model.qconfig = quantization.QConfig(
        activation=quantization.FakeQuantize.with_args(qscheme=torch.per_tensor_symmetric, **narrow),
        weight=quantization.default_per_channel_weight_fake_quant.with_args(**narrow),
    )
    example = torch.rand(1, 3, 8, 8)
    model = routes.observe(quantization.prepare_qat(model), example)
    assert export_model(model, tmp_path / "m.onnx", example=3 * example).sqnr_db > 20
    assert int8_share(tmp_path / "m.onnx", tmp_path / "bundle") == 1


def test_a_quantized_model_comes_back_from_torchscript_and_from_a_checkpoint(tmp_path):
    model, example = quantized("conv_bn_relu6", routes.eager)
    torch.jit.trace(model, example).save(tmp_path / "traced.pt")
    assert export_model(tmp_path / "traced.pt", tmp_path / "a.onnx", example=example).quantized

    torch.save(model.state_dict(), tmp_path / "state.pth")
    other = routes.eager(routes.LAYERS["conv_bn_relu6"][0](), example)
    export_model(other, tmp_path / "b.onnx", example=example, weights=tmp_path / "state.pth")
    export_model(model, tmp_path / "c.onnx", example=example)
    assert np.array_equal(*(np.fromfile(tmp_path / name, np.uint8) for name in ("b.onnx", "c.onnx")))


def test_unfinished_quantization_is_refused(tmp_path):
    with pytest.raises(InputError, match="not converted"):
        export_model(quantized("conv2d", routes.prepared_fx)[0], tmp_path / "m.onnx", size_hw=(16, 16))
    with pytest.raises(InputError, match="has seen no data"):
        export_model(routes.untrained_qat(nn.Conv2d(3, 8, 3)), tmp_path / "m.onnx", size_hw=(16, 16))
    assert not list(tmp_path.iterdir())
