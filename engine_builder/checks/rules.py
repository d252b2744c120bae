"""Every rule, with its problem text and fix. Shared by the checks and `--explain`."""

from engine_builder.checks.findings import BUILD, WITH_DATA, Rule

_CALIBRATE = BUILD + WITH_DATA
_EXPORT_AGAIN = "Correct the model and export it again."
# Replaces a fix that names the build, when the build would leave the problem in place.
BEYOND_BUILD = f"quantrt build cannot repair this model. {_EXPORT_AGAIN}"

# Scales and zero points
RUNTIME_SCALE = Rule(
    "runtime_scale",
    "Scales are computed at run time, and TensorRT needs constants for INT8. Constant folding cannot help.",
    f"Measure one fixed scale for each layer: {_CALIBRATE}",
)
COMPUTED_PARAMETER = Rule(
    "computed_parameter",
    "A scale or zero point is constant, but comes from other nodes instead of an initializer.",
    f"Fold them: {BUILD}",
)
RUNTIME_ZERO_POINT = Rule(
    "runtime_zero_point", "Zero points are computed at run time.", f"Measure fixed ranges: {_CALIBRATE}"
)
BAD_SCALE = Rule(
    "bad_scale", "A scale is zero, negative or not finite.", f"Replace the invalid scales: {BUILD}"
)
TINY_SCALE = Rule(
    "tiny_scale",
    "An activation's scale is so small that nearly every value saturates.",
    "Check that the layer was not dead during calibration, and calibrate the float model again.",
)
SCALE_TYPE = Rule(
    "scale_type", "Scales are not float32, which TensorRT needs before 10.", f"Convert them: {BUILD}"
)
SCALE_COUNT = Rule(
    "scale_count",
    "The number of scales does not fit the axis that TensorRT reads them along.",
    f"Find the right axis and write it: {BUILD}",
)
SCALE_REDUCTION = Rule(
    "scale_reduction",
    "Per-channel scales are reduced over the wrong axes, so they have the wrong length and the file "
    "runs nowhere. tf2onnx does this when it transposes a kernel.",
    f"Reduce over the right axes: {BUILD}",
)
MISSING_AXIS = Rule(
    "missing_axis",
    "Per-channel scales have no axis. ONNX and TensorRT 11 read that as 1, and earlier releases as 0.",
    f"Write the axis: {BUILD}",
)
ZERO_POINT_COUNT = Rule(
    "zero_point_count", "A zero point does not have the shape of its scale.", f"Give it that shape: {BUILD}"
)
ASYMMETRIC = Rule(
    "asymmetric",
    "Zero points are not 0, and TensorRT has only symmetric quantization.",
    f"Rescale to symmetric int8, keeping the clamps that the ranges imply: {BUILD}",
)
MISSING_ZERO_POINT = Rule(
    "missing_zero_point", "The zero point is left out, and TensorRT needs it before 10.", f"Write it: {BUILD}"
)
SCALES_DIFFER = Rule(
    "scales_differ",
    "A DequantizeLinear has a different scale from its QuantizeLinear, so the pair multiplies its input.",
    "If that is not intended, quantize the float model again.",
)

# Types
UINT8_CODES = Rule(
    "uint8_codes",
    "Quantization is to uint8, which is also what ONNX means by no zero point. TensorRT uses int8 "
    "instead, and loses the upper half of the range.",
    f"Rescale to int8: {BUILD}",
)
UINT8_TENSOR = Rule(
    "uint8_tensor",
    "TensorRT takes uint8 only as an input or output of the graph, next to a Cast.",
    f"Carry other tensors as floats, and rescale quantized ones to int8: {BUILD}",
)
INT32_BIAS = Rule(
    "int32_bias",
    "A bias is stored as int32 behind DequantizeLinear, which TensorRT does not take.",
    f"Fold it to float, which is exact: {BUILD}",
)
CODE_TYPE = Rule(
    "code_type", "Quantization is to a type that this TensorRT does not support.", f"Rescale to int8: {BUILD}"
)
TENSOR_TYPE = Rule(
    "tensor_type",
    "A tensor has a type that TensorRT does not support.",
    "Export the model with float, int32 or bool in its place.",
)
INT8_CONSTANT = Rule(
    "int8_constant",
    "An int8 constant passes through another operator, and TensorRT allows it only before DequantizeLinear.",
    f"Fold that operator: {BUILD}",
)
MIXED_FLOATS = Rule(
    "mixed_floats", "FP16 and FP32 tensors meet in one operator.", f"Make the graph one type: {BUILD}"
)
HALF_RANGE = Rule(
    "half_range",
    "A Range counts in FP16, as in exports with half=True and dynamic=True. TensorRT's parser refuses that.",
    f"Widen the graph to FP32, and leave FP16 to the engine: {BUILD}",
)
STORED_INT8 = Rule(
    "stored_int8",
    "Weights are stored as int8. TensorRT 11 and RTX take that; for 8.x and 10.x it is unverified.",
    f"Store them as float behind Q and DQ: {BUILD}",
)
BETWEEN_PAIR = Rule(
    "between_pair",
    "An operator works on int8 values, between Q and DQ. RTX takes that; other releases may not.",
    f"Move it out of the pair: {BUILD}",
)
VENDOR_DOMAIN = Rule("vendor_domain", "Q/DQ nodes are not from ONNX's own domain.", f"Move them: {BUILD}")
QUANTIZED_BIAS = Rule("quantized_bias", "A bias is not a float initializer.", f"Fold it to float: {BUILD}")

# Layers
ONE_ELEMENT_SCALE = Rule(
    "one_element_scale",
    "An activation's scale has shape [1], not rank 0. RTX then runs the Conv in float without a warning; "
    "for other releases that is unverified.",
    f"Make it a scalar: {BUILD}",
)
CHANNEL_ACTIVATION = Rule(
    "per_channel_activation",
    "An activation has a scale for each channel, and INT8 kernels take one for the tensor.",
    f"Merge them: {BUILD}",
)
WEIGHT_AXIS = Rule(
    "weight_axis",
    "The weights' scales do not run along the output channels, as INT8 kernels need.",
    f"Quantize them along that axis: {BUILD}",
)
FLOAT_WEIGHTS = Rule(
    "float_weights",
    "Only the layer's activation is quantized, so it runs in float but still has rounding error.",
    f"Quantize its weights: {BUILD}",
)
FLOAT_ACTIVATION = Rule(
    "float_activation",
    "The layer's weights are quantized, but its input does not come from a DequantizeLinear.",
    f"Measure a scale for the input: {_CALIBRATE}",
)
ONE_OPERAND = Rule(
    "one_operand",
    "A product of two activations has only one of them quantized.",
    f"Measure a scale for the other: {_CALIBRATE}",
)
OUTER_DEQUANTIZE = Rule(
    "outer_dequantize",
    "A layer inside If or Loop reads a tensor that is dequantized outside it.",
    "Export the model without that control flow, or with the Q/DQ inside it.",
)
NOT_INT8 = Rule(
    "not_int8",
    "The layer is quantized to FP8, to 4 bits or in blocks, so it has no INT8 kernel.",
    f"For INT8, start from the float model: {_CALIBRATE}",
)
CONV_TRANSPOSE = Rule(
    "conv_transpose",
    "ConvTranspose is quantized. RTX runs it in float, and per-channel scales have given wrong outputs "
    "(8.2) or no engine on other releases.",
    f"Leave it in float: {BUILD}",
)
NO_INT8_LAYER = Rule(
    "no_int8_layer",
    "The model has Q/DQ nodes, but no layer has them on both inputs.",
    f"Quantize the layers: {_CALIBRATE}",
)

# Operators
INTEGER_OPERATOR = Rule(
    "integer_operator",
    "No TensorRT imports these quantized operators. It takes only Q/DQ around float operators.",
    f"Rewrite them as Q/DQ: {BUILD}",
)
DYNAMIC_OPERATOR = Rule(
    "dynamic_quantization",
    "Dynamic quantization finds its ranges at run time, with operators that no TensorRT imports.",
    f"Recover the weights and measure fixed ranges: {_CALIBRATE}",
)
FAKE_QUANT = Rule(
    "fake_quant", "TensorFlow's FakeQuant nodes were left in the graph.", f"Rewrite them as Q/DQ: {BUILD}"
)
UNSUPPORTED = Rule(
    "unsupported_operator",
    "TensorRT does not support these operators.",
    "Export the model without them (post-processing can run on the CPU), or load a plugin for each.",
)
UNSUPPORTED_SETTING = Rule(
    "unsupported_setting",
    "TensorRT has the operator, but not with these settings.",
    "Export the model with other settings, or use a release that has them.",
)
ANTIALIAS = Rule(
    "unsupported_setting",
    "TensorRT has no antialiased Resize.",
    f"At a fixed input size, rewrite it as matrix products: {BUILD}",
)
RESIZE_MODE = Rule(
    "resize_mode",
    "Resize uses tf_half_pixel_for_nn with a rounding that the parser rejects.",
    f"Use an equivalent mode: {BUILD}",
)
NOT_EVERYWHERE = Rule(
    "not_everywhere",
    "Only some TensorRT releases take these operators or settings.",
    "Pass --target for a verdict on your release.",
)
UNUSED = Rule(
    "unused_node",
    "No output needs these nodes, but the parser reads them too, and refuses them.",
    f"Drop them: {BUILD}",
)
PLUGIN = Rule(
    "plugin",
    "These operators are TensorRT plugins. Whether your release has them is unverified.",
    "Load the plugin library before building, or export the model without them.",
)
NMS_PLUGIN = Rule(
    "nms_plugin",
    "The graph ends in an NMS plugin, which RTX and ONNX Runtime lack, and other releases may.",
    f"Replace it with standard operators that run after the engine: {BUILD}",
)
AFTER_ENGINE = Rule(
    "after_engine",
    "The target lacks these operators. They select detections, so they run on the CPU, after the engine.",
    "Build the engine with quantrt engine, and not from the bundle's model.onnx.",
)
NEW_OPSET = Rule(
    "opset",
    "The opset is newer than the target documents. The parser tries anyway, and may misread an operator.",
    f"Export at an older opset, or lower it to 17 where that is exact: {BUILD}",
)
CONTROL_FLOW = Rule(
    "control_flow",
    "There is quantization inside If, Loop or Scan. RTX can build that, but quantrt build does not "
    "rewrite it, and other releases are unverified.",
    "Export the model without that control flow, or with its body in float.",
)
EMULATED = Rule(
    "emulated_qdq",
    "TensorRT 7 emulates Q/DQ with scale layers, and takes quantized weights only in a network of explicit "
    "precision. Which layers then run in INT8 is unverified.",
    "Build the engine from a bundle's float.onnx and calibration.cache.",
)
OLD_BOARDS = Rule(
    "no_int8_hardware",
    "Jetson Nano, TX1 and TX2 have no INT8, and a Q/DQ model fails to build on them.",
    f"For those boards: {BUILD} --precision fp16",
)

# Well formed, but suspect
UNIT_SCALES = Rule(
    "unit_scales",
    "Every activation scale is 1.0. tf2onnx before 1.8.5 writes that for range_given=False, and the "
    "result is not the model that was trained.",
    f"Export it with a newer tf2onnx, then: {_CALIBRATE}",
)
DOES_NOT_RUN = Rule("does_not_run", "The file does not run in ONNX Runtime on the CPU.", _EXPORT_AGAIN)
SHAPE_MISMATCH = Rule("shape_mismatch", "The shapes of an operator's inputs do not fit.", _EXPORT_AGAIN)
ZERO_OUTPUT = Rule(
    "zero_output",
    "An output is all zeros on the data given.",
    "Check the pre-processing and the export. In PyTorch, fusing a ReLU that follows a residual Add "
    "into the Conv before it has done this.",
)
CONSTANT_OUTPUT = Rule(
    "constant_output",
    "An output does not depend on the data given.",
    "Check the pre-processing, and that the model was calibrated before it was exported.",
)
NON_FINITE_OUTPUT = Rule(
    "non_finite_output",
    "An output holds NaN or infinity on the data given.",
    "Check the pre-processing, and look for an FP16 overflow or a scale of 0.",
)
