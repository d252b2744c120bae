"""Run all static checks on a graph."""

from collections.abc import Iterator

import onnx
import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Severity
from engine_builder.checks.parameters import check_parameters, check_unit_scales
from engine_builder.checks.support import check_operators, check_quantized_operators, check_release
from engine_builder.checks.survey import Survey, type_name
from engine_builder.checks.tensor_types import (
    ABSENT_TYPES,
    check_absent_types,
    check_codes,
    check_float_types,
    check_integer_tensors,
    check_ranges,
)
from engine_builder.ir.edit import STANDARD_DOMAINS, all_nodes
from engine_builder.ir.load import to_graph
from quantrt.errors import InputError

_KINDS = onnx.defs.OpSchema.AttrType
_PYTHON_TYPES: dict[object, type] = {_KINDS.INT: int, _KINDS.INTS: list, _KINDS.STRING: str}
_CHECKS = (
    check_quantized_operators,
    check_parameters,
    check_codes,
    check_integer_tensors,
    check_absent_types,
    check_float_types,
    check_ranges,
    check_operators,
    check_unit_scales,
    check_release,
)


def check_graph(survey: Survey) -> Iterator[Hit]:
    """Yield the hits of every static check."""
    for check in _CHECKS:
        yield from check(survey)


def require_complete_nodes(graph: gs.Graph) -> None:
    """Raise if a node lacks an input or attribute that its ONNX schema requires."""
    for node in all_nodes(graph):
        standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op, graph.opset)
        if standard and (problem := _schema_problem(node, onnx.defs.get_schema(node.op, graph.opset))):
            raise InputError(f"{node.op} '{node.name}' {problem}. Export the model again.")


def _schema_problem(node: gs.Node, schema: onnx.defs.OpSchema) -> str | None:
    if len(node.inputs) < schema.min_input:
        return f"has {len(node.inputs)} of the {schema.min_input} inputs that it needs"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attrs:
            return f"lacks the attribute '{name}'"
        if name in node.attrs and not isinstance(node.attrs[name], _PYTHON_TYPES.get(attribute.type, object)):
            return f"has an attribute '{name}' of the wrong type"
    return None


def check_unused(model: onnx.ModelProto, survey: Survey) -> Iterator[Hit]:
    """Check dead nodes and initializers, which loading drops but TensorRT's parser still reads."""
    read = {output.name for output in model.graph.output} | set(_names_read(model.graph))
    for tensor in model.graph.initializer:
        if tensor.name not in read and (kind := type_name(tensor.data_type)) in ABSENT_TYPES:
            yield Hit(rules.UNUSED, Severity.BLOCKED, tensor.name, f"an initializer of {kind}")
    ends = [n for n in model.graph.node if n.op_type != "Constant" and read.isdisjoint(n.output)]
    if not ends:
        return
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for node in ends for name in node.output if name)
    graph, used = to_graph(whole), {None, *(node.name for node in survey.nodes)}
    require_complete_nodes(graph)
    for hit in check_graph(Survey(graph, survey.target)):
        # An int8 constant is refused by the builder, which never sees these nodes.
        if hit.severity == Severity.BLOCKED and hit.node not in used and hit.rule != rules.INT8_CONSTANT:
            yield Hit(rules.UNUSED, Severity.BLOCKED, hit.node, hit.rule.problem)


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from filter(None, node.input)
        for attribute in node.attribute:
            yield from _names_read(attribute.g)
