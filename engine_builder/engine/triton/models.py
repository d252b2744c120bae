"""Choose the model file for Triton, and describe its inputs and outputs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from engine_builder.engine import choose_builder
from engine_builder.engine.build import DEFAULT_TIMEOUT_S
from engine_builder.engine.serving_graph.batch import batching_is_exact
from engine_builder.engine.serving_graph.derive import noise_like
from engine_builder.engine.settings import with_digests
from engine_builder.engine.store import ensure_engine
from engine_builder.ir.load import load_graph
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Accuracy
from quantrt.errors import InputError, MachineError
from quantrt.options import EngineChoice, Form, Precision
from quantrt.runtime.cpu import cpu_session
from quantrt.runtime.tensorrt.engines import saved_settings
from quantrt.runtime.tensorrt.machine import find_hardware
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.runtime.tuned import served_engine
from quantrt.tensors import FREE, TensorSpec

_DEPENDENT_ROWS = "Requests cannot be batched: batching changes this model's results. Leave out --max-batch."
_FLOAT_IN_FP32 = (
    "Layers outside INT8 will run in FP32: this backend cannot enable INT8 and FP16 together. "
    "For both, run this on the GPU machine with --format plan."
)
_FIRST_WITH_INT64 = 10


@dataclass(frozen=True, kw_only=True)
class TritonModel:
    backend: Literal["onnxruntime", "tensorrt"]
    file: Path
    precision: Precision
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch: int  # 0: Triton passes each request on as it is.
    dla_core: int | None = None
    accuracy: Accuracy | None = None  # The gate's result, if an alternative plan is exported.
    notes: list[str] = field(default_factory=list)


def onnx_model(bundle: Bundle, max_batch: int | None) -> TritonModel:
    """Describe the bundle's ONNX file for Triton's ONNX Runtime backend."""
    manifest = bundle.manifest
    try:
        session = cpu_session(bundle.model_path, optimize=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise InputError(
            f"ONNX Runtime cannot load '{bundle.model_path}', so Triton's could not either: {error}\n"
            "Use --format plan on the GPU machine."
        ) from error
    # Triton wants an output's sizes exactly as ONNX Runtime infers them, which can be more than a file says.
    inferred = {
        one.name: [n if isinstance(n, int) else FREE for n in one.shape] for one in session.get_outputs()
    }
    outputs = [one.model_copy(update={"shape": tuple(inferred[one.name])}) for one in manifest.outputs]
    if max_batch:
        _check_batches(bundle, [*manifest.inputs, *outputs])
    return TritonModel(
        backend="onnxruntime",
        file=bundle.model_path,
        precision=manifest.precision,
        inputs=manifest.inputs,
        outputs=outputs,
        max_batch=max_batch or 0,
        notes=[_FLOAT_IN_FP32] if manifest.precision is Precision.INT8 else [],
    )


def _check_batches(bundle: Bundle, tensors: list[TensorSpec]) -> None:
    if fixed := next((one for one in tensors if one.shape[:1] != (FREE,)), None):
        raise InputError(
            f"Requests cannot be batched: {fixed} has no dynamic batch size. "
            "Export the model with one, or use --format plan, which makes it dynamic."
        )
    manifest, graph = bundle.manifest, load_graph(bundle.model_path)
    sizes = {one.name: manifest.sample_shapes.get(one.name, one.shape) for one in manifest.inputs}
    ones = {one.name: np.ones((1, *np.abs(sizes[one.name][1:])), one.dtype) for one in manifest.inputs}
    if not batching_is_exact(graph, graph, noise_like(ones, 0), noise_like(ones, 1)):
        raise InputError(_DEPENDENT_ROWS)


def plan_model(bundle: Bundle, max_batch: int | None, engine_dir: Path | None) -> TritonModel:
    """Build and describe the tensor engine of the tuned choice, or else of the bundle's own plan."""
    builder = choose_builder(EngineChoice.TENSORRT) if find_hardware() else None
    if builder is None:
        raise MachineError(
            "A plan is built on the GPU that will run it, and no NVIDIA GPU was found. "
            "Run this in Triton's container on that machine, or use --format onnx."
        )
    settings = with_digests(saved_settings(bundle.manifest, engine_dir), bundle)
    source, served = served_engine(bundle, builder, engine_dir, settings, Form.TENSORS)
    settings = served.settings.model_copy(update={"max_batch": max_batch})
    options = EngineOptions.of(source.manifest, settings, Form.TENSORS, served.precision)
    engine, _ = ensure_engine(source, builder, options, engine_dir, timeout_s=DEFAULT_TIMEOUT_S, verify=True)
    record = engine.record
    if record.cpu_nodes:
        raise InputError(
            f"The node '{record.cpu_nodes[0]}' runs on the CPU, after the engine, so the plan lacks it. "
            "Use --format onnx."
        )
    if max_batch and not record.batches:
        raise InputError(_DEPENDENT_ROWS)
    notes = [f"It loads only in a Triton with {builder}, on {builder.gpu}."]
    notes += [f"Start Triton with the plugin '{plugin}'." for plugin in settings.plugins]
    narrow = int(builder.version.partition(".")[0]) < _FIRST_WITH_INT64
    return TritonModel(
        backend="tensorrt",
        file=engine.plan_path,
        precision=record.precision,
        inputs=[_as_built(one, narrow) for one in record.inputs],
        outputs=[_as_built(one, narrow) for one in record.outputs],
        # A range given with --shape can be narrower than --max-batch.
        max_batch=min(max_batch, *(one.max[0] for one in record.profile.values())) if max_batch else 0,
        dla_core=settings.dla_core,
        accuracy=source.manifest.accuracy,
        notes=notes,
    )


def _as_built(tensor: TensorSpec, narrow: bool) -> TensorSpec:
    return tensor.model_copy(update={"dtype": "int32"}) if narrow and tensor.dtype == "int64" else tensor
