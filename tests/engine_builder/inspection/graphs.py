"""Small graphs in ONNX text, and what inspect finds in them."""

import re

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from engine_builder.checks.targets import Target
from engine_builder.inspection.report import inspect_model

_RNG = np.random.default_rng(0)
# A graph gets those of these that it names.
CONSTANTS = {
    "s": np.float32(0.05),
    "s2": np.float32(0.02),
    "s_list": np.float32([0.05]),
    "s_half": np.float16(0.05),
    "one": np.float32(1),
    "zero": np.float32(0),
    "tiny": np.float32(1e-12),
    "endless": np.float32("inf"),
    "s4": np.linspace(0.01, 0.02, 4, dtype=np.float32),
    "s8": np.linspace(0.01, 0.02, 8, dtype=np.float32),
    "s8_dead": np.float32([1, 1, 0, 1, 1, 1, 1, 1]),
    "z": np.int8(0),
    "z5": np.int8(5),
    "z_list": np.int8([0]),
    "z4": np.zeros(4, np.int8),
    "z8": np.zeros(8, np.int8),
    "u": np.uint8(0),
    "z_short": np.int16(0),
    "z_long": np.int32(0),
    "w": _RNG.normal(size=(8, 4, 1, 1)).astype(np.float32),
    "w_square": _RNG.normal(size=(4, 4, 1, 1)).astype(np.float32),
    "w_hwio": _RNG.normal(size=(1, 1, 4, 8)).astype(np.float32),
    "w_int8": _RNG.integers(-127, 128, (8, 4, 1, 1), np.int8),
    "w_uint8": _RNG.integers(0, 128, (8, 4, 1, 1), np.uint8),
    "m": _RNG.normal(size=(8, 8)).astype(np.float32),
    "b": np.ones(8, np.float32),
    "b_half": np.ones(8, np.float16),
    "b_int32": np.ones(8, np.int32),
    "doubled": np.float32([1, 1, 2, 2]),
    "border": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "k_small": np.int64([2]),
    "k_large": np.int64([4000]),
}
INPUT = "float[1,4,8,8] x"


def pair(result, source, coding="s, z", attributes=""):
    return (
        f" {result}_q = QuantizeLinear{attributes}({source}, {coding})"
        f" {result} = DequantizeLinear{attributes}({result}_q, {coding}) "
    )


ACTIVATION = pair("a", "x")
WEIGHTS = pair("k", "w", "s8, z8", "<axis=0>")


def conv(activation=ACTIVATION, weights=WEIGHTS):
    """`activation` defines `a`, and `weights` defines `k`."""
    return f"{activation} {weights} y = Conv(a, k)"


def behind_dq(operator):
    return conv(f"{pair('d', 'x')} a = {operator}")


def model(body, opset=13, inputs=INPUT, output="float"):
    """Each node is named after its first output."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "custom": 1]>'
    proto = onnx.parser.parse_model(f"{header} g ({inputs}) => ({output} y) {{ {body} }}")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    for node in proto.graph.node:
        node.name = node.output[0]
    for name in sorted(CONSTANTS.keys() & set(re.findall(r"\w+", body))):
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(CONSTANTS[name]), name))
    return proto


def saved(folder, proto):
    path = folder / "model.onnx"
    onnx.save(model(proto) if isinstance(proto, str) else proto, path)
    return path


def inspected(folder, proto, target="rtx", **options):
    return inspect_model(saved(folder, proto), Target(target), **{"preview": False, **options})


def found(report):
    return {finding.code: str(finding.severity) for finding in report.findings}
