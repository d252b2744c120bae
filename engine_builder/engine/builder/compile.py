"""Call TensorRT's builder through Polygraphy."""

import glob
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polygraphy.backend import trt as loaders

from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.job import TIMINGS
from quantrt.runtime.tensorrt.options import ShapeRange


@dataclass(frozen=True)
class CompileOptions:
    profile: Mapping[str, ShapeRange]
    fp16_flag: bool
    workspace_mib: int | None
    calibrator: Any = None
    # Nodes that a weakly typed build must keep out of FP16, and out of INT8.
    in_fp32: Collection[str] = ()
    in_float: Collection[str] = ()
    # Further profiles within the first, whose kernels are chosen for other shapes.
    other_profiles: Sequence[Mapping[str, ShapeRange]] = ()


def compile_plan(kit: Toolkit, model: bytes, request: CompileOptions) -> bytes:
    """Build a serialized engine. On failure, raise PolygraphyException; `kit.errors` has the reasons."""
    trt, dla_core = kit.trt, kit.job.options.settings.dla_core
    kit.errors.clear()
    kit.layer_lines.clear()
    builder, network, parser = loaders.network_from_onnx_bytes(model)
    # Without Q/DQ layers, the INT8 flag would ask for a calibrator.
    has_qdq = any(layer.type == trt.LayerType.DEQUANTIZE for layer in network)
    constrained = kit.has_flags and _constrain(trt, network, request)
    limit = request.workspace_mib
    config = loaders.CreateConfig(
        profiles=[_profile(one) for one in (request.profile, *request.other_profiles)],
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
        int8=kit.has_flags and (has_qdq or request.calibrator is not None),
        fp16=request.fp16_flag,
        calibrator=request.calibrator,
        precision_constraints="prefer" if constrained else None,
        memory_pool_limits={trt.MemoryPoolType.WORKSPACE: limit << 20} if limit else None,
        use_dla=dla_core is not None,
        allow_gpu_fallback=dla_core is not None,
        progress_monitor=kit.progress_monitor(),
    )(builder, network)
    if dla_core is not None:
        config.DLA_core = dla_core  # Polygraphy always takes core 0.
    timings = _attach_timings(kit, config) if kit.job.builder.flavour == "tensorrt" else None
    plan = bytes(loaders.engine_bytes_from_network((builder, network, parser), config))
    if timings is not None:
        (kit.scratch / TIMINGS).write_bytes(bytes(timings.serialize()))
    return plan


def _profile(ranges: Mapping[str, ShapeRange]) -> Any:
    profile = loaders.Profile()
    for name, shapes in ranges.items():
        # Polygraphy reads these names as wildcard patterns.
        profile.add(glob.escape(name), min=shapes.min, opt=shapes.opt, max=shapes.max)
    return profile


def _constrain(trt: Any, network: Any, request: CompileOptions) -> bool:
    constrained = False
    for layer in network:
        if layer.name not in request.in_fp32 and layer.name not in request.in_float:
            continue
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        # Layers on sizes and indices refuse a float precision.
        if all(output.dtype == trt.DataType.FLOAT for output in outputs):
            half = request.fp16_flag and layer.name not in request.in_fp32
            layer.precision = trt.DataType.HALF if half else trt.DataType.FLOAT
            for index, output in enumerate(outputs):
                if not output.is_network_output:
                    layer.set_output_type(index, layer.precision)
            constrained = True
    return constrained


def _attach_timings(kit: Toolkit, config: Any) -> Any:
    """Attach the timing cache, replacing a damaged one. Polygraphy would silently keep it."""
    path = kit.scratch / TIMINGS
    for content in (path.read_bytes() if path.exists() else b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
        kit.errors.clear()
        kit.start_over()
    return None
