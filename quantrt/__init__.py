"""Run quantrt bundles from Python: `quantrt.load(bundle).predict(image)`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from quantrt import _moved
from quantrt.errors import InputError, MachineError, QuantrtError, VerdictError

if TYPE_CHECKING:
    from quantrt.options import BackendChoice
    from quantrt.runtime.model import Model

# ONNX Runtime reads this once, at import; its Python switch can come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_moved.install()

__version__ = "0.1.0"
__all__ = ["InputError", "MachineError", "QuantrtError", "VerdictError", "__version__", "load"]


def load(
    bundle: str | os.PathLike[str],
    *,
    backend: BackendChoice | str = "auto",
    threads: int | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    allow_failed: bool = False,
) -> Model:
    """Open a bundle on `backend`: "auto", "tensorrt" or "onnxruntime". `threads` is ONNX Runtime's.

    One that failed its accuracy gate raises VerdictError, unless `allow_failed`.
    """
    from pathlib import Path

    from quantrt.runtime.model import open_model

    folder = None if engine_dir is None else Path(engine_dir)
    return open_model(
        Path(bundle), backend=backend, threads=threads, engine_dir=folder, allow_failed=allow_failed
    )
