"""Export PyTorch and Hugging Face models to ONNX, with a spec. Only this package needs PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine_builder.export.request import Exported, ExportOptions, require

__all__ = ["Exported", "export_model"]


def export_model(
    source: Any,
    out: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    size_hw: tuple[int, int] | None = None,
    shapes: Sequence[Sequence[int]] = (),
    example: Any = None,
    num_classes: int | None = None,
    preset: str | None = None,
    labels: str | os.PathLike[str] | Sequence[str] | None = None,
    force: bool = False,
) -> Exported:
    """Write `out` and its spec, after comparing the file's outputs with PyTorch's.

    `source` is what `quantrt export` takes, or a module or an exported program, which is left unchanged.
    `example` is a tensor or a tuple of them, for inputs that are not float32 or must be real data.
    """
    require("torch")
    from engine_builder.export.run import run_export

    request = ExportOptions(
        out=Path(out),
        weights=None if weights is None else os.fspath(weights),
        size_hw=size_hw,
        shapes=[tuple(shape) for shape in shapes],
        example=example,
        num_classes=num_classes,
        preset=preset,
        labels=os.fspath(labels) if isinstance(labels, os.PathLike) else labels,
        force=force,
    )
    return run_export(source, request)
