"""Write what `run.py` reads on an old board: the probe, its limits, the spec and the labels."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.engine.legacy.run import agreement
from engine_builder.engine.serving_graph.ranking import ranked_outputs, row_axis
from engine_builder.ir.edit import tensors_read
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.run import Runner
from quantrt.bundle import PROBE
from quantrt.options import Precision
from quantrt.spec import Spec
from quantrt.tensors import Tensors, TensorSpec

# Minimum SQNR in dB, or share of equal integers, against the float model.
_FP32, _FP16 = (40.0, 0.99), (20.0, 0.95)
# An INT8 engine may be this much further from the float model than the bundle's own Q/DQ model is. That also
# holds the cache route, which no gate has seen, near the accuracy that the gate passed.
_INT8_MARGIN_DB, _INT8_MARGIN_SHARE = 6.0, 0.05
# An output of zeros reaches 0 dB at most.
_LEAST_DB = 1.0


def write_board_probe(
    folder: Path,
    written: gs.Graph,
    graphs: tuple[gs.Graph, gs.Graph],
    precision: Precision,
    feeds: Tensors,
    spec: Spec | None,
    outputs: Sequence[TensorSpec],
) -> None:
    """`written` is the folder's float graph; `graphs` holds the bundle's float and Q/DQ graphs."""
    wanted, simulated = (Runner(graph)(feeds) for graph in graphs)
    ranked, varying, limits = ranked_outputs(written), _data_dependent(written), dict[str, Any]()
    for name in (name for name in wanted if name not in varying):
        axis = row_axis(wanted[name].shape, ranked[name]) if name in ranked else None
        db, share = agreement(wanted[name], simulated[name], axis)
        int8 = (
            round(min(max(db - _INT8_MARGIN_DB, _LEAST_DB), _FP16[0]), 1),
            round(min(max(share - _INT8_MARGIN_SHARE, 0.5), _FP16[1]), 3),
        )
        limits[name] = {"fp32": _FP32, "fp16": _FP16, "int8": int8, "sort_axis": axis}
    scales = {one.name: one.model_dump(include={"scale", "zero_point"}) for one in outputs}
    content = {
        "precision": precision.value,
        "inputs": [tensor_spec(one).model_dump(include={"name", "dtype", "shape"}) for one in written.inputs],
        "outputs": [tensor_spec(one).model_dump() | scales.get(one.name, {}) for one in written.outputs],
        "spec": spec.model_dump(mode="json", exclude={"labels"}) if spec else None,
        "limits": limits,
    }
    (folder / "spec.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    if spec and spec.labels:
        (folder / "labels.txt").write_text("\n".join(spec.labels) + "\n", encoding="utf-8")
    arrays: dict[str, Any] = {f"0/input/{name}": values for name, values in feeds.items()}
    arrays |= {f"0/output/{name}": values for name, values in wanted.items()}
    np.savez(folder / PROBE, **arrays)


def _data_dependent(graph: gs.Graph) -> set[str]:
    """Name the tensors whose size depends on the data. TensorRT 8 pads them, so they cannot be compared."""
    names = set[str]()
    for node in graph.nodes:
        if node.op in ("NonMaxSuppression", "NonZero") or any(t.name in names for t in tensors_read(node)):
            names.update(tensor.name for tensor in node.outputs if tensor.name)
    return names
