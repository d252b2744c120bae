"""`manifest.json`: everything about a bundle that is not a graph or an engine.

Every later release must open what this one writes: add fields with defaults, and never rename one.
"""

from typing import Literal

from pydantic import BaseModel, Field

from quantrt.options import Precision
from quantrt.spec import Spec
from quantrt.tensors import Shape, TensorSpec

FORMAT_VERSION = 1


class Source(BaseModel):
    path: str
    sha256: str
    dialects: list[str] = []


class Change(BaseModel):
    """One kind of edit to the source model."""

    name: str
    description: str
    kind: Literal["exact", "lossy"]
    nodes: list[str]
    # The worst output with this change against without it. None when it could not be run.
    output_sqnr_db: float | None = None


class Calibration(BaseModel):
    samples: int
    method: str
    skipped: list[str] = []


class ImportedCache(BaseModel):
    """The cache that `--cache` gave, and how much of the model it covered."""

    path: str
    tensors: int
    layer_inputs: int
    missing: list[str] = []  # Layer inputs that were measured instead.


class Coverage(BaseModel):
    """Convolutions and matrix products of `model.onnx`, and how many have both inputs in INT8."""

    layers: int
    int8_layers: int
    int8_multiply_add_share: float
    float_layers: dict[str, str] = {}  # node name -> why


class Measure(BaseModel):
    """One accuracy metric against the source model, and its threshold, if any."""

    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None
    passed: bool = True
    samples: int | None = None  # How many stand behind the value.
    label: str | None = None  # The class, if the value is that of one class.


class ClassRecall(BaseModel):
    """The share of the source's results of one class that the bundle has too."""

    label: str
    recall: float
    images: int


class Accuracy(BaseModel):
    verdict: Literal["pass", "fail", "unverified"] = "unverified"
    reason: str = "It was not compared with its source."
    samples: int = 0
    measures: list[Measure] = []
    class_agreement: dict[str, float] = {}  # label -> IoU of the two models' masks
    class_recalls: list[ClassRecall] = []  # The classes with enough evidence, from the worst.
    unchecked_classes: list[str] = []  # Found by the source, but too seldom to judge.
    unseen_classes: list[str] = []  # Never found by the source.
    blamed_layers: list[str] = []
    advice: list[str] = []
    stand_in: str | None = None  # Why the reference was not the source file itself, if it was not.


class CostlyNode(BaseModel):
    node: str
    bytes: int
    reason: str


class PredictedCost(BaseModel):
    """The kernels of the INT8 engine and the activation bytes that they move, predicted from the graph.

    The plain figures count only fusions seen in recorded engines. The best case adds the unconfirmed ones.
    """

    target: str
    generation: str  # The TensorRT whose fusion rules were applied.
    kernels: int
    bytes: int
    fp16_kernels: int
    fp16_bytes: int
    kernel_ratio: float
    byte_ratio: float
    best_kernel_ratio: float
    best_byte_ratio: float
    int8_layers: int
    int8_layers_writing_float: int
    reformats: int
    costliest: list[CostlyNode] = []
    warnings: list[str] = []


class AlternativePlan(BaseModel):
    """Another INT8 plan that passed the gate, stored as its difference from the bundle's graphs."""

    label: str = Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")  # Also its file's name.
    sha256: str
    coverage: Coverage
    accuracy: Accuracy
    predicted_cost: PredictedCost | None = None


class Manifest(BaseModel):
    format: Literal["quantrt-bundle"] = "quantrt-bundle"
    format_version: int = FORMAT_VERSION
    source: Source
    model_sha256: str
    precision: Precision
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    # One real input's shapes: they fill the free dimensions when an engine is built.
    sample_shapes: dict[str, Shape] = {}
    spec: Spec | None = None
    found_spec_sha256: str | None = None  # Of `spec.toml`, if the search wrote it.
    changes: list[Change] = []
    measured_on: Literal["data", "noise"] | None = None
    output_sqnr_db: float | None = None
    calibration: Calibration | None = None
    imported_cache: ImportedCache | None = None
    targets: list[str] = []  # The folders under targets/.
    coverage: Coverage
    predicted_cost: PredictedCost | None = None
    alternatives: list[AlternativePlan] = []  # The files under alternatives/.
    accuracy: Accuracy = Accuracy()
    versions: dict[str, str] = {}
