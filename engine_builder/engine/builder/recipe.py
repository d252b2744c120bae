"""The build steps from a bundle to a verified plan. Runs in the builder process."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx_graphsurgeon as gs
from polygraphy.exception import PolygraphyException

from engine_builder.engine.builder import implicit, kernels
from engine_builder.engine.builder.argmax import choose_argmax
from engine_builder.engine.builder.compile import CompileOptions, compile_plan
from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.builder.verify import compare_engine, probe_inputs
from engine_builder.engine.job import PLAN, TAIL
from engine_builder.engine.serving_graph.derive import ServingGraph, derive
from engine_builder.engine.serving_graph.half import Ranges, convert_to_fp16, measure_ranges
from engine_builder.engine.serving_graph.memory import batch_that_fits
from engine_builder.engine.serving_graph.stored import read_facts
from engine_builder.engine.serving_graph.unequalize import remove_equalization
from engine_builder.engine.serving_graph.unquantize import nodes_without_a_kernel, unquantize
from engine_builder.ir.export import serialize, tensor_spec, write_model
from engine_builder.ir.load import load_graph
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, before_layers
from quantrt.bundle import FLOAT_MODEL, MODEL
from quantrt.console import count
from quantrt.errors import InputError, MachineError
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.engines import Layer, Outcome
from quantrt.runtime.tensorrt.options import ShapeRange
from quantrt.runtime.tensorrt.plans import activation_bytes, can_share_memory

_MAX_RETRIES = 8
# A second profile costs a second round of kernel timing, which a batch this small does not repay.
_SMALL_BATCH = 2
# A second build takes minutes, so an engine may need this many times its share of the memory.
_TOLERATED_EXCESS = 2

Value = TypeVar("Value")


@dataclass
class _Build:
    kit: Toolkit
    serving: ServingGraph
    precision: Precision
    ranges: Ranges | None  # None where FP16 is not wanted, or cannot be measured.
    workspace_mib: int | None
    retries: list[str] = field(default_factory=list)
    other_profiles: list[dict[str, ShapeRange]] = field(default_factory=list)


def make_engine(kit: Toolkit) -> Outcome:
    """Build and verify the engine, writing its files to the scratch folder."""
    job, notes = kit.job, list[str]()
    precision = _possible_precision(kit, notes)
    is_implicit = precision == Precision.INT8 and job.options.settings.quantization == "implicit"
    needs_float = job.manifest.precision == Precision.INT8 and (is_implicit or precision != Precision.INT8)
    graph = load_graph(path := job.bundle / (FLOAT_MODEL if needs_float else MODEL))
    samples, cache = implicit.open_data(job) if is_implicit else None, None
    if is_implicit and not job.options.settings.calibrator:
        cache, lacking = implicit.cache_for(job, graph, samples)
        notes += lacking
    probes, measured_on = probe_inputs(job)
    facts, gpu = read_facts(path, job.options, probes), job.builder.gpu
    serving = derive(graph, job.manifest, job.options, probes, facts, gpu.memory_gib if gpu else None)
    serving.notes[:0] = notes
    wants_half = precision != Precision.FP32 and bool(serving.probes)
    ranges = measure_ranges(serving.graph, serving.probes, facts) if wants_half else None
    checked = bool(job.verify and serving.probes and kit.open_stream)
    wanted = facts.outputs_on(serving.graph, serving.probes) if checked else []
    build = _Build(kit, serving, precision, ranges, kit.workspace_mib())
    if is_implicit:
        batches = implicit.batches_of(job, serving, samples) if samples else iter(())
        with implicit.calibrator(kit, cache, batches) as calibrator:
            plan = _compile(build, calibrator)
    else:
        if needs_float:
            remove_equalization(serving.graph)
        if ranges is not None and job.options.settings.dla_core is None:
            serving.notes += choose_argmax(kit, serving.graph, serving.probes[0], ranges.overflowing)
        build.other_profiles = _full_batch_profiles(kit, serving)
        plan = _compile(build, None)
        if _shrink_batch(build, plan):
            plan = _compile(build, None)
    (kit.scratch / PLAN).write_bytes(plan)
    outcome = _describe(build, plan)
    if not checked:
        return outcome
    kit.report("Comparing its outputs with ONNX Runtime's")
    comparison = compare_engine(kit, serving.probes, wanted, precision, measured_on, serving)
    return outcome.model_copy(update={"comparison": comparison})


def _possible_precision(kit: Toolkit, notes: list[str]) -> Precision:
    builder, options = kit.job.builder, kit.job.options
    core = options.settings.dla_core
    if core is not None and core >= kit.dla_cores:
        fix = "Count from 0." if kit.dla_cores else "Orin Nano, Thor and x86 have none. Leave out --dla."
        raise InputError(
            f"--dla is {core}, but {builder} finds {count(kit.dla_cores, 'DLA core')} here. {fix}"
        )
    if options.precision != Precision.INT8:
        return options.precision
    if not kit.has_int8:
        notes.append("This GPU has no INT8 arithmetic, so the engine is FP16.")
        return Precision.FP16
    if options.settings.quantization == "implicit" and not kit.has_calibrators:
        raise InputError(
            f"{builder} has no calibrators and no implicit quantization, which --implicit, --calibrator and "
            "INT8 on DLA need. Run again with --defaults: the bundle's Q/DQ form gives INT8 on the GPU."
        )
    return Precision.INT8


def _shrink_batch(build: _Build, plan: bytes) -> bool:
    """Lower the default batch size if the engine needs far more memory than was estimated."""
    kit, serving, gpu = build.kit, build.serving, build.kit.job.builder.gpu
    is_default = kit.job.options.form == Form.IMAGES and not kit.job.options.settings.max_batch
    if not (is_default and serving.batches and gpu and gpu.memory_gib):
        return False
    ((name, shapes),) = serving.profile.items()
    most, used = shapes.max[0], _read_engine(kit, plan, activation_bytes)
    fitting = batch_that_fits(used // most // _TOLERATED_EXCESS, gpu.memory_gib, most)
    if (fitting := max(fitting, len(serving.probes[0][name]))) >= most:
        return False
    kit.report(f"The engine needs {used >> 20} MiB: building again for a batch of {fitting}")
    serving.notes.append(
        f"The batch size is lowered to {fitting}: {most} images need {used >> 20} MiB, "
        f"and this device has {gpu.memory_gib} GiB. --max-batch overrides that."
    )
    serving.profile = {name: shapes.model_copy(update={"max": (fitting, *shapes.max[1:])})}
    build.other_profiles = _full_batch_profiles(kit, serving)
    return True


def _full_batch_profiles(kit: Toolkit, serving: ServingGraph) -> list[dict[str, ShapeRange]]:
    """Return a profile tuned for the largest batch, where the runtime can switch to it under load."""
    if kit.job.options.form != Form.IMAGES or not serving.batches or not can_share_memory(kit.trt):
        return []
    ((name, shapes),) = serving.profile.items()
    if shapes.max[0] <= _SMALL_BATCH:
        return []
    return [{name: ShapeRange(min=(2, *shapes.min[1:]), opt=shapes.max, max=shapes.max)}]


def _compile(build: _Build, calibrator: object) -> bytes:
    """Build the plan. If a node has no INT8 kernel, retry with that node in float."""
    kit, graph, attempts = build.kit, build.serving.graph, 0
    request = CompileOptions(
        build.serving.profile,
        fp16_flag=kit.has_flags and build.precision != Precision.FP32,
        workspace_mib=build.workspace_mib,
        calibrator=calibrator,
        in_fp32=_overflowing(build),
        other_profiles=build.other_profiles,
    )
    if calibrator is not None:  # One scale for boxes and scores together would zero the scores.
        tail = {node.name for node in graph.nodes} - before_layers(graph)
        request = replace(request, in_float=tail | set(kit.job.manifest.coverage.float_layers))
    while True:
        try:
            return compile_plan(kit, serialize(_typed_graph(build)), request)
        except PolygraphyException:
            names = nodes_without_a_kernel(graph, "\n".join(kit.errors), implicit=calibrator is not None)
            # A calibrator that has used up its data would give the second attempt no scales.
            spent = kit.job.options.settings.calibrator is not None
            if spent or set(names) <= set(build.retries) or (attempts := attempts + 1) > _MAX_RETRIES:
                raise
        kit.start_over()
        kit.report(f"No INT8 kernel for '{names[0]}': building again with it in float")
        build.retries += names
        unquantize(graph, names)
        if calibrator is not None:
            request = replace(request, in_float={*request.in_float, *names})


def _overflowing(build: _Build) -> list[str]:
    """Return the nodes that would overflow FP16, except INT8 layers, whose Q/DQ pairs set their precision."""
    graph, names = build.serving.graph, set(build.ranges.overflowing if build.ranges else ())
    pairs = [node for node in graph.nodes if node.op in (QUANTIZE, DEQUANTIZE)]
    names -= {one.name for node in pairs for one in (node, *node.outputs[0].outputs)}
    return [node.name for node in graph.nodes if node.name in names]


def _typed_graph(build: _Build) -> gs.Graph:
    if build.ranges is None or build.kit.has_flags:
        return build.serving.graph
    try:
        return convert_to_fp16(build.serving.graph, build.ranges)
    except InputError as error:
        build.ranges = None
        build.serving.notes.append(f"FP16 cannot be written into this graph: {error}.")
        return build.serving.graph


def _describe(build: _Build, plan: bytes) -> Outcome:
    kit, serving = build.kit, build.serving
    log = "\n".join(kit.layer_lines)
    layers = kernels.layers_by_rtx_log(log) if kit.job.builder.flavour == "rtx" else _inspect(kit, plan)
    in_int8 = [layer.precision == "int8" for layer in layers if kernels.is_weighted(layer)]
    if serving.tail is not None:
        write_model(serving.tail, kit.scratch / TAIL)
    in_fp16 = build.precision != Precision.FP32 and (kit.has_flags or build.ranges is not None)
    return Outcome(
        float_precision=Precision.FP16 if in_fp16 else Precision.FP32,
        kernels=len(in_int8),
        int8_kernels=sum(in_int8),
        inputs=[tensor_spec(tensor) for tensor in serving.graph.inputs],
        outputs=serving.outputs,
        profile=serving.profile,
        takes_pixels=serving.takes_pixels,
        batches=serving.batches,
        lacks_int8=build.precision != kit.job.options.precision,
        cpu_nodes=[node.name for node in serving.tail.nodes] if serving.tail else [],
        fp32_nodes=_overflowing(build),
        float_retries=build.retries,
        gpu_fallback=kernels.gpu_layers(log) if kit.job.options.settings.dla_core is not None else [],
        workspace_mib=build.workspace_mib,
        layers=layers,
        notes=serving.notes,
    )


def _inspect(kit: Toolkit, plan: bytes) -> list[Layer]:
    as_json = kit.trt.LayerInformationFormat.JSON
    report = _read_engine(kit, plan, lambda e: e.create_engine_inspector().get_engine_information(as_json))
    # The layers of further profiles repeat those of the first.
    return [layer for layer in kernels.layers_by_inspector(str(report)) if "[profile " not in layer.name]


def _read_engine(kit: Toolkit, plan: bytes, read: Callable[[Any], Value]) -> Value:
    trt, core = kit.trt, kit.job.options.settings.dla_core
    runtime = trt.Runtime(kit.logger)
    if core is not None:
        runtime.DLA_core = core
    kit.errors.clear()
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        reason = kit.errors[0] if kit.errors else "none was logged"
        raise MachineError(f"TensorRT cannot load the engine that it has just built.\nFirst error: {reason}")
    value = read(engine)
    del engine  # Before its runtime.
    return value
