"""Quantize a model with another tool: `accuracy_others.py TOOL MODEL.onnx INPUTS.npy OUT.onnx`.

accuracy.py runs this, in ModelOpt's own Python too, so it imports nothing from quantrt.
"""

import os
import shutil
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

_ORT_METHODS = {"ort-minmax": "MinMax", "ort-percentile": "Percentile", "ort-entropy": "Entropy"}
_STRIDE = 8


class Rows:
    """ONNX Runtime's calibration reader."""

    def __init__(self, name: str, inputs: np.ndarray) -> None:
        self._name, self._inputs, self._left = name, inputs, iter(inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._inputs[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({self._name: np.array(row[None])} for row in self._left), None)


def quantize_with_ort(tool: str, copy: Path, inputs: np.ndarray, out: Path) -> None:
    """Symmetric INT8 with per-channel weights and float biases: the form that TensorRT takes."""
    from onnxruntime import quantization

    model = onnx.load(copy)
    if next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < 13:
        onnx.save(onnx.version_converter.convert_version(model, 13), copy)  # For per-channel Q/DQ.
    quantization.quant_pre_process(copy, copy, skip_symbolic_shape=True)
    quantization.quantize_static(
        copy,
        out,
        Rows(model.graph.input[0].name, inputs),
        per_channel=True,
        activation_type=quantization.QuantType.QInt8,
        calibrate_method=quantization.CalibrationMethod[_ORT_METHODS[tool]],
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            # Otherwise it holds all images' activations at once. Must divide the image count.
            "CalibStridedMinMax": max(n for n in range(1, _STRIDE + 1) if len(inputs) % n == 0),
        },
    )


def quantize_with_modelopt(copy: Path, inputs: np.ndarray, out: Path) -> None:
    from modelopt.onnx.quantization import quantize

    quantize(
        str(copy),
        output_path=str(out),
        calibration_data=np.array(inputs),
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
    )


def stop_spinning() -> None:
    """Turn off thread spinning, as quantrt does, so that idle threads do not count as CPU time."""
    create = onnxruntime.InferenceSession.__init__

    def create_calm(session, model, sess_options=None, *others, **named):
        options = sess_options or onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        create(session, model, options, *others, **named)

    onnxruntime.InferenceSession.__init__ = create_calm


def main(tool: str, model: str, inputs_file: str, out_file: str) -> None:
    stop_spinning()
    out, inputs = Path(out_file), np.load(inputs_file, mmap_mode="r")
    copy = shutil.copyfile(model, out.with_name("source.onnx"))  # Both tools rewrite their input.
    if tool == "modelopt":
        quantize_with_modelopt(copy, inputs, out)
    else:
        quantize_with_ort(tool, copy, inputs, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
