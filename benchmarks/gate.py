"""Print the gate's measures for good bundles and for broken variants of them, over sets of 16 images.

python benchmarks/gate.py IMAGES BUNDLE...
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.data.samples import open_samples
from engine_builder.evaluate.gate import SQNR, Gate, gate_limits
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.edit import Editor, bypass, produced_by, tidy
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.normalize.steps import normalize
from quantrt.bundle import FLOAT_MODEL, Bundle
from quantrt.bundle.manifest import Accuracy
from quantrt.spec.pipeline import Pipeline

SET_SIZE = 16


def lose_relus(graph: gs.Graph) -> bool:
    clamps = [n for n in graph.nodes if n.op in ("Relu", "Clip") and produced_by(n.inputs[0], "Conv")]
    for node in clamps:
        bypass(graph, node)
    return bool(clamps)


def fuse_relu_ahead_of_adds(graph: gs.Graph) -> bool:
    editor = Editor(graph)
    adds = [node for node in graph.nodes if node.op == "Add" and produced_by(node.inputs[0], "Conv")]
    for node in adds:
        node.inputs[0] = editor.add("Relu", "early", [node.inputs[0]])
    return bool(adds)


def halve_scores(graph: gs.Graph) -> bool:
    """Halve each Sigmoid that no layer follows; where objectness and class multiply, only the first."""
    editor = Editor(graph)
    last = [n for n in graph.nodes if n.op == "Sigmoid" and n.outputs[0].outputs[0].op != "Mul"]
    for node in last[::2]:
        editor.insert_after(node, "Mul", "half", editor.constant("half", 0.5, np.float32))
    return bool(last)


FAULTS: dict[str, Callable[[gs.Graph], bool]] = {
    "ReLUs lost": lose_relus,
    "ReLU ahead of Add": fuse_relu_ahead_of_adds,
    "scores halved": halve_scores,
}


def row(bundle: Bundle, variant: str, results: list[Accuracy]) -> str:
    values: dict[str, list[float]] = {}
    for measure in (m for result in results for m in result.measures if m.name != SQNR):
        values.setdefault(measure.name, []).append(measure.value)
    spans = ", ".join(f"{name} {min(own):.2f}-{max(own):.2f}" for name, own in values.items())
    return f"| {bundle.name} | {variant} | {' '.join(result.verdict for result in results)} | {spans} |"


def measure(bundle: Bundle, images: Path) -> None:
    manifest = bundle.manifest
    assert manifest.spec is not None
    pipeline = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs)
    samples = open_samples(images, manifest.inputs, pipeline)
    sets = [
        replace(samples, items=samples.items[at : at + SET_SIZE]) for at in range(0, len(samples), SET_SIZE)
    ]
    source = Runner(normalize(load_graph(Path(manifest.source.path)), ChangeLog()).reference, fast=True)
    variants = {"as built": load_graph(bundle.model_path)}
    for name, fault in FAULTS.items():
        graph = load_graph(bundle.path / FLOAT_MODEL)
        if manifest.accuracy.verdict == "pass" and fault(graph):
            tidy(graph)
            variants[name] = graph
    for name, graph in variants.items():
        run, limits = Runner(graph, fast=True), gate_limits(manifest.spec.task)
        results = [Gate(pipeline, limits).compare(each.in_full(), source, run) for each in sets]
        print(row(bundle, name, results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    arguments = parser.parse_args()
    print("| Bundle | Variant | Verdicts | Lowest to highest |\n|---|---|---|---|")
    for path in arguments.bundles:
        measure(Bundle.open(path), arguments.images)


if __name__ == "__main__":
    main()
