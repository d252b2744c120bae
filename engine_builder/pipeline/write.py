"""Write a bundle's graphs, calibration cache and probe samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import quantrt
from engine_builder.data.samples import Samples
from engine_builder.ir.export import write_model
from engine_builder.ir.float_model import Edge, FloatModel, Grid
from engine_builder.quantize.caches.formats import format_tensorrt, header_for
from engine_builder.quantize.caches.scales import complete_scales
from engine_builder.quantize.plan import Plan, edge_tensors
from engine_builder.quantize.portable import float_graph
from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, MODEL, PROBE
from quantrt.runtime.cpu import load_onnxruntime
from quantrt.tensors import Tensors

# JetPack 6's TensorRT. TensorRT accepts only its own version in the header, so engine builds rewrite it.
_CACHE_VERSION = "10.3.0"


def write_graphs(folder: Path, portable: gs.Graph, model: FloatModel) -> gs.Graph:
    """Write the portable and the float model, and return the float graph."""
    write_model(portable, folder / MODEL)
    graph = float_graph(model)
    write_model(graph, folder / FLOAT_MODEL)
    return graph


def write_cache(
    folder: Path, graph: gs.Graph, plan: Plan, grids: Mapping[Edge, Grid], samples: Samples | None
) -> dict[str, float]:
    """Write the calibration cache and return its scales.

    In order of priority, a scale comes from the plan, the source's `grids`, propagation, or measurement on
    `samples`.
    """
    known: dict[str, float] = {}
    own = {edge: grid.scale for edge, grid in grids.items() if grid.scale}
    for by_edge in (own, {edge: entry.scale for edge, entry in plan.activations.items()}):
        widest: dict[str, float] = {}  # A cache has one scale per tensor, so keep the largest.
        for edge, tensor in edge_tensors(graph).items():
            if edge in by_edge and isinstance(tensor, gs.Variable):
                widest[tensor.name] = max(widest.get(tensor.name, 0), by_edge[edge])
        known |= widest
    scales = complete_scales(graph, known, samples, plan.float_layers)
    (folder / CALIBRATION_CACHE).write_bytes(format_tensorrt(scales, header_for(_CACHE_VERSION)).encode())
    return scales


def write_probe(folder: Path, inputs: Sequence[Tensors], outputs: Sequence[Tensors]) -> None:
    """Write the probe samples, with keys `SAMPLE/input/NAME` and `SAMPLE/output/NAME`."""
    arrays: dict[str, Any] = {
        f"{index}/{side}/{name}": values
        for side, samples in (("input", inputs), ("output", outputs))
        for index, tensors in enumerate(samples)
        for name, values in tensors.items()
    }
    np.savez(folder / PROBE, **arrays)


def package_versions() -> dict[str, str]:
    return {
        "quantrt": quantrt.__version__,
        "onnx": onnx.__version__,
        "onnxruntime": load_onnxruntime().__version__,
    }
