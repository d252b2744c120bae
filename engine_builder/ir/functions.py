"""Inline a model's local functions."""

from collections.abc import Iterable, Mapping

import onnx
import onnx.inliner

from quantrt.errors import InputError

_MAX_DEPTH = 64

_Attributes = Mapping[str, onnx.AttributeProto]


def inline_functions(source: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model without local functions.

    ONNX's inliner drops a function's default attributes. So each call first gets a copy of its function in
    which every attribute has its value.
    """
    model, binder = onnx.ModelProto(), _Binder(source.functions)
    model.CopyFrom(source)
    binder.bind(model.graph.node, {}, 0)
    del model.functions[:]
    model.functions.extend(binder.copies.values())
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot inline the model's local functions: {error}") from error


class _Binder:
    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self.copies: dict[tuple[object, ...], onnx.FunctionProto] = {}

    def bind(self, nodes: Iterable[onnx.NodeProto], values: _Attributes, depth: int) -> None:
        """Replace references to attributes by `values`, and point each call at its own copy."""
        if depth > _MAX_DEPTH:
            raise InputError(
                f"The model's functions call themselves, or nest over {_MAX_DEPTH} deep. Export it again."
            )
        for node in nodes:
            for attribute in list(node.attribute):
                name = attribute.name
                if not attribute.ref_attr_name:
                    for body in (attribute.g, *attribute.graphs):
                        self.bind(body.node, values, depth + bool(body.node))
                elif attribute.ref_attr_name in values:
                    attribute.CopyFrom(values[attribute.ref_attr_name])
                    attribute.name = name
                else:
                    node.attribute.remove(attribute)  # The operator's own default applies.
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                node.overload = self._copy(key, node, depth).overload
                del node.attribute[:]

    def _copy(self, key: tuple[str, str, str], call: onnx.NodeProto, depth: int) -> onnx.FunctionProto:
        function = self._functions[key]
        values = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        identity = (*key, *(values[name].SerializeToString() for name in sorted(values)))
        if identity not in self.copies:
            copy = onnx.FunctionProto()
            copy.CopyFrom(function)
            del copy.attribute[:], copy.attribute_proto[:]
            self.bind(copy.node, values, depth + 1)
            copy.overload = str(len(self.copies))
            self.copies[identity] = copy
        return self.copies[identity]
