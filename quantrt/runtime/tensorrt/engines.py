"""Stored engines: their keys, records and saved settings, and how to find them."""

import hashlib
import json
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from quantrt.bundle import ENGINES, Bundle
from quantrt.bundle.manifest import Manifest
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.files import cache_folder, read_text, sha256_of, write_whole
from quantrt.options import Precision
from quantrt.runtime.tensorrt.options import EngineOptions, EngineSettings, ShapeRange
from quantrt.tensors import TensorSpec

Flavour = Literal["tensorrt", "rtx"]
MODULES: dict[Flavour, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES: dict[Flavour, str] = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}


class Gpu(BaseModel, frozen=True):
    """Orin Nano, NX and AGX share a name and a compute capability, and differ in the other two fields."""

    name: str
    compute_capability: str
    # None in the records of release 0.1.
    multiprocessors: int | None = None
    memory_gib: int | None = None  # Rounded up: what a Jetson reserves for itself varies.

    def __str__(self) -> str:
        size = f", {self.multiprocessors} multiprocessors, {self.memory_gib} GiB"
        return f"{self.name} (compute capability {self.compute_capability}{size if self.memory_gib else ''})"


class Builder(BaseModel, frozen=True):
    """A TensorRT install and its GPU. A plan loads only where these are identical."""

    flavour: Flavour
    version: str
    gpu: Gpu | None = None  # None for TensorRT-RTX, whose plans are compiled for the GPU when loaded.
    system: str = f"{sys.platform}-{platform.machine()}"

    def __str__(self) -> str:
        return f"{TITLES[self.flavour]} {self.version}"


class Layer(BaseModel, frozen=True):
    """One kernel of the built engine, after fusion, and the types of its first input and output."""

    name: str
    kind: str
    precision: str
    output_precision: str = "unknown"
    is_qdq: bool = False  # A Q, a DQ or a change of scale that fused with nothing.


class Comparison(BaseModel, frozen=True):
    """The engine's worst output against ONNX Runtime's."""

    output: str
    sqnr_db: float
    equal_share: float
    measured_on: Literal["data", "noise"]
    # For rows that a TopK orders: the share of ONNX Runtime's confident boxes that the engine finds too.
    matched_boxes: float | None = None


class Outcome(BaseModel, frozen=True):
    """The result of a build. Kernels are convolutions and matrix multiplications, counted after fusion."""

    float_precision: Precision  # What the layers outside INT8 may run in.
    kernels: int
    int8_kernels: int
    # The tensors of the engine and its tail together, and the shapes that it was built for.
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    profile: dict[str, ShapeRange] = {}
    takes_pixels: bool = False  # uint8 NHWC, RGB or grey.
    batches: bool = False  # Rows along the first axis were seen not to affect one another.
    lacks_int8: bool = False  # INT8 was asked for, and the GPU has none.
    cpu_nodes: list[str] = []
    fp32_nodes: list[str] = []  # They would overflow FP16.
    float_retries: list[str] = []  # They had no INT8 kernel.
    gpu_fallback: list[str] = []  # DLA cannot run them.
    workspace_mib: int | None = None
    layers: list[Layer] = []
    comparison: Comparison | None = None
    notes: list[str] = []


class EngineRecord(Builder, Outcome, frozen=True):
    """`KEY.json`. Add fields with defaults, so that older records keep opening."""

    key: str
    model_sha256: str
    plan_sha256: str
    tail_sha256: str | None = None
    options: EngineOptions

    @property
    def precision(self) -> Precision:
        return self.float_precision if self.lacks_int8 else self.options.precision


@dataclass(frozen=True)
class Engine:
    plan_path: Path
    record: EngineRecord

    @property
    def tail_path(self) -> Path:
        return self.plan_path.with_suffix(".tail.onnx")


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def engine_key(manifest: Manifest, builder: Builder, options: EngineOptions | None = None) -> str:
    """Return the file stem that identifies an engine by its model, builder and options."""
    options = options or EngineOptions.of(manifest)
    digest = digest_of(manifest.model_sha256, builder.model_dump(), options.model_dump())
    return f"{builder.flavour}-{builder.version}-{digest}"


def engine_folder(engine_dir: Path | None) -> Path:
    return cache_folder() / ENGINES if engine_dir is None else engine_dir


def find_engine(
    bundle: Bundle, builder: Builder, engine_dir: Path | None, options: EngineOptions | None = None
) -> Engine | None:
    """Find an intact engine that `builder` built from this bundle, in the engine folder or the bundle."""
    options = options or EngineOptions.of(bundle.manifest)
    key = engine_key(bundle.manifest, builder, options)
    for folder in (engine_folder(engine_dir), bundle.path / ENGINES):
        record_path, plan_path = folder / f"{key}.json", folder / f"{key}.plan"
        if not record_path.is_file():
            continue
        try:
            record = EngineRecord.model_validate_json(read_text(record_path, "engine record"))
            engine = Engine(plan_path, record)
            tail = sha256_of(engine.tail_path) if record.tail_sha256 else None
            found = (key, options, sha256_of(plan_path), tail)
            if found == (record.key, record.options, record.plan_sha256, record.tail_sha256):
                return engine
        except (InputError, OSError, ValueError):
            pass
        warn(f"The engine '{plan_path}' is damaged or unreadable, so it is not used.")
    return None


def why_rebuilt(bundle: Bundle, builder: Builder, engine_dir: Path | None, options: EngineOptions) -> str:
    """Explain why the closest stored engine of this model cannot be reused. Empty if there is none."""
    reasons = []
    for record in _records((engine_folder(engine_dir), bundle.path / ENGINES)):
        same_use = record.options.form == options.form or record.options.recipe != options.recipe
        if record.model_sha256 != bundle.manifest.model_sha256 or not same_use:
            continue
        pairs = [(str(record), str(builder)), (record.system, builder.system)]
        differences = [f"is for {old}, and this is {new}" for old, new in pairs if old != new]
        if (old := record.gpu) and (new := builder.gpu) and old != new:
            is_vague = old == Gpu(name=new.name, compute_capability=new.compute_capability)
            differences.append(
                f"is from an earlier quantrt, which did not record which model of {old.name} it is for"
                if is_vague
                else f"is for {old}, and this is {new}"
            )
        if record.options.recipe != options.recipe:
            differences.append("was built by another release of quantrt")
        elif record.options != options:
            differences.append("has other options")
        reasons += [differences] if differences else []
    return f"The stored engine {min(reasons, key=len)[0]}." if reasons else ""


def _records(folders: tuple[Path, ...]) -> Iterator[EngineRecord]:
    for path in sorted(path for folder in folders for path in folder.glob("*.json")):
        try:
            yield EngineRecord.model_validate_json(read_text(path, "engine record"))
        except (InputError, ValueError):
            continue


def _settings_path(manifest: Manifest, engine_dir: Path | None) -> Path:
    return engine_folder(engine_dir) / f"{digest_of(manifest.model_sha256)}.settings"


def saved_settings(manifest: Manifest, engine_dir: Path | None) -> EngineSettings:
    """Return the settings last given to `quantrt engine` for this model. They survive TensorRT upgrades."""
    path = _settings_path(manifest, engine_dir)
    try:
        return (
            EngineSettings.model_validate_json(read_text(path, "settings"))
            if path.is_file()
            else EngineSettings()
        )
    except ValueError as error:
        raise InputError(f"'{path}' is damaged. Run: quantrt engine BUNDLE --defaults") from error


def save_settings(manifest: Manifest, engine_dir: Path | None, settings: EngineSettings) -> None:
    path = _settings_path(manifest, engine_dir)
    if settings != EngineSettings():
        write_whole(path, settings.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n")
    elif path.exists():
        path.unlink()
