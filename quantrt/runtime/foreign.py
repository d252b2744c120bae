"""Load engines built by other tools: a folder with one engine file and, for images, a `spec.toml`."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from quantrt.bundle import MANIFEST, Bundle
from quantrt.bundle.manifest import Coverage, Manifest, Source
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import BackendChoice, Precision
from quantrt.runtime.select import find_runtime, wants_gpu
from quantrt.runtime.tensorrt.backend import GpuBackend
from quantrt.runtime.tensorrt.plans import PlanFile
from quantrt.spec import Spec
from quantrt.spec.file import SpecDraft, read_spec
from quantrt.spec.inputs import split_inputs
from quantrt.spec.pipeline import Pipeline
from quantrt.spec.ultralytics import drafts_from_metadata, metadata_labels
from quantrt.tensors import FREE

SUFFIXES = (".engine", ".plan", ".trt")
SPEC = "spec.toml"
_LONGEST_PREFIX = 16 << 20


class ForeignBackend(GpuBackend):
    @property
    def max_batch(self) -> int:  # type: ignore[override]
        """The profile's largest batch, if the first axis of every tensor is dynamic; otherwise 1."""
        free = all(spec.shape[:1] == (FREE,) for spec in (*self.inputs, *self.outputs))
        return min(shapes.max[0] for shapes in self.profile.values()) if free else 1


def engine_files(path: Path) -> list[Path]:
    """Return the engine files that `path` is or contains. A bundle has none."""
    if path.is_dir() and not (path / MANIFEST).exists():
        return sorted(one for one in path.iterdir() if one.suffix.lower() in SUFFIXES and one.is_file())
    return [path] if path.suffix.lower() in SUFFIXES and path.is_file() else []


def read_prefix(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the plan's offset, and the length-prefixed JSON metadata that Ultralytics writes before it."""
    with path.open("rb") as file:
        head = file.read(5).ljust(5, b"\0")
        (length,) = struct.unpack("<I", head[:4])
        if head[4:] == b"{" and 2 <= length <= _LONGEST_PREFIX:
            try:
                return 4 + length, dict(json.loads(b"{" + file.read(length - 1)))
            except (ValueError, RecursionError) as error:
                raise InputError(f"'{path}' is cut off or damaged in its metadata. Copy it again.") from error
    if head[0] == 0x08 and head[2] in (0x12, 0x3A, 0x42):  # Protobuf: a small IR version, then a field.
        raise InputError(f"'{path}' is an ONNX model, not an engine. Run: quantrt build MODEL --out BUNDLE")
    return 0, {}


def open_foreign(path: Path, choice: BackendChoice | str) -> tuple[Bundle, ForeignBackend]:
    """Load a prebuilt engine. Return a bundle that describes it, and its backend."""
    file, *others = engine_files(path)
    if others:
        raise InputError(f"'{path}' holds {len(others) + 1} engines. Give each one a folder of its own.")
    offset, metadata = read_prefix(file)
    draft = _read_draft(file.with_name(SPEC), metadata)
    if not wants_gpu(choice):
        raise InputError(
            f"'{file}' is a TensorRT engine, which runs only on an NVIDIA GPU with --backend tensorrt. "
            "For the CPU, build a bundle from its ONNX file."
        )
    builder, open_stream = find_runtime()
    fix = (
        f"An engine loads only on the TensorRT version and the GPU that built it, and this is {builder}. "
        "Build it again here, or build a bundle from its ONNX file."
    )
    backend = ForeignBackend(builder, PlanFile(file, offset, fix=fix), open_stream)
    try:
        digest = sha256_of(file)
        spec = _fit(draft, backend, metadata) if draft else None
        manifest = Manifest(
            source=Source(path=str(file), sha256=digest, dialects=["TensorRT engine"]),
            model_sha256=digest,
            precision=_declared_precision(metadata),
            inputs=sorted(backend.inputs, key=lambda one: spec is not None and one.name in spec.inputs),
            outputs=backend.outputs,
            sample_shapes={name: shapes.opt for name, shapes in backend.profile.items()},
            spec=spec,
            coverage=Coverage(layers=0, int8_layers=0, int8_multiply_add_share=0),
        )
    except BaseException:
        backend.close()
        raise
    return Bundle(path, manifest), backend


def _read_draft(path: Path, metadata: dict[str, Any]) -> SpecDraft | None:
    if path.exists():
        return read_spec(path)
    return next(iter(drafts_from_metadata(metadata).values()), None)


def _declared_precision(metadata: dict[str, Any]) -> Precision:
    """Read the precision from the metadata. A plan does not record it, so the default is FP32."""
    flags = metadata.get("args")
    flags = flags if isinstance(flags, dict) else {}
    return Precision.INT8 if flags.get("int8") else Precision.FP16 if flags.get("half") else Precision.FP32


def _fit(draft: SpecDraft, backend: GpuBackend, metadata: dict[str, Any]) -> Spec:
    """Fit the draft to the engine's image size, and check it on one blank image."""
    (image, sizes), decoder = split_inputs(backend.inputs, draft.spec.inputs), draft.spec.decoder
    preprocess, usual = draft.spec.preprocess.fitted_to(image, None), backend.profile[image.name].opt
    height, width = usual[2:] if preprocess.layout == "NCHW" else usual[1:3]
    preprocess = preprocess.fitted_to(
        image, (draft.usual_size_hw if "imgsz" in metadata else None) or (height, width)
    )
    if decoder is not None:
        decoder = decoder.with_output_names([output.name for output in backend.outputs])
    spec = draft.spec.model_copy(update={"preprocess": preprocess, "inputs": sizes, "decoder": decoder})
    pipeline = Pipeline(spec, image, backend.outputs)
    outputs = backend.run(pipeline.prepare(np.zeros((*preprocess.size_hw, 3), np.uint8))[0])
    classes = decoder.count_classes(pipeline.real_outputs(outputs), preprocess.size_hw) if decoder else None
    if spec.labels and classes not in (None, len(spec.labels)):
        raise InputError(f"The spec lists {len(spec.labels)} labels, but the engine has {classes} classes.")
    offered = (spec.labels, metadata_labels(metadata), draft.usual_labels)
    labels = next((one for one in offered if one and classes in (None, len(one))), [])
    return spec.model_copy(update={"labels": labels})
