"""Convert a graph to FP16, for TensorRT 11 and TensorRT-RTX, which have no FP16 flag."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.engine.serving_graph.memory import tensor_sizes
from engine_builder.ir.edit import Editor, produced_by, tensors_read, tidy
from engine_builder.ir.load import convert_opset
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from engine_builder.ir.run import Runner
from quantrt.tensors import Array, Tensors

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_HALF_SCALES_OPSET = 19
_LARGEST, _SMALLEST_NORMAL = 65504.0, 2.0**-14
# Other inputs will reach further than the few that were measured.
_HEADROOM = 8
# Activations are measured in groups of about 400 MB.
_VALUES_PER_RUN = 100_000_000
# Sums and powers can overflow inside a node whose inputs and outputs all fit.
_WIDE_INSIDE = ("Pow", "Exp", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "CumSum")
_NEVER = (*_WIDE_INSIDE, "LayerNormalization", "InstanceNormalization", "Range", "ConstantOfShape", "Cast")


@dataclass(frozen=True)
class Ranges:
    """The peak magnitude of each float32 activation, and the nodes too close to FP16's limits."""

    peaks: dict[str, float]
    overflowing: list[str]


def measure_ranges(graph: gs.Graph, probes: Sequence[Tensors], facts: GraphFacts | None = None) -> Ranges:
    """Run `probes` and record the peak magnitude of each activation, unless `facts` has them."""
    facts = facts or GraphFacts()
    if facts.peaks is None:
        facts.peaks = _measure_peaks(graph, probes)
    peaks = dict(facts.peaks)
    for node in graph.nodes:
        if node.op == DEQUANTIZE and node.inputs[1].dtype == np.float32:
            peaks[node.outputs[0].name] = 128 * _peak(node.inputs[1].values)
    return Ranges(peaks, [node.name for node in graph.nodes if _overflows(node, peaks)])


def _measure_peaks(graph: gs.Graph, probes: Sequence[Tensors]) -> dict[str, float]:
    sizes = tensor_sizes(graph, {name: array.shape for name, array in probes[0].items()})
    groups, held, peaks = [[tensor.name for tensor in graph.inputs]], 0, dict[str, float]()
    for node in graph.nodes:
        for name in (t.name for t in node.outputs if t.name and node.op not in (QUANTIZE, DEQUANTIZE)):
            if held > _VALUES_PER_RUN:
                groups, held = [*groups, []], 0
            groups[-1].append(name)
            held += sizes.get(name, 0)
    for names in groups:
        run = Runner(graph, names)
        for feeds in probes:
            for name, values in run(feeds).items():
                if isinstance(values, np.ndarray) and values.dtype == np.float32:
                    peaks[name] = max(peaks.get(name, 0), _peak(values))
    return peaks


def _peak(values: Array) -> float:
    if np.isfinite(peak := max(values.max(initial=0), -values.min(initial=0))):
        return float(peak)
    return float(np.abs(values, where=np.isfinite(values), out=np.zeros_like(values)).max(initial=0))


def _overflows(node: gs.Node, peaks: dict[str, float]) -> bool:
    if any(peaks.get(t.name, 0) * _HEADROOM > _LARGEST for t in (*node.inputs, *node.outputs)):
        return True
    constants = [t.values for t in node.inputs if isinstance(t, gs.Constant) and t.dtype == np.float32]
    if node.op in (QUANTIZE, DEQUANTIZE):
        return bool(node.inputs[1].values.min() < _SMALLEST_NORMAL)
    # An epsilon that becomes zero turns a safe division into infinity.
    vanishes = any(values.size == 1 and 0 < abs(values.item()) < _SMALLEST_NORMAL for values in constants)
    return vanishes or (node.op != "Clip" and any(_peak(values) > _LARGEST for values in constants))


def convert_to_fp16(graph: gs.Graph, ranges: Ranges) -> gs.Graph:
    """Return an FP16 copy with the same input and output types.

    Lossy. Nodes that would overflow stay FP32.
    """
    has_pairs = any(node.op == DEQUANTIZE for node in graph.nodes)
    graph = convert_opset(graph, _HALF_SCALES_OPSET) if has_pairs else graph.copy()
    wide = _fp32_nodes(graph, ranges)
    editor, outputs = Editor(graph), {tensor.name for tensor in graph.outputs}
    halves: dict[str, gs.Tensor] = {}
    for node in [node for node in graph.nodes if node.name not in wide]:
        _keep_codes(editor, node)
        for slot, tensor in enumerate(node.inputs[:1] if node.op == "Resize" else node.inputs):
            if isinstance(tensor, gs.Constant) and tensor.dtype == np.float32:
                halved = np.where(
                    np.isinf(tensor.values), tensor.values, tensor.values.clip(-_LARGEST, _LARGEST)
                )
                node.inputs[slot] = editor.constant(f"{tensor.name}/half", halved, np.float16)
            elif tensor.name in ranges.peaks:
                if tensor.name not in halves:
                    halves[tensor.name] = editor.add("Cast", f"{tensor.name}/half", [tensor], to=_HALF)
                node.inputs[slot] = halves[tensor.name]
        for slot, tensor in enumerate(node.outputs):
            if tensor.name in ranges.peaks:  # `tidy` drops the Cast if only FP16 nodes read the result.
                node.outputs[slot] = half = halves[tensor.name] = editor.variable(f"{tensor.name}/half")
                editor.add_node("Cast", f"{tensor.name}/float", [half], [tensor], to=_FLOAT)
                tensor.shape = tensor.shape if tensor.name in outputs else None
    tidy(graph)
    return graph


def _keep_codes(editor: Editor, node: gs.Node) -> None:
    """Round weights to their INT8 grid first, so that the FP16 cast changes no quantized value."""
    if node.op == QUANTIZE and isinstance(node.inputs[0], gs.Constant):
        weights, scales = node.inputs[0].values, node.inputs[1].values
        axis = node.attrs.get("axis", 1) % max(weights.ndim, 1)
        scales = scales.reshape([-1 if index == axis else 1 for index in range(weights.ndim)])
        editor.set_values(node, 0, np.rint(weights / scales).clip(-128, 127) * scales)


def _fp32_nodes(graph: gs.Graph, ranges: Ranges) -> set[str]:
    wide, from_data = set(ranges.overflowing), {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        # Arithmetic on sizes needs whole numbers that FP16 lacks.
        reads_data = node.op not in ("Shape", "Size") and any(t.name in from_data for t in tensors_read(node))
        from_data.update(tensor.name for tensor in node.outputs if reads_data and tensor.name)
        is_pair = node.op in (QUANTIZE, DEQUANTIZE)
        if not (reads_data or is_pair) or not _takes_half(node, graph.opset):
            wide.add(node.name)
    # A Cast between a Q, its DQ and their layer would cost the INT8 kernel, so they share one type.
    groups = [
        {node.name, *(reader.name for reader in node.outputs[0].outputs), *_quantizer_of(node)}
        for node in graph.nodes
        if node.op == DEQUANTIZE
    ]
    while spreading := [group for group in groups if group & wide and group - wide]:
        wide.update(*spreading)
    return wide


def _quantizer_of(node: gs.Node) -> list[str]:
    maker = produced_by(node.inputs[0], QUANTIZE)
    return [maker.name] if maker else []


def _takes_half(node: gs.Node, opset: int) -> bool:
    if node.op in _NEVER or node.domain or any(node.subgraphs()) or not onnx.defs.has(node.op, opset):
        return False
    schema = onnx.defs.get_schema(node.op, opset)
    formals = list(schema.inputs[:1] if node.op == "Resize" else schema.inputs)
    floats = [formal for formal in formals if "tensor(float)" in formal.types]
    return bool(floats) and "dtype" not in node.attrs and all("tensor(float16)" in f.types for f in floats)
