"""Normalize a source model to a FloatModel: the order of the passes, and their descriptions for users."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import onnx_graphsurgeon as gs

from engine_builder.checks.structure import require_complete_nodes
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.float_model import FloatModel
from engine_builder.ir.fold import fold_constants, remove_identities
from engine_builder.ir.run import can_load
from engine_builder.normalize.dialects.fake_quant import lower_fake_quant
from engine_builder.normalize.dialects.integer import expand_integer_products
from engine_builder.normalize.dialects.lift import lift, with_source_rounding
from engine_builder.normalize.dialects.qoperator import expand_qoperators
from engine_builder.normalize.dialects.reference import with_safe_kernels
from engine_builder.normalize.dialects.repair import (
    refuse_unreadable,
    repair_parameters,
    repair_scale_reductions,
)
from engine_builder.normalize.dialects.weights import (
    dequantize_constants,
    integer_constants,
    repair_weight_scales,
    store_as_integers,
)
from engine_builder.normalize.passes.affine import fold_channel_arithmetic
from engine_builder.normalize.passes.antialias import expand_antialiased_resizes
from engine_builder.normalize.passes.clamps import trim_saturations
from engine_builder.normalize.passes.layout import cancel_transposes, replace_tf_resize_mode
from engine_builder.normalize.passes.nms import replace_nms_plugins
from engine_builder.normalize.passes.opset import lower_opset, raise_opset
from engine_builder.normalize.passes.precision import widen_half_precision
from engine_builder.normalize.passes.saturation import drop_idle_saturations
from engine_builder.normalize.passes.unsigned import widen_uint8_tensors
from quantrt.tensors import Tensors

_EXACT: Literal["exact"] = "exact"
_LOSSY: Literal["lossy"] = "lossy"

# These leave valid ONNX at opset 13 or later, with all quantization written as Q and DQ.
_REWRITES_TO_QDQ = (
    (replace_tf_resize_mode, _EXACT, "Replaced a Resize mode that TensorRT rejects"),
    (repair_scale_reductions, _EXACT, "Moved the reductions behind per-channel scales to the right axes"),
    (remove_identities, _EXACT, "Removed Identity and Dropout nodes"),
    (fold_constants, _EXACT, "Folded constant subgraphs"),
    (repair_parameters, _EXACT, "Repaired the axis, zero point or domain of Q/DQ nodes"),
    (raise_opset, _EXACT, "Raised the opset to 13"),
    (widen_half_precision, _EXACT, "Widened FP16 to FP32"),
    (lower_fake_quant, _EXACT, "Rewrote FakeQuant nodes as Q/DQ"),
    (expand_qoperators, _EXACT, "Rewrote QOperator nodes as Q/DQ"),
    (expand_integer_products, _EXACT, "Rewrote integer convolutions and products as Q/DQ"),
    (repair_weight_scales, _LOSSY, "Replaced weight scales that were zero or not finite"),
)
# These replace what TensorRT refuses in a float graph.
_REWRITES_OF_FLOAT = (
    (widen_uint8_tensors, "Carried uint8 tensors as floats"),
    (expand_antialiased_resizes, "Rewrote antialiased Resize as matrix products"),
)
_REPAIRS = (repair_scale_reductions, repair_parameters, repair_weight_scales)


@dataclass(frozen=True)
class Normalized:
    model: FloatModel
    # What the result is compared with: the source, with its own rounding, repaired so that it runs.
    reference: gs.Graph
    repaired: bool = False  # Whether the source's scales or zero points were unusable as they stood.


def normalize(
    graph: gs.Graph, log: ChangeLog, samples: Iterable[Tensors] | None = None, *, keep_placement: bool = False
) -> Normalized:
    """Convert a graph in any dialect to a FloatModel. Mutates `graph` and records changes in `log`."""
    require_complete_nodes(graph)
    refuse_unreadable(graph)
    description = "Replaced an NMS plugin with standard operators, which have no limit on candidates"
    log.step("replace_nms_plugins", description, _LOSSY, replace_nms_plugins(graph), graph)
    reference, valid = _rewrite_to_qdq(graph, log)
    gc.collect()  # Dropped tensors are in cycles, and would hold on to their weights.
    model = _lift(graph, log)
    if any(not grid.step and not grid.run_time for grid in model.grids.values()):
        reference, valid = graph.copy(), False  # A source with unusable scales is no reference.
    for rewrite, description in _REWRITES_OF_FLOAT:
        log.step(rewrite.__name__, description, _EXACT, rewrite(graph), graph)
    log.step("lower_opset", "Lowered the opset to 17", _EXACT, lower_opset(graph), graph)
    if not keep_placement:
        log.step("cancel_transposes", "Removed pairs of transposes", _EXACT, cancel_transposes(model), graph)
    trim_saturations(model, {})
    # Usually invisible: the Q/DQ pairs that are added later saturate in the same way.
    log.step_if_outputs_change(
        "drop_idle_saturations",
        "Removed clamps that rarely clip",
        drop_idle_saturations(model, samples),
        graph,
    )
    if not keep_placement:
        description = "Folded BatchNorm and per-channel arithmetic into the weights"
        log.step("fold_channel_arithmetic", description, _EXACT, fold_channel_arithmetic(model), graph)
    return Normalized(model, reference, not valid)


def _rewrite_to_qdq(graph: gs.Graph, log: ChangeLog) -> tuple[gs.Graph, bool]:
    """Rewrite all quantization as Q/DQ in place. Return the reference, and whether the source was valid.

    The reference is the unmodified source unless that needed repair, so these passes are checked too.
    """
    source = with_safe_kernels(graph.copy())
    log.latest, valid = log.run(source), True
    for rewrite, kind, description in _REWRITES_TO_QDQ:
        nodes = rewrite(graph)
        valid = valid and not (nodes and rewrite in _REPAIRS)
        log.step(rewrite.__name__, description, kind, nodes, with_safe_kernels(graph) if nodes else graph)
    remove_identities(graph)
    fold_constants(graph)
    reference = source if valid and can_load(source) else graph.copy()
    store_as_integers(reference)
    return reference, valid


def _lift(graph: gs.Graph, log: ChangeLog) -> FloatModel:
    integers = integer_constants(graph)
    steps = dequantize_constants(graph)
    log.step("dequantize_constants", "Stored integer weights and biases as float", _EXACT, integers, graph)
    model = lift(graph, steps)
    restored = [n.name for n in graph.nodes if n.name in model.saturations and n.op == "Relu"]
    log.step_with_variant(
        "restore_activations",
        "Restored the ReLUs implied by unsigned ranges",
        _EXACT,
        restored,
        lambda: with_source_rounding(model, model.grids),
    )
    if model.saturations or model.grids:
        log.latest = log.run(graph)
    return model
