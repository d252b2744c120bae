"""Read the precision of each layer of a built engine.

A Q/DQ model builds without a warning even when TensorRT runs all of it in float, so the engine is asked.
"""

import json
import re
from typing import Any

from quantrt.runtime.tensorrt.engines import Layer

_WEIGHTED = re.compile(r"conv(?!er)|correlation|gemm|matrixmultiply|fullyconnected", re.IGNORECASE)
_RTX_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: .*?Datatype: (\w+)", re.MULTILINE)
# RTX names a fused kernel for its steps: __myl_CorrSilu. __myl_CastMulFc reads INT8 and multiplies in float.
_RTX_FUSION = "runtime_fusion"
_CAST_FIRST = re.compile(r"^__myl_\w*Cast\w*(?:Corr|Fc)")
_TYPE = re.compile(r"\b(U?Int\d+|FP\d+|BF16|Half|Float|Bool)\b", re.IGNORECASE)
_GPU_LAYER = re.compile(r"\[GpuLayer\] (?:[A-Z_]+: )?(.+)")


def is_weighted(layer: Layer) -> bool:
    """Return whether the layer is a convolution or a matrix multiplication."""
    return layer.kind == _RTX_FUSION or _WEIGHTED.search(layer.kind) is not None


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
    return [
        Layer(name=one.get("Name", ""), kind=one.get("LayerType", ""), precision=_precision(_datatype(one)))
        for one in layers
        if isinstance(one, dict)
    ]


def _datatype(layer: dict[str, Any]) -> str:
    first = (layer.get("Inputs") or [{}])[0]
    datatype = first.get("Format/Datatype") or first.get("Datatype") or "N/A"
    if datatype.startswith("N/A"):  # "N/A due to dynamic shapes"
        datatype = layer.get("Weights", {}).get("Type", "")
    return str(datatype)


def _precision(datatype: str) -> str:
    found = _TYPE.search(datatype)
    name = found.group().lower() if found else "unknown"
    return {"half": "fp16", "float": "fp32"}.get(name, name)


def gpu_layers(log: str) -> list[str]:
    """Return the layers that the log lists under 'Layers Running on GPU'."""
    return list(dict.fromkeys(name.strip() for name in _GPU_LAYER.findall(log)))
