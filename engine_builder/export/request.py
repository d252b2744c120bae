"""The options, intermediate model and result of an export. Does not import PyTorch."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantrt.errors import InputError, MachineError, QuantrtError
from quantrt.spec.file import Table
from quantrt.tensors import Shape, TensorSpec


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    out: Path
    weights: str | None
    size_hw: tuple[int, int] | None
    shapes: Sequence[Shape]
    example: Any
    num_classes: int | None
    preset: str | None
    labels: str | Sequence[str] | None
    force: bool

    def picture_hw(self, usual_hw: tuple[int, int]) -> tuple[int, int]:
        if self.shapes or self.example is not None:
            raise InputError("This model takes one image. Give its size with --size HEIGHTxWIDTH alone.")
        return self.size_hw or usual_hw


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A tensor-to-tensor module with its example input and spec."""

    module: Any
    example: tuple[Any, ...]
    input_names: Sequence[str] = ()
    spec: Table = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Exported:
    model: Path
    spec: Path | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    exporter: str
    quantized: bool
    # The worst output against PyTorch's, on an input other than the traced one.
    sqnr_db: float
    notes: list[str]


def require(*packages: str) -> None:
    """Raise MachineError unless these optional packages are installed."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise MachineError(
                f"This export needs {package}, which is not installed. "
                "In quantrt's folder, run: pip install '.[export]'"
            )


def cause_of(error: BaseException) -> str:
    """Return the root cause in one line, without PyTorch's pages of advice and graph dumps."""
    while error.__cause__ is not None and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@contextmanager
def explained(action: str, fix: str) -> Iterator[None]:
    """Convert any exception from user code or PyTorch to an InputError that names `action` and `fix`."""
    try:
        yield
    except (QuantrtError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot {action}. {cause_of(error)}\n{fix}") from error
