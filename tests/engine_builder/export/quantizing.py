"""Each way in which PyTorch quantizes, as users write it."""

from tests.engine_builder.export.pytorch import needs

torch = needs("torch")
nn, quantization = torch.nn, torch.ao.quantization

LAYERS = {
    "linear": (lambda: nn.Linear(32, 64), (1, 32)),
    "linear_relu": (lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU()), (1, 32)),
    "conv2d": (lambda: nn.Conv2d(3, 16, 3), (1, 3, 16, 16)),
    "conv_bn_relu6": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU6(), nn.Conv2d(16, 8, 1)),
        (1, 3, 16, 16),
    ),
}
# Activations over the whole of 0 to 255, which the x86 kernels overflow on where the CPU has no VNNI.
FULL_RANGE = quantization.QConfig(
    activation=quantization.MinMaxObserver.with_args(dtype=torch.quint8),
    weight=quantization.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric),
)


def observe(model, example):
    for _ in range(4):
        model(torch.rand(example.shape))
    return model


def eager(model, example):
    model = quantization.QuantWrapper(model).eval()
    model.qconfig = quantization.get_default_qconfig("fbgemm")
    return quantization.convert(observe(quantization.prepare(model), example))


def prepared_fx(model, example):
    from torch.ao.quantization.quantize_fx import prepare_fx

    mapping = quantization.QConfigMapping().set_global(FULL_RANGE)
    return observe(prepare_fx(model.eval(), mapping, (example,)), example)


def fx(model, example):
    from torch.ao.quantization.quantize_fx import convert_fx

    return convert_fx(prepared_fx(model, example))


def fx_reference(model, example):
    from torch.ao.quantization.quantize_fx import convert_to_reference_fx

    return convert_to_reference_fx(prepared_fx(model, example))


def untrained_qat(model, version=1):
    model = quantization.QuantWrapper(model).train()
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    return quantization.prepare_qat(model)


def qat_fused(model, example):
    return observe(untrained_qat(model), example)


def qat_plain(model, example):
    return observe(untrained_qat(model, version=0), example)


def qat_fx(model, example):
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    mapping = quantization.get_default_qat_qconfig_mapping("qnnpack")
    return observe(prepare_qat_fx(model.train(), mapping, (example,)), example)


def pt2e(model, example):
    needs("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    graph = torch.export.export(model.eval(), (example,)).module()
    return convert_pt2e(observe(prepare_pt2e(graph, quantizer), example))


def quantized(layer, route):
    torch.manual_seed(0)
    make, shape = LAYERS[layer]
    model, example = make(), torch.rand(shape)
    return route(model, example), example
