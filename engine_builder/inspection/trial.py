"""Run the model on the CPU to find faults that static checks miss."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Severity
from engine_builder.checks.survey import Survey
from engine_builder.ir.edit import STANDARD_DOMAINS
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.run import RunError, Runner, noise_feeds
from quantrt.tensors import FREE, Array, Tensors

_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status|Node \((.*?)\) Op \((\w+)\) \[Shape")
# These fail only by the shapes of their inputs.
_SHAPE_BOUND = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Concat", "Reshape", "Add", "Sub", "Mul", "Div")
_DATA_DEPENDENT = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop")


def check_by_running(survey: Survey, samples: Iterable[Tensors] | None) -> Iterator[Hit]:
    """Run the model on `samples`, or on noise. Output values are checked only on real samples."""
    first: tuple[Tensors, Tensors] | None = None
    nonzero, varying, not_finite, inputs_vary = set[str](), set[str](), set[str](), False
    try:
        run = Runner(survey.graph)
        for feeds in samples or [noise_feeds(survey.graph)]:
            outputs = {name: v for name, v in run(feeds).items() if _is_numbers(v)}
            first = first or (feeds, outputs)
            inputs_vary = inputs_vary or bool(_differing(first[0], feeds))
            varying |= _differing(first[1], outputs)
            nonzero |= {name for name, values in outputs.items() if values.any() or not values.size}
            not_finite |= {name for name, values in outputs.items() if not np.isfinite(values).all()}
    except RunError as error:
        yield from _explain_failure(survey, error, on_data=samples is not None)
        return
    for name in first[1] if first and samples else ():
        if name in not_finite:
            yield Hit(rules.NON_FINITE_OUTPUT, Severity.WARNING, None, f"'{name}'")
        elif name not in nonzero:
            yield Hit(rules.ZERO_OUTPUT, Severity.WARNING, None, f"'{name}'")
        elif inputs_vary and name not in varying:
            yield Hit(rules.CONSTANT_OUTPUT, Severity.WARNING, None, f"'{name}'")


def _is_numbers(values: Array) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _differing(first: Tensors, second: Tensors) -> set[str]:
    return {name for name in first if not np.array_equal(first[name], second[name])}


def _explain_failure(survey: Survey, error: RunError, *, on_data: bool) -> Iterator[Hit]:
    if any(
        node.domain not in (*STANDARD_DOMAINS, "com.microsoft") or "TRT" in node.op for node in survey.nodes
    ):
        return  # Only a plugin could run it, and that is reported with the operators.
    cause = str(error).split("\n")[0].partition(": ")[2]
    found = _FAILED_NODE.search(cause)
    op, node = (found[1] or found[4], found[2] or found[3]) if found else (None, None)
    free = any(FREE in tensor_spec(tensor).shape[1:] for tensor in survey.graph.inputs)
    if op in _SHAPE_BOUND and not _shapes_may_differ(survey):
        yield Hit(rules.SHAPE_MISMATCH, Severity.BLOCKED, node, cause)
    elif free and not on_data:
        yield Hit(rules.DOES_NOT_RUN, Severity.WARNING, node, f"at a guessed size (--calib sets it): {cause}")
    else:
        yield Hit(rules.DOES_NOT_RUN, Severity.WARNING, node, cause)


def _shapes_may_differ(survey: Survey) -> bool:
    """Return whether another input could give the graph's tensors other shapes."""
    specs = map(tensor_spec, survey.graph.inputs)
    steered = any(FREE in spec.shape or spec.dtype in ("int32", "int64") for spec in specs)
    return steered or any(node.op in _DATA_DEPENDENT for node in survey.nodes)
