"""Build and run INT8 bundles from Python. docs/python-api.md lists the whole public API."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from quantrt._moved import install as _install_old_imports
from quantrt.errors import InputError, MachineError, QuantrtError, VerdictError

if TYPE_CHECKING:
    from quantrt.bundle import Bundle
    from quantrt.options import BackendChoice
    from quantrt.runtime.model import Model, Prediction
    from quantrt.vision.results import (
        Classification,
        Detections,
        Instances,
        Poses,
        RotatedBoxes,
        Segmentation,
    )

# ONNX Runtime reads this once, at import; its Python switch can come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_install_old_imports()

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "Classification",
    "Detections",
    "InputError",
    "Instances",
    "MachineError",
    "Model",
    "Poses",
    "Prediction",
    "QuantrtError",
    "RotatedBoxes",
    "Segmentation",
    "VerdictError",
    "__version__",
    "build",
    "load",
]

# Imported on first use, so that `quantrt --help` does not load NumPy and OpenCV.
_LAZY = {
    "Bundle": "quantrt.bundle",
    **dict.fromkeys(["Model", "Prediction"], "quantrt.runtime.model"),
    **dict.fromkeys(
        ["Classification", "Detections", "Instances", "Poses", "RotatedBoxes", "Segmentation"],
        "quantrt.vision.results",
    ),
}


def load(
    bundle: str | os.PathLike[str],
    *,
    backend: BackendChoice | str = "auto",
    threads: int | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    allow_failed: bool = False,
) -> Model:
    """Open a bundle for inference. On a GPU, this builds the engine if there is none yet.

    Args:
        bundle: A folder written by `build`, or a folder with an engine that another tool built.
        backend: "tensorrt", "onnxruntime", or "auto" for TensorRT wherever there is an NVIDIA GPU.
        threads: ONNX Runtime threads (default: one per core).
        engine_dir: Where engines for this GPU are stored (default: the user's cache folder).
        allow_failed: Open a bundle even if it failed its accuracy gate.

    Raises:
        InputError: The folder is not a bundle.
        VerdictError: The bundle failed its accuracy gate.
        MachineError: The backend cannot run on this machine.
    """
    from quantrt.runtime.model import open_model

    folder = None if engine_dir is None else Path(engine_dir)
    return open_model(
        Path(bundle), backend=backend, threads=threads, engine_dir=folder, allow_failed=allow_failed
    )


def build(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    calib: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    precision: str = "int8",
    engine: str = "auto",
    method: str = "auto",
    effort: str = "default",
    cache: str | os.PathLike[str] | None = None,
    full_cache: bool = False,
    target: str | Sequence[str] = (),
    recovery: bool = True,
    keep_float: str | Sequence[str] = (),
    keep_placement: bool = False,
    gate: bool = True,
    threshold: str | Sequence[str] = (),
    min_sqnr: float | None = None,
    max_samples: int = 1024,
    probe: bool = True,
    spec_check: bool = True,
) -> Bundle:
    """Convert an ONNX model to a bundle, as `quantrt build` does. Each keyword is the flag of that name.

    Args:
        model: An ONNX file, float or quantized.
        out: The bundle folder to write.
        calib: Calibration data: a folder of images, a list file, a video, or an .npz or .npy file.
        preset: The model's family, such as "yolov8". With images in `calib`, it is searched for by default.
        config: A spec file in TOML, with the pre-processing, decoder and labels.
        precision: "int8", "fp16" or "fp32".
        engine: The TensorRT that builds the engine: "auto", "tensorrt", "rtx" or "none".
        method: The calibration method: "auto", "minmax", "percentile", "entropy" or "mse".
        effort: How long to search for an accurate result: "fast", "default" or "best".
        cache: A TensorRT or ONNX Runtime calibration cache to take the ranges from.
        full_cache: Calibrate every activation, for DLA and implicit quantization.
        target: Boards to add build files for, such as "jetpack4.4". The cost is predicted for the first.
        recovery: Equalize channels, correct biases and return sensitive layers to float.
        keep_float: Names of layers to leave in float; * and ? are wildcards.
        keep_placement: Keep the source's Q/DQ pairs where they are, and add none.
        gate: Compare the result with the source on held-out samples.
        threshold: Changes to the gate's thresholds, such as "recall=0.9".
        min_sqnr: Fail below this signal-to-noise ratio, in dB.
        max_samples: The most calibration samples to use, spread evenly over the data.
        probe: Store two samples in the bundle, to check engines with.
        spec_check: Refuse a spec whose results cannot be right. Without it, the verdict is "unverified".

    Returns:
        The bundle, which `load` accepts.

    Raises:
        InputError: A file or an argument is wrong.
        VerdictError: The accuracy gate failed. The bundle is still written, with its report.
        MachineError: TensorRT cannot build the engine on this machine.
    """
    arguments = dict(locals())
    bundle: Bundle = _import_own("engine_builder.pipeline.build").build_from_keywords(arguments)
    return bundle


def _import_own(module: str) -> ModuleType:
    """Import from quantrt's own packages, even if a user's `service.py` comes first on the path."""
    package = module.partition(".")[0]
    spec = PathFinder.find_spec(package, [str(Path(__file__).parents[1])])
    if spec is not None and spec.loader is not None:
        if package not in sys.modules:
            sys.modules[package] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[package])
        elif not hasattr(other := sys.modules[package], "__path__"):
            raise InputError(f"'{other.__file__}' hides quantrt's package '{package}'. Rename that file.")
    return importlib.import_module(module)


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'quantrt' has no attribute '{name}'")
        return getattr(importlib.import_module(_LAZY[name]), name)
