"""Choose how an engine computes a large ArgMax, by timing both forms on the device.

TensorRT runs ArgMax as a TopK, which is reported to be slow on some GPUs and releases. Two reductions give
the same labels, and read the logits more often unless TensorRT fuses them.
"""

import math
import statistics

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from polygraphy.exception import PolygraphyException

from engine_builder.engine.builder.compile import CompileOptions, compile_plan
from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.serving_graph.labels import reduce_argmax
from engine_builder.ir.export import serialize
from engine_builder.ir.shapes import infer_types
from quantrt.runtime.tensorrt.execution import open_execution
from quantrt.runtime.tensorrt.options import ShapeRange
from quantrt.runtime.tensorrt.plans import PlanFile
from quantrt.tensors import FREE, Array, Shape, Tensors

# Below this, either form takes microseconds. FP16 counts exactly up to 2048.
_MIN_VALUES, _MAX_CLASSES = 2_000_000, 2048
_RUNS, _MIN_GAIN = 9, 1.1


def choose_argmax(kit: Toolkit, graph: gs.Graph, feeds: Tensors, in_fp32: list[str]) -> list[str]:
    """Rewrite the large ArgMax of an FP16 or INT8 `graph` if that is faster here. Return notes."""
    nodes = [node for node in graph.nodes if node.op == "ArgMax" and node.name not in in_fp32]
    if kit.open_stream is None or len(nodes) != 1 or nodes[0].attrs.get("select_last_index"):
        return []
    found = infer_types(graph, {name: array.shape for name, array in feeds.items()})
    shape = found[name].shape if (name := nodes[0].inputs[0].name) in found else None
    if not shape or FREE in shape or math.prod(shape) < _MIN_VALUES:
        return []
    axis = nodes[0].attrs.get("axis", 0) % len(shape)
    if shape[axis] > _MAX_CLASSES:
        return []
    kit.report("Timing two forms of the ArgMax")
    logits = np.random.default_rng(0).integers(-100, 100, shape, np.int8).astype(np.float16)
    plain, reduced = _trial_graph(shape, axis), _trial_graph(shape, axis)
    reduce_argmax(reduced, reduced.nodes[0], shape)
    try:
        (labels, plain_ms), (own, reduced_ms) = (_time(kit, one, logits) for one in (plain, reduced))
    except PolygraphyException:
        return []
    finally:
        kit.start_over()
    if reduced_ms * _MIN_GAIN > plain_ms or not np.array_equal(labels, own):
        return []
    reduce_argmax(graph, nodes[0], shape)
    return [f"The ArgMax runs as two reductions, which took {reduced_ms:.2f} ms against {plain_ms:.2f}."]


def _trial_graph(shape: Shape, axis: int) -> gs.Graph:
    logits, indices = gs.Variable("logits", np.float16, shape), gs.Variable("indices")
    labels = gs.Variable("labels", np.int32, shape[:axis] + shape[axis + 1 :])
    nodes = [
        gs.Node("ArgMax", "argmax", {"axis": axis, "keepdims": 0}, [logits], [indices]),
        gs.Node("Cast", "cast", {"to": onnx.TensorProto.INT32}, [indices], [labels]),
    ]
    return gs.Graph(nodes, [logits], [labels], opset=17)


def _time(kit: Toolkit, graph: gs.Graph, logits: Array) -> tuple[Array, float]:
    assert kit.open_stream is not None
    profile = {"logits": ShapeRange(min=logits.shape, opt=logits.shape, max=logits.shape)}
    path = kit.scratch / "argmax.plan"
    options = CompileOptions(profile, fp16_flag=kit.has_flags, workspace_mib=kit.workspace_mib())
    path.write_bytes(compile_plan(kit, serialize(graph), options))
    with open_execution(kit.trt, kit.open_stream, PlanFile(path)) as execution:
        runs = [execution.run({"logits": logits}) for _ in range(_RUNS)]
    return runs[0][0]["labels"], statistics.median(ms for _, ms in runs)
