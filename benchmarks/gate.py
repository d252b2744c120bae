"""Print the gate's verdicts for sound bundles and for broken variants of them, over ten seeds.

    python benchmarks/gate.py IMAGES BUNDLE...
    python -m benchmarks.gate --rare-class

IMAGES should not be the bundles' calibration images. Each variant runs once on each image. A seed then draws
64 of the images, holds out 16 as a build does, and applies the gate to the stored results. Wrong specs go
through the spec check first. `--rare-class` instead builds a synthetic inspection model for each seed.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from PIL import Image

import quantrt
from engine_builder.data.samples import Item, Samples, open_samples
from engine_builder.evaluate.classes import ClassSurvey, decode_for_gate
from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.ir.edit import Editor, bypass, produced_by, tidy
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.pipeline.evaluate import open_source
from engine_builder.specs.candidates import preset_candidates, takes_bytes
from engine_builder.specs.check import check_spec, withhold_pass
from engine_builder.specs.trials import trial_images
from quantrt.bundle import FLOAT_MODEL, Bundle
from quantrt.bundle.manifest import Accuracy
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.results import Detections, Segmentation
from quantrt.vision.tasks import task_of

SEEDS, DRAWN, HELD_OUT = range(10), 64, 16
# A broken graph is wrong on every image, so it runs on fewer.
IMAGES_FOR_BROKEN_GRAPHS = 24

Results = dict[Item, Any]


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
    last = [n for n in graph.nodes if n.op == "Sigmoid" and all(r.op != "Mul" for r in n.outputs[0].outputs)]
    for node in last[::2]:
        editor.insert_after(node, "Mul", "half", editor.constant("half", 0.5, np.float32))
    return bool(last)


FAULTS: dict[str, Callable[[gs.Graph], bool]] = {
    "ReLUs lost": lose_relus,
    "ReLU ahead of Add": fuse_relu_ahead_of_adds,
    "scores halved": halve_scores,
}


def clear_classes(result: Any) -> set[int]:
    """Return the classes that a result shows beyond doubt. The gate's own measure of this is not used."""
    if isinstance(result, Detections):
        return set(result.class_ids[result.scores > 0.7].tolist())
    if isinstance(result, Segmentation):
        return set(
            np.flatnonzero(np.bincount(result.label_map.ravel()) > 0.02 * result.label_map.size).tolist()
        )
    return set(np.flatnonzero(result > 0.8).tolist())


def without_class(result: Any, class_id: int) -> Any:
    if isinstance(result, Detections):
        return result[result.class_ids != class_id]
    if isinstance(result, Segmentation):
        return Segmentation(np.where(result.label_map == class_id, 0, result.label_map))
    return np.where(np.arange(len(result)) == class_id, 0, result)


def wrong_specs(pipeline: Pipeline, outputs: Tensors) -> Iterator[tuple[str, Pipeline]]:
    """Yield the spec with the wrong pixel scale, the wrong activation, and each other decoder that fits."""

    def varied(**keys: Any) -> Pipeline:
        return replace(pipeline, spec=pipeline.spec.model_copy(update=keys))

    settings, decoder = pipeline.spec.preprocess, pipeline.decoder()
    if not takes_bytes(pipeline):
        std, name = (255.0, "0 to 1") if settings.std[0] == 1 else (1.0, "0 to 255")
        yield (
            f"pixels from {name}",
            varied(preprocess=settings.model_copy(update={"mean": (0.0,) * 3, "std": (std,) * 3})),
        )
    if isinstance(decoder, Classify) and decoder.activation != "none":
        yield "logits as scores", varied(decoder=decoder.model_copy(update={"activation": "none"}))
    others = {
        each.decoder.type: each for each in reversed(preset_candidates()) if each.decoder.task == decoder.task
    }
    for other in (each for kind, each in others.items() if kind != decoder.type):
        try:
            other.decoder.count_classes(pipeline.real_outputs(outputs), settings.size_hw)
        except quantrt.InputError:
            continue
        yield f"decoder of {other.preset}", varied(decoder=other.decoder)


class Trial:
    """One bundle, its images, and its source's results on them."""

    def __init__(self, bundle: Bundle, images: Path, limit: int) -> None:
        manifest = bundle.manifest
        assert manifest.spec is not None
        self.bundle, self.pipeline = bundle, Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs)
        self.limits = gate_limits(manifest.spec.task)
        self.samples = open_samples(images, manifest.inputs, self.pipeline, limit)
        self.run_source = open_source(Path(manifest.source.path), manifest)
        self.source = self.results(self.run_source, self.samples)

    def results(self, run: Callable[[Tensors], Tensors], samples: Samples) -> Results:
        decoded = (decode_for_gate(self.pipeline, each, run(each.feeds)) for each in samples.in_full())
        return dict(zip(samples.items, decoded, strict=True))

    def draw(self, samples: Samples, count: int, seed: int) -> Samples:
        order = np.random.default_rng(seed).permutation(len(samples))[:count]
        return replace(samples, items=[samples.items[index] for index in order])

    def gate(self, drawn: Samples, results: Results) -> Accuracy:
        decoder = self.pipeline.decoder()
        survey = ClassSurvey(
            {i: task_of(decoder).class_evidence(decoder, self.source[i]) for i in drawn.items}
        )
        rest, held_out = survey.stratify(*drawn.split(HELD_OUT), used=())
        gate = Gate(self.pipeline, self.limits)
        for item in survey.witnesses(rest, held_out).items:
            gate.add_classes(self.source[item], results[item])
        for item in held_out.items:
            gate.add_decoded(self.source[item], results[item])
        return gate.verdict()

    def variants(self) -> Iterator[tuple[str, list[Accuracy]]]:
        built = self.results(Runner(load_graph(self.bundle.model_path), fast=True), self.samples)
        draws = [self.draw(self.samples, DRAWN, seed) for seed in SEEDS]
        yield "as built", [self.gate(drawn, built) for drawn in draws]
        if self.bundle.manifest.accuracy.verdict != "pass":
            return
        yield "rarest class lost", [each for drawn in draws if (each := self.lose_rarest_class(drawn, built))]
        few = self.samples.spread(IMAGES_FOR_BROKEN_GRAPHS)
        for name, fault in FAULTS.items():
            graph = load_graph(self.bundle.path / FLOAT_MODEL)
            if fault(graph):
                tidy(graph)
                broken = self.results(Runner(graph, fast=True), few)
                yield name, [self.gate(self.draw(few, HELD_OUT, seed), broken) for seed in SEEDS]
        for name, pipeline in wrong_specs(self.pipeline, self.run_source(next(iter(few)))):
            yield f"wrong spec: {name}", [self.with_wrong_spec(pipeline, seed) for seed in SEEDS]

    def with_wrong_spec(self, pipeline: Pipeline, seed: int) -> Accuracy:
        """Check the spec, then gate a perfect bundle, which is the most likely to pass."""
        drawn = replace(self.draw(self.samples, HELD_OUT, seed), pipeline=pipeline)
        check = check_spec(pipeline, self.run_source, trial_images(drawn))
        if check.fault:
            return Accuracy(verdict="fail", reason=check.fault)
        gate = Gate(pipeline, self.limits)
        for sample in drawn.in_full():
            gate.add_decoded(*[decode_for_gate(pipeline, sample, self.run_source(sample.feeds))] * 2)
        accuracy = gate.verdict().model_copy(update={"measures": []})
        withhold_pass(accuracy, check.doubt)
        return accuracy

    def lose_rarest_class(self, drawn: Samples, results: Results) -> Accuracy | None:
        """Remove the rarest class or label that is clear in two images or more, if there is one."""
        counts = Counter(each for item in drawn.items for each in clear_classes(self.source[item]))
        _, rarest = min(((count, each) for each, count in counts.items() if count >= 2), default=(0, None))
        if rarest is None:
            return None
        return self.gate(drawn, {item: without_class(results[item], rarest) for item in drawn.items})


def row(bundle: Bundle, variant: str, results: list[Accuracy]) -> str:
    values: dict[str, list[float]] = {}
    for measure in (measure for result in results for measure in result.measures):
        values.setdefault(measure.name, []).append(measure.value)
    spans = ", ".join(f"{name} {min(own):.2f}-{max(own):.2f}" for name, own in values.items())
    verdicts = ", ".join(f"{count} {name}" for name, count in Counter(r.verdict for r in results).items())
    return f"| {bundle.name} | {variant} | {verdicts} | {spans} |"


def rare_class(seed: int, effort: str) -> str:
    """Build an inspection model on 200 images, 4 with a defect, and count what it finds of 50 more."""
    from tests.classifiers import inspection_model, part_image

    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "calib").mkdir()
        for index, place in enumerate(rng.permutation(200)):
            Image.fromarray(part_image(rng, index % 2, index < 4)).save(folder / f"calib/{place:03}.png")
        model, spec = inspection_model(folder)
        try:
            bundle = quantrt.build(
                model, folder / "b", config=spec, calib=folder / "calib", effort=effort, engine="none"
            )
        except quantrt.VerdictError:
            return "fail"
        with quantrt.load(bundle, backend="onnxruntime") as loaded:
            results = [loaded.predict(part_image(rng, index % 2, True)).result for index in range(50)]
    return f"{bundle.manifest.accuracy.verdict} {sum(result.class_ids[0] == 2 for result in results)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--rare-class", action="store_true")
    parser.add_argument("--max-samples", type=int, default=128, help="images to draw from (default: 128)")
    arguments = parser.parse_args()
    if arguments.rare_class:
        for effort in ("fast", "default"):
            print(f"{effort}: {', '.join(rare_class(seed, effort) for seed in SEEDS)}", flush=True)
        return
    if not arguments.bundles:
        parser.error("give IMAGES and at least one BUNDLE, or --rare-class")
    print("| Bundle | Variant | Verdicts | Lowest to highest |\n|---|---|---|---|")
    for path in arguments.bundles:
        trial = Trial(Bundle.open(path), arguments.images, arguments.max_samples)
        for variant, results in trial.variants():
            print(row(trial.bundle, variant, results), flush=True)


if __name__ == "__main__":
    main()
