"""The TensorRT releases that a model can be checked for, with their limits and supported operators.

Has no heavy imports, so that `--help` stays fast.
"""

import re
from dataclasses import dataclass

from quantrt.errors import InputError
from quantrt.options import Choice

Version = tuple[int, int]

_READ = "The rules for this release are read from its parser's source, and have not been run."
_INFERRED = "This release's parser was not read: the rules are inferred from 10.1 and from TensorRT-RTX."
# The operators that each release added.
_ADDED = {
    (7, 1): """
        Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil
        Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace DequantizeLinear Div
        Dropout Elu Equal Erf Exp Expand Flatten Floor GRU Gather Gemm GlobalAveragePool GlobalLpPool
        GlobalMaxPool Greater HardSigmoid Identity If ImageScaler InstanceNormalization LRN LSTM LeakyRelu
        Less Log LogSoftmax Loop MatMul Max MaxPool Mean Min Mul Neg Not Or PRelu Pad ParametricSoftplus Pow
        QuantizeLinear RNN RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
        Resize ScaledTanh Scan Selu Shape Sigmoid Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth
        Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where""",
    (8, 0): """
        Celu CumSum EyeLike GatherElements GreaterOrEqual LessOrEqual LpNormalization LpPool
        NonMaxSuppression ReverseSequence""",
    (8, 2): "Einsum GatherND IsNaN Round Scatter ScatterElements ScatterND Sign",
    (8, 4): "HardSwish Shrink Xor",
    (8, 5): """
        GridSample MeanVarianceNormalization Mod NonZero OneHot RandomNormal RandomNormalLike RoiAlign
        Trilu""",
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (10, 1): """
        CastLike DeformConv Gelu Hardmax Mish TRT_FP8DequantizeLinear TRT_FP8QuantizeLinear
        TRT_INT4DequantizeLinear TRT_INT4QuantizeLinear""",
    (11, 0): """
        Attention BlackmanWindow CausalConvWithState HammingWindow HannWindow LinearAttention
        RMSNormalization RotaryEmbedding STFT Swish TensorScatter""",
}
FIRST_RELEASE: dict[str, Version] = {op: release for release, ops in _ADDED.items() for op in ops.split()}
# RTX has no kernel or plugin for these, although its parser lists all but DeformConv.
ABSENT_FROM_RTX = ("DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign")


class Target(Choice):
    PORTABLE = "portable"
    JETPACK_4_4 = "jetpack4.4"
    JETPACK_4_6 = "jetpack4.6"
    JETPACK_5 = "jetpack5"
    JETPACK_6 = "jetpack6"
    JETPACK_7 = "jetpack7"
    TRT_8_5 = "trt8.5"
    TRT_8_6 = "trt8.6"
    TRT_10 = "trt10"
    TRT_11 = "trt11"
    RTX = "rtx"


@dataclass(frozen=True)
class TargetLimits:
    """What a target supports, and the evidence for it."""

    title: str
    # The oldest release that the target covers. RTX calls itself 1.7, and has the parser of 11.
    tensorrt: Version
    max_opset: int
    # Where the rules come from, as a sentence for the report.
    evidence: str
    # What a missing `axis` means from opset 13 on. Before that, it is 0 everywhere.
    default_axes: tuple[int, ...] = (0,)
    # Types come from the graph alone, so FP16 and FP32 cannot meet in one layer.
    strongly_typed: bool = False
    # RTX's restrictions apply: the target is RTX, or the portable form that includes it.
    rtx_gaps: bool = False


LIMITS = {
    Target.PORTABLE: TargetLimits(
        "the portable form (TensorRT 8.0 to 11, and RTX)",
        (8, 0),
        17,
        "The rules are measured on TensorRT-RTX 1.7, and read from the parser's source for the rest.",
        default_axes=(0, 1),
        strongly_typed=True,
        rtx_gaps=True,
    ),
    Target.JETPACK_4_4: TargetLimits("JetPack 4.4 (TensorRT 7.1)", (7, 1), 11, _READ),
    Target.JETPACK_4_6: TargetLimits("JetPack 4.6 (TensorRT 8.0)", (8, 0), 13, _READ),
    Target.JETPACK_5: TargetLimits("JetPack 5.1 (TensorRT 8.5)", (8, 5), 17, _READ),
    Target.JETPACK_6: TargetLimits("JetPack 6.1 or 6.2 (TensorRT 10.3)", (10, 3), 20, _INFERRED),
    Target.JETPACK_7: TargetLimits("JetPack 7 (TensorRT 10.13 or later)", (10, 13), 20, _INFERRED),
    Target.TRT_8_5: TargetLimits("TensorRT 8.5", (8, 5), 17, _READ),
    Target.TRT_8_6: TargetLimits("TensorRT 8.6", (8, 6), 17, _READ),
    Target.TRT_10: TargetLimits("TensorRT 10", (10, 1), 20, _READ),
    Target.TRT_11: TargetLimits(
        "TensorRT 11", (11, 0), 24, _INFERRED, default_axes=(1,), strongly_typed=True
    ),
    Target.RTX: TargetLimits(
        "TensorRT-RTX",
        (11, 0),
        25,
        "The rules are measured by builds with TensorRT-RTX 1.7. No engine was run.",
        default_axes=(1,),
        strongly_typed=True,
        rtx_gaps=True,
    ),
}

# The first match wins. JetPack 6.0 still has TensorRT 8.6.
_SPELLINGS = (
    (r"jetpack4\.[45](\.\d+)*|trt7(\.[12](\.\d+)*)?", Target.JETPACK_4_4),
    (r"jetpack4\.6(\.\d+)*|jetpack5\.0(\.\d+)*|trt8\.[024](\.\d+)*", Target.JETPACK_4_6),
    (r"jetpack5(\.1(\.\d+)*)?", Target.JETPACK_5),
    (r"jetpack6\.0(\.\d+)*|trt8\.6(\.\d+)*", Target.TRT_8_6),
    (r"jetpack6(\.\d+)*", Target.JETPACK_6),
    (r"jetpack7(\.\d+)*", Target.JETPACK_7),
    (r"trt8\.5(\.\d+)*", Target.TRT_8_5),
    (r"trt10(\.\d+)*", Target.TRT_10),
    (r"trt11(\.\d+)*", Target.TRT_11),
    (r"(trt)?rtx", Target.RTX),
    (r"portable", Target.PORTABLE),
)


def parse_target(text: str) -> Target:
    """Parse a target name, or a release that a target covers: `JetPack 6.1`, `tensorrt-10.3`."""
    name = re.sub(r"[\s_-]", "", text.lower()).removesuffix(".x")
    name = re.sub(r"^jp", "jetpack", name.replace("tensorrt", "trt"))
    for pattern, target in _SPELLINGS:
        if re.fullmatch(pattern, name):
            return target
    raise InputError(
        f"There is no target '{text}'. Choose your release, or the nearest older one: {', '.join(Target)}."
    )
