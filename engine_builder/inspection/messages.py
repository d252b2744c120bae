"""Known TensorRT messages, each matched by a short phrase."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine_builder.checks import rules
from engine_builder.checks.findings import BUILD, Rule

_NOT_CONSTANT = Rule(
    "input_not_constant",
    "This release needs one of the operator's inputs to be an initializer, and it comes from a node.",
    f"Use a newer TensorRT or, if the input is constant, fold it: {BUILD}",
)
_NO_KERNEL = Rule(
    "no_kernel",
    "This release has no kernel for a layer in the precision asked for, or too little workspace for one.",
    f"Allow more workspace, export without the layer, or: {BUILD} --precision fp16",
)
_CRASH = Rule(
    "crash",
    "The builder crashed. TensorRT-RTX does so on scales that are computed in the graph.",
    "Look for them: quantrt inspect MODEL",
)
_INT8_FLAG = Rule(
    "int8_flag",
    "The model has Q/DQ nodes, and TensorRT 8 to 10 still wants its INT8 flag for them.",
    "Add --int8 --fp16 to trtexec, or let quantrt set the flags: quantrt engine BUNDLE",
)
_PROFILE = Rule(
    "no_profile",
    "The model has dynamic dimensions, and the build was given no shapes for them.",
    f"Pass --optShapes to trtexec, or take the sizes from data: {BUILD} --calib DATA",
)
_CACHE_HEADER = Rule(
    "cache_header",
    "The calibration cache's first line names another TensorRT version or calibrator.",
    f"Correct that line, or use Q/DQ, which needs no cache: {BUILD} --calib DATA",
)
_CACHE_ENTRY = Rule(
    "cache_entry",
    "The calibration cache has no scale for a tensor, so the layers around it stay in float.",
    f"That is harmless for shapes and indices. For other tensors, calibrate again: {BUILD} --calib DATA",
)
_CALIBRATOR = Rule(
    "calibrator_fault",
    "The calibrator of TensorRT 10.3 (JetPack 6) fails on some models.",
    f"Calibrate on the CPU instead: {BUILD} --calib DATA",
)
_FOREIGN_ENGINE = Rule(
    "foreign_engine",
    "The engine is from another TensorRT version or GPU, or has a header before it, as Ultralytics writes.",
    "Build it on the machine that runs it: quantrt engine BUNDLE",
)
_MEMORY = Rule("out_of_memory", "The machine ran out of memory.", "Stop other programs, or add swap.")
_NO_DRIVER = Rule(
    "no_driver",
    "TensorRT cannot start CUDA: the driver is missing or too old.",
    "Install NVIDIA's driver. In Docker, add --runtime nvidia or --gpus all.",
)


@dataclass(frozen=True)
class Message:
    rule: Rule
    phrases: tuple[str, ...]
    # The same words have other causes: the nearest of these phrases decides.
    unless_near: Mapping[str, Rule] = field(default_factory=dict)
    is_error: bool = True


_BY_OPERATOR = {
    **dict.fromkeys(("QLinear", "QGemm"), rules.INTEGER_OPERATOR),
    **dict.fromkeys(("DynamicQuantize", "ConvInteger", "MatMulInteger"), rules.DYNAMIC_OPERATOR),
    "FakeQuantWith": rules.FAKE_QUANT,
}
_OTHER_IMPORTERS = {f"function import{op}": _NOT_CONSTANT for op in ("Conv", "Clip", "Pad", "TopK", "Gemm")}

MESSAGES = (
    Message(rules.RUNTIME_SCALE, ("inputs.at(1).is_weights()",), _OTHER_IMPORTERS),
    Message(rules.COMPUTED_PARAMETER, ("inputs.at(2).is_weights()",), _OTHER_IMPORTERS),
    Message(rules.RUNTIME_ZERO_POINT, ("`zero_point` which is not an initializer",)),
    Message(_NOT_CONSTANT, ("scales.is_weights()",)),
    Message(rules.ASYMMETRIC, ("shiftIsAllZeros", "Non-zero zero point", "only supports symmetric")),
    Message(rules.ASYMMETRIC, ("supports only zero shifts",), is_error=False),
    Message(rules.MISSING_ZERO_POINT, ("requires 3 inputs for the",)),
    Message(rules.BAD_SCALE, ("Scale coefficients must all be positive",)),
    Message(rules.SCALE_COUNT, ("number of scales is not equal", "K == scale.count()", "K == scaleSize")),
    Message(rules.ZERO_POINT_COUNT, ("zeroPointSize == scaleSize", "must have the same volume")),
    Message(rules.INT32_BIAS, ("has type Int32 but must have type FP8", "only activation types allowed")),
    Message(
        rules.UINT8_TENSOR, ("input type of UINT8", "UINT8 types for intermediate", "has type UInt8 but")
    ),
    Message(rules.UINT8_CODES, ("Defaulting to INT8 instead", "will use INT8 instead"), is_error=False),
    Message(
        rules.TENSOR_TYPE,
        ("Found unsupported datatype", "Failed to import initializer", "Unsupported data type for the Cast"),
    ),
    Message(rules.INT8_CONSTANT, ("is only allowed before DQ",)),
    Message(rules.HALF_RANGE, ("input types for Range",)),
    Message(rules.ANTIALIAS, ("Antialiasing is not supported",)),
    Message(rules.MIXED_FLOATS, ("must be of same type", "must have same input types")),
    Message(rules.EMULATED, ("multi-input conv for explicit precision",)),
    Message(rules.INTEGER_OPERATOR, ("[QLinearConv ->", "[QLinearMatMul ->")),
    Message(rules.DYNAMIC_OPERATOR, ("[DynamicQuantizeLinear ->", "[ConvInteger ->", "[MatMulInteger ->")),
    Message(
        rules.UNSUPPORTED,
        (
            *("Plugin not found", "could not find plugin", "not found in the plugin registry"),
            *("not found in plugin registry", "has no runners that implement it", "UNSUPPORTED_NODE: false"),
            *(": [8] false", "[8] No importer registered"),
        ),
        _BY_OPERATOR,
    ),
    Message(rules.RESIZE_MODE, ("nearest mode in tf_half_pixel_for_nn",)),
    Message(
        rules.UNSUPPORTED_SETTING,
        (
            *("K exceeds the maximum value", "transformation modes!", "dilations other than 1"),
            *("Only `stretch` is supported", "does not support cubic"),
            *("only supports floor nearest_mode", "constant 0 padding", "outputs for MaxPool"),
            *("indices output in MaxPool", "with reduction is not supported", "Unsupported reduction type"),
        ),
    ),
    Message(rules.SHAPE_MISMATCH, ("misalign with the channel size", "failed to broadcast to input")),
    Message(_NO_KERNEL, ("Could not find any implementation for node",)),
    Message(_INT8_FLAG, ("int8 is not configured in the builder",)),
    Message(_PROFILE, ("no optimization profile has been defined",)),
    Message(_CACHE_HEADER, ("Calibration table does not match",)),
    Message(_CACHE_ENTRY, ("Missing scale and zero-point for tensor",), is_error=False),
    Message(_CALIBRATOR, ("checkLinks::218",)),
    Message(
        _FOREIGN_ENGINE,
        (
            *("tag does not match", "generated on an incompatible device"),
            *("not compatible with this version of TensorRT", "incompatible serialization version"),
        ),
    ),
    Message(_MEMORY, ("out of memory", "std::bad_alloc")),
    # CUDA's error 2 is a lack of memory.
    Message(
        _NO_DRIVER,
        ("CUDA initialization failure",),
        dict.fromkeys(("failure with error 2.", "failure with error: 2."), _MEMORY),
    ),
    Message(_CRASH, ("Segmentation fault", "SIGSEGV")),
)
