"""Time and memory of `quantrt build` on a quantized ResNet-50, and on graphs of ten times the length.

python benchmarks/normalize.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class QuantizedNetwork:
    """Random weights, in the asymmetric Q/DQ form that PyTorch and ONNX Runtime write."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.float_bytes = 0

    def constant(self, values: Any, dtype: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind: str, *inputs: str, **attrs: Any) -> str:
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attrs))
        return name

    def pair(self, x: str, zero_point: int) -> str:
        coding = self.constant(0.04, np.float32), self.constant(zero_point, np.uint8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *coding), *coding)

    def parameters(self, *shape: int) -> list[str]:
        self.float_bytes += 4 * int(np.prod(shape) + shape[0])
        scales = np.full(shape[0], 0.016 / np.sqrt(np.prod(shape[1:])))
        weights = self.constant(self.rng.integers(-127, 128, shape, np.int8), np.int8)
        bias = self.constant(self.rng.integers(-999, 999, shape[0]), np.int32)
        return [
            self.op("DequantizeLinear", codes, self.constant(steps, np.float32), axis=0)
            for codes, steps in ((weights, scales), (bias, 0.04 * scales))
        ]

    def conv(self, x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, relu: bool = True) -> str:
        parameters = self.parameters(outputs, inputs, kernel, kernel)
        result = self.op("Conv", x, *parameters, pads=[kernel // 2] * 4, strides=[stride] * 2)
        return self.pair(result, 0 if relu else 120)

    def bottleneck(self, x: str, inputs: int, width: int, stride: int) -> str:
        branch = self.conv(self.conv(x, inputs, width, 1), width, width, 3, stride)
        branch = self.conv(branch, width, 4 * width, 1, relu=False)
        shortcut = x if inputs == 4 * width else self.conv(x, inputs, 4 * width, 1, stride, relu=False)
        return self.pair(self.op("Add", branch, shortcut), 0)

    def save(self, output: str, shape: list[int], path: Path) -> None:
        tensors = [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
            for n, s in (("x", shape), (output, None))
        ]
        graph = helper.make_graph(self.nodes, "benchmark", tensors[:1], tensors[1:], self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def resnet50(path: Path) -> QuantizedNetwork:
    net, channels = QuantizedNetwork(), 64
    x = net.op(
        "MaxPool",
        net.conv(net.pair("x", 114), 3, 64, 7, 2),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    )
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            x, channels = net.bottleneck(x, channels, width, 2 if block == 0 and width > 64 else 1), 4 * width
    x = net.pair(net.op("Flatten", net.op("GlobalAveragePool", x)), 0)
    net.save(net.op("Gemm", x, *net.parameters(1000, 2048), transB=1), [1, 3, 224, 224], path)
    return net


def long_chain(path: Path, nodes: int, net: QuantizedNetwork) -> QuantizedNetwork:
    x = net.pair("x", 114)
    while len(net.nodes) < nodes:
        x = net.bottleneck(x, 16, 4, 1)
    net.save(x, [1, 16, 8, 8], path)
    return net


class FloatNetwork(QuantizedNetwork):
    """The same layers in float, so that a build has to calibrate them and search for a plan."""

    def pair(self, x: str, zero_point: int) -> str:
        return x if zero_point else self.op("Relu", x)

    def parameters(self, *shape: int) -> list[str]:
        self.float_bytes += 4 * int(np.prod(shape) + shape[0])
        weights = self.rng.normal(0, 0.5 / np.sqrt(np.prod(shape[1:])), shape)
        return [self.constant(values, np.float32) for values in (weights, self.rng.normal(0, 0.1, shape[0]))]


def build(name: str, net: QuantizedNetwork, path: Path, *flags: Any) -> None:
    command = [
        sys.executable,
        "-m",
        "quantrt",
        "build",
        path,
        "--out",
        path.with_suffix(""),
        "--engine",
        "none",
        *flags,
    ]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The build of {name} failed.")
    wall_s, cpu_s = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    figures = f"{wall_s:.1f} | {cpu_s:.1f} | {usage.ru_maxrss * 1024 / 1e6:.0f}"
    print(f"| {name} | {len(net.nodes)} | {net.float_bytes / 1e6:.0f} | {figures} |", flush=True)


def main() -> None:
    print("| Model | Nodes | Float MB | Wall s | CPU s | Peak MB |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        build("ResNet-50", resnet50(path), path)
        for nodes in (1000, 10000):
            build("Quantized chain", long_chain(path, nodes, QuantizedNetwork()), path)
        data = Path(folder, "data.npy")
        np.save(data, np.random.default_rng(0).normal(size=(16, 16, 8, 8)).astype(np.float32))
        os.environ["XDG_CACHE_HOME"] = folder
        for nodes in (140, 1400):
            build("Float chain, calibrated", long_chain(path, nodes, FloatNetwork()), path, "--calib", data)


if __name__ == "__main__":
    main()
