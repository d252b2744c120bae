"""Checks on tensor types, and on where integer tensors appear."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Severity
from engine_builder.checks.support import quantized_operator_rule
from engine_builder.checks.survey import Survey, type_name
from engine_builder.ir.edit import optional_input, produced_by, producer
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, WEIGHTED

ABSENT_TYPES = ("int16", "uint16", "uint32", "uint64", "uint4", "string", "complex64", "complex128")
_CODE_TYPES_SINCE = {"float8e4m3fn": (10, 0), "int4": (10, 0), "float4e2m1": (11, 0)}
_FLOATS = ("float", "float16")
_ONE_FLOAT_TYPE = (*WEIGHTED, "Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Concat", "PRelu")


def check_codes(survey: Survey) -> Iterator[Hit]:
    """Check the quantized type of each Q and DQ, and where its integers come from."""
    for node in survey.qdq:
        kind = survey.code_type(node)
        if kind == "uint8":
            yield from _check_unsigned(survey, node)
        elif kind == "int32":
            yield Hit(rules.INT32_BIAS, Severity.BLOCKED, node.name)
        elif kind == "int8":
            yield from _check_int8_source(survey, node)
        elif kind and survey.limits.tensorrt < _CODE_TYPES_SINCE.get(kind, (99, 0)):
            yield Hit(rules.CODE_TYPE, Severity.BLOCKED, node.name, kind)


def _check_unsigned(survey: Survey, node: gs.Node) -> Iterator[Hit]:
    zero = survey.values(optional_input(node, 2))
    if node.op == QUANTIZE:
        if zero is None or not zero.any():  # An asymmetric one is reported as that.
            yield Hit(rules.UINT8_CODES, Severity.WRONG, node.name)
    elif isinstance(node.inputs[0], gs.Constant):
        # Before 10 the parser widens the constant before it looks at the type.
        severity = Severity.BLOCKED if survey.limits.tensorrt >= (10, 0) or survey.limits.rtx_gaps else None
        yield Hit(rules.UINT8_TENSOR, severity or Severity.WRONG, node.name)


def _check_int8_source(survey: Survey, node: gs.Node) -> Iterator[Hit]:
    version, maker = survey.limits.tensorrt, producer(node.inputs[0])
    if node.op != DEQUANTIZE or version >= (11, 0):
        return
    if isinstance(node.inputs[0], gs.Constant):
        yield Hit(rules.STORED_INT8, Severity.WARNING, node.name)
    elif maker is not None and maker.op != QUANTIZE and not quantized_operator_rule(maker):
        # The parsers that were read have no Clip for int8.
        severity = Severity.BLOCKED if maker.op == "Clip" else Severity.WARNING
        yield Hit(rules.BETWEEN_PAIR, severity, maker.name, maker.op)


def check_integer_tensors(survey: Survey) -> Iterator[Hit]:
    """Report uint8 tensors and int8 constants in places that TensorRT does not allow."""
    outputs = {tensor.name for tensor in survey.graph.outputs}
    for tensor in survey.graph.inputs:
        if survey.stored_type(tensor) == "uint8":
            readers = (node for node in tensor.outputs if node.op not in ("Cast", "Shape"))
            yield from (Hit(rules.UINT8_TENSOR, Severity.BLOCKED, node.name) for node in readers)
    for node in survey.nodes:
        if node.op in (QUANTIZE, DEQUANTIZE) or quantized_operator_rule(node) or not node.outputs:
            continue
        result = node.outputs[0]
        if node.op == "Cast" and survey.stored_type(result) == "uint8" and result.name not in outputs:
            yield Hit(rules.UINT8_TENSOR, Severity.BLOCKED, node.name)
        operands = node.inputs[:1] if node.op in ("Clip", "Pad") else node.inputs
        reads_int8 = any(isinstance(t, gs.Constant) and survey.stored_type(t) == "int8" for t in operands)
        if reads_int8 and not _is_zero_point(result):
            yield Hit(rules.INT8_CONSTANT, Severity.BLOCKED, node.name, node.op)


def _is_zero_point(tensor: gs.Tensor) -> bool:
    return all(node.op in (QUANTIZE, DEQUANTIZE) and node.inputs[0] is not tensor for node in tensor.outputs)


def check_absent_types(survey: Survey) -> Iterator[Hit]:
    """Report tensor types that TensorRT does not support."""
    for tensor in survey.graph.inputs:
        if (kind := type_name(tensor.dtype)) in ABSENT_TYPES:
            yield Hit(rules.TENSOR_TYPE, Severity.BLOCKED, None, f"the input '{tensor.name}' is {kind}")
    for node in survey.nodes:
        if node.op in (QUANTIZE, DEQUANTIZE) or quantized_operator_rule(node):
            continue
        tensors = [t for t in node.inputs if isinstance(t, gs.Constant)]
        for tensor in [*tensors, *node.outputs] if node.op == "Cast" else tensors:
            if (found := survey.stored_type(tensor)) in ABSENT_TYPES:
                yield Hit(rules.TENSOR_TYPE, Severity.BLOCKED, node.name, str(found))


def check_ranges(survey: Survey) -> Iterator[Hit]:
    for node in survey.nodes:
        if node.op == "Range" and any(survey.stored_type(tensor) == "float16" for tensor in node.inputs):
            yield Hit(rules.HALF_RANGE, Severity.BLOCKED, node.name)


def check_float_types(survey: Survey) -> Iterator[Hit]:
    """Report operators that mix FP16 and FP32. In TensorRT a DQ always has the type of its scale."""
    if not survey.limits.strongly_typed:
        return
    derived: dict[str, str | None] = {}

    def float_type(tensor: gs.Tensor) -> str | None:
        given = producer(tensor) is None or produced_by(tensor, "Cast")
        kind = survey.stored_type(tensor) if given else derived.get(tensor.name)
        return kind if kind in _FLOATS else None

    for node in survey.nodes:
        kinds = [float_type(tensor) for tensor in node.inputs]
        if node.op in _ONE_FLOAT_TYPE and set(kinds) >= set(_FLOATS):
            yield Hit(rules.MIXED_FLOATS, Severity.BLOCKED, node.name)
        source = 1 if node.op in (DEQUANTIZE, "Where") else 0
        if node.outputs and len(kinds) > source and node.op not in (QUANTIZE, "Shape", "ArgMax", "ArgMin"):
            derived[node.outputs[0].name] = kinds[source]
