"""Read the precision of each layer of a built engine.

A Q/DQ model builds without a warning even when TensorRT runs all of it in float, so the engine is asked.
Input types alone cannot tell a fast engine from a slow one: float outputs and Q/DQ reformats can.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from quantrt.runtime.tensorrt.engines import Layer

_WEIGHTED = re.compile(r"conv(?!er)|correlation|gemm|matrixmultiply|fullyconnected", re.IGNORECASE)
_RTX_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: .*?Datatype: (\w+)", re.MULTILINE)
# RTX names a fused kernel for its steps: __myl_CorrSilu. __myl_CastMulFc reads INT8 and multiplies in float.
# TensorRT 10 does the same for a MatMul with its activation.
_FUSIONS = ("runtime_fusion", "fusion")
# Both matrix products of an attention block and its Softmax, as one generated kernel.
_ATTENTION = re.compile(r"_gemm_mha")
_CAST_FIRST = re.compile(r"^__myl_\w*Cast\w*(?:Corr|Fc)")
_TYPE = re.compile(r"\b(U?Int\d+|FP\d+|BF16|Half|Float|Bool)\b", re.IGNORECASE)
_GPU_LAYER = re.compile(r"\[GpuLayer\] (?:[A-Z_]+: )?(.+)")


def is_weighted(layer: Layer) -> bool:
    """Return whether the layer is a convolution or a matrix multiplication, alone or in a fused kernel."""
    return layer.kind in _FUSIONS or is_attention(layer) or _WEIGHTED.search(layer.kind) is not None


def is_attention(layer: Layer) -> bool:
    return layer.kind == "kgen" and _ATTENTION.search(layer.name) is not None


def writing_float(layers: Sequence[Layer]) -> list[Layer]:
    """Return the INT8 layers whose output is float: twice or four times the bytes, and often a reformat."""
    in_int8 = [layer for layer in layers if is_weighted(layer) and layer.precision == "int8"]
    return [layer for layer in in_int8 if layer.output_precision in ("fp16", "bf16", "fp32")]


def layers_by_rtx_log(log: str) -> list[Layer]:
    """Parse the `Layers:` block of the verbose log. TensorRT-RTX cannot load an engine without a GPU."""
    return [
        Layer(name=name, kind=kind, precision=_precision("Float" if _is_cast(name, datatype) else datatype))
        for name, kind, datatype in _RTX_LAYER.findall(log)
    ]


def _is_cast(name: str, datatype: str) -> bool:
    return datatype == "Int8" and _CAST_FIRST.match(name) is not None


def layers_by_inspector(engine_json: str) -> list[Layer]:
    """Parse the engine inspector's report. An unreadable report gives no layers rather than an error."""
    try:
        # Node names are copied into the report with their control characters.
        layers = json.loads(engine_json, strict=False)["Layers"]
    except (ValueError, KeyError):
        return []
    # Without DETAILED verbosity a layer is only its name.
    return [_inspected(one) for one in layers if isinstance(one, dict)]


def _inspected(layer: dict[str, Any]) -> Layer:
    name, kind, reads = layer.get("Name", ""), layer.get("LayerType", ""), _datatype(layer, "Inputs")
    if reads.startswith("N/A"):  # "N/A due to dynamic shapes"
        reads = (layer.get("Weights") or layer.get("ConvWeights") or {}).get("Type", "")
    return Layer(
        name=name,
        kind=kind,
        precision=_precision("Float" if _is_cast(name, reads) else reads),
        output_precision=_precision(_datatype(layer, "Outputs")),
        is_qdq=kind == "Reformat" and layer.get("Origin") == "QDQ",
    )


def _datatype(layer: dict[str, Any], side: str) -> str:
    """TensorRT 11 has a key for the type. Before, it is one word in a phrase about the format."""
    first = (layer.get(side) or [{}])[0]
    return str(first.get("Format/Datatype") or first.get("Datatype") or "N/A")


def _precision(datatype: str) -> str:
    found = _TYPE.search(datatype)
    name = found.group().lower() if found else "unknown"
    return {"half": "fp16", "float": "fp32"}.get(name, name)


def gpu_layers(log: str) -> list[str]:
    """Return the layers that the log lists under 'Layers Running on GPU'."""
    return list(dict.fromkeys(name.strip() for name in _GPU_LAYER.findall(log)))
