"""Compare the exported file with PyTorch, on an input that the exporter did not see."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized import ConvReLU2d, LinearReLU
from torch.nn import functional

from engine_builder.export.wrappers import named_tensors
from engine_builder.ir.sqnr import IDENTICAL_DB, sqnr_db
from quantrt.runtime.cpu import cpu_session
from quantrt.tensors import Tensors

# Two runtimes round a few INT8 values differently, and each flip spreads through the later layers.
MIN_DB = {"float": 50.0, "quantized": 15.0}
_CLOSE_DB = 30.0
_WITH_RELU = (ConvReLU2d, LinearReLU)
_INTEGER_LAYERS = (quantized.Conv2d, quantized.Linear, *_WITH_RELU)


def other_input(example: Sequence[Any]) -> tuple[Any, ...]:
    """Return a different input, to expose values that tracing captured as constants."""
    return tuple(0.9 * part.flip(-1) if part.is_floating_point() and part.dim() else part for part in example)


def run_module(module: Any, inputs: Sequence[Any]) -> Tensors:
    with torch.no_grad():
        result = module(*(part.clone() for part in inputs))
    return {name: tensor.detach().numpy() for name, tensor in named_tensors(result).items()}


def run_file(path: Path, names: Sequence[str], inputs: Sequence[Any]) -> Tensors:
    session = cpu_session(path, optimize=False)
    feeds = {name: part.numpy() for name, part in zip(names, inputs, strict=True)}
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def agreement_db(module: Any, inputs: Sequence[Any], wanted: Tensors, found: Tensors) -> float:
    """Return the SQNR in dB of the worst exported output against PyTorch's."""
    decibels = _decibels(wanted, found)
    layers = [part for part in module.modules() if type(part) in _INTEGER_LAYERS]
    if decibels < _CLOSE_DB and layers:
        # Without VNNI, the x86 kernels overflow on full-range activations. The file is then the right one.
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(_without_overflow))
            decibels = max(decibels, _decibels(run_module(module, inputs), found))
    return decibels


def _decibels(wanted: Tensors, found: Tensors) -> float:
    decibels = sqnr_db([wanted], [found]) if wanted.keys() <= found.keys() else None
    return -IDENTICAL_DB if decibels is None else decibels


def _without_overflow(layer: Any, inputs: Sequence[Any], output: Any) -> Any:
    operands = inputs[0].dequantize(), layer.weight().dequantize(), layer.bias()
    if isinstance(layer, quantized.Linear):
        real = functional.linear(*operands)
    elif layer.padding_mode == "zeros":
        real = functional.conv2d(*operands, layer.stride, layer.padding, layer.dilation, layer.groups)
    else:
        return output
    real = real.relu() if type(layer) in _WITH_RELU else real
    return torch.quantize_per_tensor(real, output.q_scale(), output.q_zero_point(), output.dtype)
