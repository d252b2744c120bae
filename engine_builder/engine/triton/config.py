"""`config.pbtxt`: Triton's ModelConfig message, in protobuf's text form."""

from google.protobuf.text_encoding import CEscape

from engine_builder.engine.triton.models import TritonModel
from quantrt.errors import InputError
from quantrt.options import Precision
from quantrt.tensors import TensorSpec

_TYPES = {"bool": "BOOL"} | {f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)}
_TYPES |= {f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}

# Without it, ONNX Runtime's CUDA provider would compute the Q/DQ layers in float.
# `precision_mode` sets one builder flag, and the backend has no parameter for a second.
_ON_TENSORRT = """\
optimization {{{graph}
  execution_accelerators {{
    gpu_execution_accelerator {{
      name: "tensorrt"
      parameters {{ key: "precision_mode" value: "{precision}" }}
    }}
  }}
}}"""
# Level 2 turns off ONNX Runtime's rewrites, so that the Q/DQ nodes stay where the gate checked them.
_NO_REWRITES = "\n  graph { level: 2 }"


def config_text(model: TritonModel, class_labels: str | None) -> str:
    """Return the text of `config.pbtxt`. `class_labels` is the label file of the first output.

    The config has no model name, so the folder can be renamed.
    """
    blocks = [f'backend: "{model.backend}"', f"max_batch_size: {model.max_batch}"]
    blocks += [_tensor("input", one, model.max_batch, None) for one in model.inputs]
    blocks += [
        _tensor("output", one, model.max_batch, None if index else class_labels)
        for index, one in enumerate(model.outputs)
    ]
    if model.max_batch:
        blocks.append("dynamic_batching {}")
    if model.backend == "onnxruntime":
        graph = _NO_REWRITES if model.precision is Precision.INT8 else ""
        blocks.append(_ON_TENSORRT.format(graph=graph, precision=model.precision.upper()))
    if model.dla_core is not None:
        device = f"secondary_devices {{ kind: KIND_NVDLA device_id: {model.dla_core} }}"
        blocks.append(f"instance_group {{ kind: KIND_GPU {device} }}")
    return "\n".join(blocks) + "\n"


def _tensor(side: str, tensor: TensorSpec, max_batch: int, labels: str | None) -> str:
    if tensor.dtype not in _TYPES:
        raise InputError(
            f"The {side} {tensor} has a type that is not written for Triton. Cast it to float32."
        )
    dims = list(tensor.shape[1:] if max_batch else tensor.shape)
    lines = [
        f'name: "{CEscape(tensor.name.encode(), as_utf8=False)}"',
        f"data_type: TYPE_{_TYPES[tensor.dtype]}",
        f"dims: {dims or [1]}",  # Triton takes no empty dims.
    ]
    if max_batch and not dims:
        lines.append("reshape { shape: [] }")
    if labels:
        lines.append(f'label_filename: "{labels}"')
    return "\n  ".join([f"{side} {{", *lines]) + "\n}"
