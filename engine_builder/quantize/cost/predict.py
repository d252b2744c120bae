"""The predicted cost of a Q/DQ graph beside FP16's, with the nodes that cost most and why."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from engine_builder.checks.targets import Target
from engine_builder.ir.operators import CLAMPS
from engine_builder.quantize.cost.dataflow import Dataflow, Op, attention_blocks, read_graph, tensor_shapes
from engine_builder.quantize.cost.kernels import REFORMATS, Kernel, predict_kernels
from engine_builder.quantize.cost.rules import Rules, rules_for
from quantrt.console import count
from quantrt.tensors import Shape

_LISTED = 10
# A warning is about the whole model, so its cause must cover this share of the layers or of their work.
_NOTABLE_SHARE = 0.25
_REFORMAT_REASONS = {
    "quantize": "its input is written in float, so quantizing it takes a kernel",
    "dequantize": "it runs in float, so dequantizing its input takes a kernel",
    "requantize": "its input is written with another scale, so converting it takes a kernel",
}


@dataclass(frozen=True)
class NodeCost:
    """A kernel that an engine fused entirely in INT8 would not have, or would run on fewer bytes."""

    node: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Cost:
    """A prediction, not a measurement. Bytes are the activations that all kernels read and write in one run.

    The plain figures count only fusions seen in recorded engines. The best case adds the unconfirmed ones.
    """

    generation: str
    kernels: int
    bytes: int
    fp16_kernels: int
    fp16_bytes: int
    best_kernel_ratio: float
    best_byte_ratio: float
    int8_layers: int
    int8_layers_writing_float: int
    reformats: int
    costliest: tuple[NodeCost, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def kernel_ratio(self) -> float:
        return _ratio(self.kernels, self.fp16_kernels)

    @property
    def byte_ratio(self) -> float:
        return _ratio(self.bytes, self.fp16_bytes)


def predict_cost(
    graph: gs.Graph,
    target: Target = Target.PORTABLE,
    shapes: Mapping[str, Shape] | None = None,
    *,
    baseline: gs.Graph | None = None,
) -> Cost:
    """Predict the engine that `target` builds from `graph`, whose nodes must be in topological order.

    `shapes` are those of the inputs (default: batch 1, and 224 for other free sizes). The FP16 figures are
    those of `baseline` (default: `graph`) without its Q/DQ nodes. Pass the source model as the baseline, and
    operators that quantization added count as a cost.
    """
    rules = rules_for(target)
    flow, pairs = read_graph(graph, tensor_shapes(graph, shapes))
    plain = flow if baseline is None else read_graph(baseline, tensor_shapes(baseline, shapes))[0]
    own, best = (predict_kernels(flow, pairs, each) for each in (rules, rules.best_case()))
    fp16, best_fp16 = (predict_kernels(plain, {}, each) for each in (rules, rules.best_case()))
    losses = sorted(_losses(flow, own), key=lambda loss: -loss.bytes)
    return Cost(
        generation=rules.generation,
        kernels=len(own),
        bytes=total_bytes(own),
        fp16_kernels=len(fp16),
        fp16_bytes=total_bytes(fp16),
        best_kernel_ratio=_ratio(len(best), len(best_fp16)),
        best_byte_ratio=_ratio(total_bytes(best), total_bytes(best_fp16)),
        int8_layers=sum(kernel.int8 for kernel in own),
        int8_layers_writing_float=sum(kernel.int8 and not kernel.writes_int8 for kernel in own),
        reformats=sum(kernel.kind in REFORMATS for kernel in own),
        costliest=tuple(losses[:_LISTED]) if pairs else (),
        warnings=tuple(_warnings(flow, own, target, rules)),
    )


def total_bytes(kernels: Sequence[Kernel]) -> int:
    return sum(kernel.bytes for kernel in kernels)


def _ratio(own: int, fp16: int) -> float:
    return own / fp16 if fp16 else 1.0


def _losses(flow: Dataflow, kernels: Sequence[Kernel]) -> Iterator[NodeCost]:
    for kernel in kernels:
        if kernel.kind in REFORMATS:
            yield NodeCost(kernel.node, kernel.bytes, _REFORMAT_REASONS[kernel.kind])
        elif kernel.ops and not kernel.writes_int8 and kernel.ops[-1].result in flow.body:
            yield NodeCost(kernel.node, kernel.bytes, _why_float(flow, kernel))


def _why_float(flow: Dataflow, kernel: Kernel) -> str:
    if kernel.int8:
        if any(op.kind == "Add" and len(op.reads) > 1 for op in kernel.ops):
            return "it writes float, because its skip input or a reader of the sum is not quantized alike"
        readers = [read.reader for read in flow.reads[kernel.ops[-1].result]]
        if all(op.role == "pointwise" for op in readers):
            return "it writes float, because the operators after it do not fuse with an INT8 layer"
        return "it writes float, because its readers do not all take one INT8 scale"
    if kernel.kind == "layer":
        return "the layer runs in float"
    return f"{' + '.join(dict.fromkeys(op.kind for op in kernel.ops))} runs in float between layers"


def _activation_after(flow: Dataflow, op: Op) -> set[str]:
    """The kinds of pointwise operator, other than ReLU and Clip, that read a result."""
    readers = [read.reader for read in flow.reads[op.result]]
    return {each.kind for each in readers if each.role == "pointwise" and each.kind not in CLAMPS}


def _warnings(flow: Dataflow, kernels: Sequence[Kernel], target: Target, rules: Rules) -> Iterator[str]:
    layers = [op for op in flow.ops if op.role == "layer"]

    def common(*activations: str) -> bool:
        followed = sum(bool(_activation_after(flow, op).intersection(activations)) for op in layers)
        return followed > _NOTABLE_SHARE * len(layers)

    products = sum(op.multiply_adds for op in layers if op.kind in ("MatMul", "Gemm"))
    if attention_blocks(flow) and products > _NOTABLE_SHARE * sum(op.multiply_adds for op in layers):
        yield (
            "This is a transformer. Its normalization, Softmax and residual path stay in float, "
            "so INT8 often gains little over FP16."
        )
    if not rules.fuses_activations and common("Sigmoid", "HardSigmoid", "HardSwish"):
        yield (
            "TensorRT 11.3 was seen to fuse no SiLU into an INT8 Conv, which left INT8 as slow as FP16. "
            "This model has SiLU or hard swish after many layers."
        )
    if target in (Target.JETPACK_4_4, Target.JETPACK_4_6) and common("LeakyRelu"):
        yield (
            "The TensorRT of JetPack 4 is reported not to fuse LeakyReLU into an INT8 Conv, "
            "so INT8 may be no faster than FP16."
        )
    unfused = [k for k in kernels if k.int8 and k.ops[0].depthwise and not k.writes_int8]
    risky = [kernel.node for kernel in unfused if "Sigmoid" in _activation_after(flow, kernel.ops[-1])]
    if risky and (rules.rejects_depthwise_activation or target is Target.PORTABLE):
        yield (
            "An INT8 depthwise Conv followed by SiLU is reported not to build on Orin with TensorRT 8.5. "
            f"This model has {count(len(risky), 'such layer')}, first '{risky[0]}'."
        )
