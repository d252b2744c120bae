"""Write a bundle's `targets/NAME/` folder: everything an old board needs to build and check its engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_graphsurgeon as gs

from engine_builder.checks.targets import LIMITS, Target, parse_target
from engine_builder.engine.legacy.graph import graph_for
from engine_builder.engine.legacy.probe import write_board_probe
from engine_builder.engine.serving_graph.derive import noise_like
from engine_builder.ir.export import write_model
from engine_builder.quantize.caches.formats import format_tensorrt, header_for
from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, MODEL, TARGETS
from quantrt.errors import InputError
from quantrt.options import Precision
from quantrt.spec import Spec
from quantrt.tensors import Tensors, TensorSpec

SCRIPT, RUNNER = "build-engine.sh", "run.py"
# The script replaces this version with the installed one.
_USUAL_VERSIONS = {
    Target.JETPACK_4_4: "7.1.3",
    Target.JETPACK_4_6: "8.2.1",
    Target.JETPACK_5: "8.5.2",
    Target.TRT_8_5: "8.5.2",
    Target.TRT_8_6: "8.6.2",
    Target.JETPACK_6: "10.3.0",
    Target.JETPACK_7: "10.13.3",
    Target.TRT_10: "10.3.0",
}


def parse_targets(names: Sequence[str]) -> list[Target]:
    targets = list(dict.fromkeys(map(parse_target, names)))
    if target := next((target for target in targets if target not in _USUAL_VERSIONS), None):
        raise InputError(
            f"A bundle needs nothing added for {target}: leave out --target, and run 'quantrt engine' there. "
            f"--target is for: {', '.join(_USUAL_VERSIONS)}."
        )
    return targets


def write_target(
    bundle: Path,
    target: Target,
    precision: Precision,
    graphs: tuple[gs.Graph, gs.Graph],
    scales: Mapping[str, float],
    feeds: Tensors,
    spec: Spec | None = None,
    outputs: Sequence[TensorSpec] = (),
    keep_feeds: bool = True,
) -> None:
    """Write one target's folder. `graphs` holds the float graph and the portable Q/DQ graph.

    Without `keep_feeds`, the probe is noise, so that the folder holds none of the user's data.
    """
    folder, (plain, portable) = bundle / TARGETS / target.value, graphs
    folder.mkdir(parents=True, exist_ok=True)
    write_model(written := graph_for(target, plain, feeds), folder / FLOAT_MODEL)
    probe = feeds if keep_feeds else noise_like(feeds, 0)
    write_board_probe(folder, written, graphs, precision, probe, spec, outputs)
    if precision == Precision.INT8:
        cache = format_tensorrt(scales, header_for(_USUAL_VERSIONS[target]))
        (folder / CALIBRATION_CACHE).write_bytes(cache.encode())
        if LIMITS[target].tensorrt >= (8, 0):  # TensorRT 7 only emulates Q/DQ, in float.
            write_model(graph_for(target, portable, feeds), folder / MODEL)
    script = Path(__file__).with_name(SCRIPT).read_text(encoding="utf-8")
    (folder / SCRIPT).write_bytes(script.replace("@PRECISION@", precision.value).encode())
    (folder / RUNNER).write_bytes(Path(__file__).with_name(RUNNER).read_bytes())
    for name in (SCRIPT, RUNNER):
        (folder / name).chmod(0o755)
