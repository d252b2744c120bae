"""Verify a new engine against ONNX Runtime on the bundle's probe inputs."""

from typing import Literal

import numpy as np

from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.job import PLAN, TAIL, BuilderRequest
from engine_builder.engine.serving_graph.derive import ServingGraph
from engine_builder.engine.serving_graph.ranking import ranked_outputs, sorted_rows
from engine_builder.engine.serving_graph.stored import read_probes
from engine_builder.ir.sqnr import Agreement
from quantrt.bundle import Bundle
from quantrt.errors import MachineError
from quantrt.options import Precision
from quantrt.runtime.tensorrt.engines import Comparison
from quantrt.runtime.tensorrt.execution import Execution, open_execution
from quantrt.runtime.tensorrt.plans import PlanFile
from quantrt.runtime.tensorrt.tail import Tail
from quantrt.tensors import Tensors
from quantrt.vision.decoders.base import BoxDecoder
from quantrt.vision.results import Detections, paired_iou

# Minimum signal-to-noise ratio in dB, or share of equal integers. These catch a wrong engine, not a
# less accurate one: two correct INT8 runs already differ by about as much as INT8 differs from float.
_MINIMUM = {Precision.FP32: (40.0, 0.99), Precision.FP16: (20.0, 0.95), Precision.INT8: (6.0, 0.75)}
# Minimum share, weighted by score, of ONNX Runtime's confident boxes that an engine with ranked rows finds.
_MINIMUM_BOXES = {Precision.FP32: 0.9, Precision.FP16: 0.75, Precision.INT8: 0.5}
_CONFIDENT_SCORE, _SAME_OBJECT_IOU = 0.4, 0.5


def probe_inputs(job: BuilderRequest) -> tuple[list[Tensors], Literal["data", "noise"]]:
    """Return the bundle's probe inputs if they fit the engine's profile, otherwise seeded noise."""
    return read_probes(Bundle(job.bundle, job.manifest), job.options)


def compare_engine(
    kit: Toolkit,
    probes: list[Tensors],
    wanted: list[Tensors],
    precision: Precision,
    measured_on: Literal["data", "noise"],
    serving: ServingGraph | None = None,
) -> Comparison:
    """Run the engine and return its worst output. Raise MachineError if it is too far from `wanted`.

    Any rounding reorders the rows after a TopK. Given `serving`, those outputs are compared sorted, and then
    as decoded boxes.
    """
    assert kit.open_stream is not None
    settings = kit.job.options.settings
    file = PlanFile(
        kit.scratch / PLAN, dla_core=settings.dla_core, fix="Free some GPU memory, and try again."
    )
    with open_execution(kit.trt, kit.open_stream, file) as execution:
        found = [execution.run(feeds)[0] for feeds in probes]
        if serving and serving.batches and execution.plan.engine.num_optimization_profiles > 1:
            found.append(_in_a_full_batch(execution, probes[0]))
            probes, wanted = [*probes, probes[0]], [*wanted, wanted[0]]
    least_db, least_share = _MINIMUM[precision]
    ranked = ranked_outputs(serving.graph) if serving else {}
    sides = [[sorted_rows(outputs, ranked) for outputs in side] for side in (wanted, found)]
    agreements = {
        name: Agreement.of(*(np.concatenate([one[name].ravel() for one in side]) for side in sides))
        for name in wanted[0]
    }
    name, worst = min(agreements.items(), key=lambda item: (item[1].reaches(least_db, least_share), item[1]))
    if not worst.reaches(least_db, least_share):
        equal = f", with {worst.equal_share:.0%} of the values equal" if worst.is_integer else ""
        raise _wrong_results(
            f"On {measured_on}, its output '{name}' is {worst.sqnr_db:.0f} dB from ONNX Runtime's{equal}, "
            f"and {precision} needs {least_db:.0f} dB"
        )
    matched = _matched_boxes(kit, serving, probes, wanted, found) if serving and ranked else None
    if matched is not None and matched < _MINIMUM_BOXES[precision]:
        raise _wrong_results(
            f"On {measured_on}, it finds {matched:.0%} of ONNX Runtime's confident boxes, "
            f"and {precision} needs {_MINIMUM_BOXES[precision]:.0%}"
        )
    return Comparison(
        output=name,
        sqnr_db=worst.sqnr_db,
        equal_share=worst.equal_share,
        measured_on=measured_on,
        matched_boxes=matched,
    )


def _in_a_full_batch(execution: Execution, feeds: Tensors) -> Tensors:
    """Return the outputs for `feeds` as the last rows of the largest batch, which has kernels of its own."""
    ((name, images),) = feeds.items()
    rows = len(images)
    padding = np.zeros((execution.plan.profile[name].max[0] - rows, *images.shape[1:]), images.dtype)
    batch = {name: np.concatenate([padding, images])}
    execution.run(batch)  # A shape gets its own profile when it recurs.
    return {output: values[-rows:] for output, values in execution.run(batch)[0].items()}


def _wrong_results(evidence: str) -> MachineError:
    return MachineError(
        f"The engine was built but gives wrong results, so it was not kept. {evidence}.\n"
        "Try a higher --precision or another TensorRT. To keep the engine anyway, pass --no-verify."
    )


def _matched_boxes(
    kit: Toolkit, serving: ServingGraph, probes: list[Tensors], wanted: list[Tensors], found: list[Tensors]
) -> float | None:
    """Return the share of confident boxes in `wanted` that `found` has too, or None if there are none."""
    spec = kit.job.manifest.spec
    if spec is None or not isinstance(decoder := spec.decoder, BoxDecoder):
        return None
    tail = Tail(kit.scratch / TAIL) if serving.tail is not None else None

    def boxes(feeds: Tensors, outputs: Tensors) -> Detections:
        outputs = outputs | (tail.run(feeds | outputs) if tail else {})
        values = [one.real_values(outputs[one.name]) for one in serving.outputs]
        return decoder.every_anchor(values, spec.preprocess.size_hw)

    matched = total = 0.0
    for feeds, *sides in zip(probes, wanted, found, strict=True):
        reference, own = (boxes(feeds, outputs) for outputs in sides)
        reference = reference[reference.scores > _CONFIDENT_SCORE]
        own = own[own.scores > _CONFIDENT_SCORE / 2]
        for box, score, class_id in zip(
            reference.boxes_xyxy, reference.scores.tolist(), reference.class_ids, strict=True
        ):
            if paired_iou(box, box) > 0:  # An empty box overlaps nothing, not even itself.
                overlaps = paired_iou(box, own.boxes_xyxy[own.class_ids == class_id])
                matched += score * bool((overlaps >= _SAME_OBJECT_IOU).any())
                total += score
    return round(matched / total, 4) if total else None
