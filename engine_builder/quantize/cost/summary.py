"""A predicted cost as the manifest stores it, and in words. Only a device can give a time."""

from collections.abc import Mapping
from dataclasses import asdict

import onnx_graphsurgeon as gs

from engine_builder.checks.targets import Target
from engine_builder.quantize.cost.predict import predict_cost
from quantrt.bundle.manifest import PredictedCost
from quantrt.console import count
from quantrt.tensors import Shape

NOT_MEASURED = "This is a prediction, not a measurement. On the device, quantrt tune times INT8 against FP16."
# A smaller saving in bytes is within the error of the prediction.
_NO_GAIN_RATIO = 0.95
_RATIOS = ("kernel_ratio", "byte_ratio", "best_kernel_ratio", "best_byte_ratio")
_LONGEST_NAME = 60


def predicted_cost(
    graph: gs.Graph, target: Target, shapes: Mapping[str, Shape] | None, baseline: gs.Graph | None = None
) -> PredictedCost:
    """Predict the cost of the Q/DQ `graph` beside that of `baseline` in FP16, as `predict_cost` does."""
    cost = predict_cost(graph, target, shapes, baseline=baseline)
    fields = asdict(cost) | {name: round(getattr(cost, name), 3) for name in _RATIOS}
    result = PredictedCost.model_validate(fields | {"target": target.value})
    if cost.int8_layers and min(cost.byte_ratio, cost.best_byte_ratio) >= _NO_GAIN_RATIO:
        result.warnings.append("INT8 saves almost no memory traffic here, so it is unlikely to beat FP16.")
    return result


def comparison_rows(cost: PredictedCost) -> list[list[str]]:
    """Return a table of the prediction beside FP16's, with its headings as the first row."""
    kernels = [str(cost.kernels), str(cost.fp16_kernels)]
    moved = [show_bytes(cost.bytes), show_bytes(cost.fp16_bytes)]
    return [
        ["", "INT8", "FP16", "Ratio", "With unconfirmed fusions"],
        ["Bytes moved", *moved, f"{cost.byte_ratio:.2f}", f"{cost.best_byte_ratio:.2f}"],
        ["Kernels", *kernels, f"{cost.kernel_ratio:.2f}", f"{cost.best_kernel_ratio:.2f}"],
    ]


def conversions(cost: PredictedCost) -> str:
    layers = count(cost.int8_layers, "INT8 layer")
    return f"Float outputs: {cost.int8_layers_writing_float} of {layers}. Q/DQ reformats: {cost.reformats}."


def describe_cost(cost: PredictedCost, *, nodes: int, title: str = "Predicted cost") -> list[str]:
    """Format a prediction for the terminal, with its `nodes` costliest nodes and its warnings."""
    rows = comparison_rows(cost)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{title} on {cost.generation}:"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"  {conversions(cost)}", *["  Costliest nodes:"] * bool(cost.costliest)]
    for one in cost.costliest[:nodes]:
        name = one.node if len(one.node) <= _LONGEST_NAME else f"{one.node[: _LONGEST_NAME - 3]}..."
        lines.append(f"    {show_bytes(one.bytes):>8}  {name}: {one.reason}")
    return [*lines, *(f"  Warning: {text}" for text in cost.warnings), f"  {NOT_MEASURED}"]


def show_bytes(number: int) -> str:
    return f"{number / 1e6:.1f} MB" if number >= 1e6 else f"{number / 1e3:.1f} kB"
