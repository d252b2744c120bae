"""Enums for command-line choices. Free of heavy imports, so that `--help` is fast."""

from enum import Enum


class Choice(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class BackendChoice(Choice):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


class EngineChoice(Choice):
    AUTO = "auto"
    NONE = "none"
    TENSORRT = "tensorrt"
    RTX = "rtx"


class Precision(Choice):
    INT8 = "int8"
    FP16 = "fp16"
    FP32 = "fp32"


class Method(Choice):
    AUTO = "auto"
    MINMAX = "minmax"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    MSE = "mse"


class Effort(Choice):
    FAST = "fast"
    DEFAULT = "default"
    BEST = "best"


class Switch(Choice):
    ON = "on"
    OFF = "off"


class Form(Choice):
    """An engine's input: uint8 images, or the tensors of `model.onnx`."""

    IMAGES = "pictures"  # Engine records store this value, and engine keys are hashed from it.
    TENSORS = "tensors"
    PICTURES = IMAGES  # The released name.


class Calibrator(Choice):
    ENTROPY = "entropy"
    MINMAX = "minmax"
