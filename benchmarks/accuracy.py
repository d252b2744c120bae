"""Simulated INT8 accuracy and predicted engine cost of quantrt, ONNX Runtime and NVIDIA ModelOpt.

    python benchmarks/accuracy.py MODELS --calib IMAGES --data LABELLED --work SCRATCH --modelopt PYTHON
    python benchmarks/accuracy.py MODELS --calib IMAGES --work SCRATCH --memory

MODELS holds NAME/model.onnx or NAME.onnx for the specs in benchmarks/models/NAME.toml.
ModelOpt pins its own onnx, so it needs an environment of its own:

    pip install torch nvidia-modelopt==0.49.0 onnx==1.21.0 onnxruntime==1.30.0 onnx-graphsurgeon \\
        polygraphy onnxconverter-common onnxscript onnxslim lief cppimport
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from engine_builder.data.samples import list_files, open_samples
from engine_builder.evaluate.labels.data import image_paths, open_data
from engine_builder.evaluate.labels.scoring import Scorer, find_ground_truth
from engine_builder.evaluate.result import Score
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.pipeline.options import BuildOptions
from engine_builder.pipeline.prepare import PreparedModel, prepare
from engine_builder.quantize.cost import predict_cost
from quantrt.bundle import MODEL, Bundle
from quantrt.console import note, say
from quantrt.errors import InputError, QuantrtError
from quantrt.runtime.cpu import cpu_session
from quantrt.vision.images import read_image

HERE = Path(__file__).resolve().parent
SPECS = {path.stem: path for path in sorted((HERE / "models").glob("*.toml"))}
EFFORTS = {"quantrt": "default", "quantrt-fast": "fast"}
TOOLS = [*EFFORTS, "ort-minmax", "ort-percentile", "ort-entropy", "modelopt"]
COSTS = {"cpu_s": "CPU s", "wall_s": "Wall s", "peak_mb": "Peak MB"}


def model_file(name: str, options: argparse.Namespace) -> Path:
    nested = options.models / name / "model.onnx"
    return nested if nested.exists() else options.models / f"{name}.onnx"


def measure(command: Sequence[object], folder: Path) -> dict[str, float]:
    wrapped = [sys.executable, HERE / "accuracy_cost.py", folder / "log.txt", *command]
    cold = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
    return json.loads(subprocess.check_output(list(map(str, wrapped)), env=cold))


def new_folder(name: str, options: argparse.Namespace) -> Path:
    options.work.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}.", dir=options.work)).resolve()


def build(name: str, effort: str, calib: Path, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    flags = ["--config", SPECS[name], "--calib", calib, "--effort", effort, "--engine", "none"]
    command = [sys.executable, "-m", "quantrt", "build", model_file(name, options), *flags]
    return measure([*command, "--out", folder / "bundle"], folder)


def quantize(
    name: str, tool: str, prepared: PreparedModel, folder: Path, options: argparse.Namespace
) -> dict[str, float]:
    """Quantize with another tool. It gets pre-processed inputs, so image decoding is not in its cost."""
    inputs, samples = folder / "inputs.npy", open_samples(options.calib, prepared.inputs, prepared.pipeline)
    np.save(inputs, np.concatenate([feeds[prepared.inputs[0].name] for feeds in samples]))
    python = options.modelopt if tool == "modelopt" else sys.executable
    arguments = [tool, model_file(name, options), inputs, folder / MODEL]
    cost = measure([python, HERE / "accuracy_others.py", *arguments], folder)
    inputs.unlink()
    return cost


def score(model: Path, prepared: PreparedModel, options: argparse.Namespace) -> Score:
    notes: list[str] = []
    samples = open_data(options.data, prepared.inputs, prepared.pipeline, None, options.max_samples, notes)
    truth = find_ground_truth(prepared.pipeline, options.data, image_paths(samples), None, notes)
    if truth is None:
        raise InputError(f"'{options.data}' has no labels for {prepared.source.path}. See docs/accuracy.md.")
    scorer, source, session = (
        Scorer(prepared.pipeline, truth),
        Runner(prepared.reference, fast=True),
        cpu_session(model),
    )
    names = [output.name for output in prepared.outputs]
    for sample in samples.in_full():
        scorer.add(
            sample, source(sample.feeds), dict(zip(names, session.run(names, sample.feeds), strict=True))
        )
    if (labelled := scorer.scores(notes)) is None:
        raise InputError(notes[-1])
    return labelled.scores[0]


def predicted(model: Path, source: Path) -> list[str]:
    """Bytes and kernels as shares of the source's in FP16: with the confirmed fusions, then at best."""
    cost = predict_cost(load_graph(model), baseline=load_graph(source))
    return [
        f"{cost.byte_ratio:.2f} / {cost.best_byte_ratio:.2f}",
        f"{cost.kernel_ratio:.2f} / {cost.best_kernel_ratio:.2f}",
    ]


def accuracy_rows(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    prepared = prepare(BuildOptions(model=model_file(name, options), out=options.work, config=SPECS[name]))
    quantized, first = bool(prepared.model.grids), True
    for tool in (tool for tool in options.tools if tool in EFFORTS or not quantized):
        folder, ours = new_folder(f"{name}.{tool}", options), tool in EFFORTS
        note(f"{name}: {tool}, in {folder}")
        if ours:
            cost, model = (
                build(name, EFFORTS[tool], options.calib, folder, options),
                folder / "bundle" / MODEL,
            )
        else:
            cost, model = quantize(name, tool, prepared, folder, options), folder / MODEL
        if not model.exists():
            yield [name, tool, f"exit status {cost['status']}: see {folder / 'log.txt'}", *[""] * 7]
            continue
        scored = score(model, prepared, options)
        if first:
            yield [name, "source", f"{scored.source.value:.2f} {scored.name}", *[""] * 7]
        first, gate = False, Bundle.open(model.parent).manifest.accuracy.verdict if ours else "none"
        figures = [f"{scored.bundle.value:.2f}", scored.difference.show(signed=True), gate]
        yield [
            name,
            tool,
            *figures,
            *predicted(model, model_file(name, options)),
            *(f"{cost[key]:.0f}" for key in COSTS),
        ]


def derive_images(calib: Path, number: int, folder: Path) -> None:
    """Write `number` crops, mirrored on alternate rounds. Plain copies would be dropped as duplicates."""
    files, rng = list_files(calib), np.random.default_rng(0)
    folder.mkdir()
    for index in range(number):
        rgb = read_image(files[index % len(files)])
        (top, left), (bottom, right) = rng.integers(1, np.array(rgb.shape[:2]) // 8 + 2, (2, 2))
        cropped = rgb[top:-bottom, left:-right][:, :: -1 if index // len(files) % 2 else 1]
        Image.fromarray(cropped).save(folder / f"{index:05}.jpg", quality=95)


def memory_rows(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    peaks = []
    for number in options.memory or (64, 640):
        folder = new_folder(f"{name}.{number}", options)
        derive_images(options.calib, number, folder / "images")
        cost = build(name, "default", folder / "images", folder, options)
        if not (folder / "bundle").exists():
            raise InputError(f"The build failed. See {folder / 'log.txt'}.")
        peaks.append(cost["peak_mb"])
        yield [name, str(number), *(f"{cost[key]:.0f}" for key in COSTS), f"{peaks[-1] / peaks[0]:.2f}"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", type=Path)
    add("--calib", type=Path, required=True, help="calibration images, with no masks among them")
    add("--data", type=Path, help="labelled images, as quantrt eval takes them")
    add("--work", type=Path, required=True, help="folder for models and logs")
    add("--modelopt", type=Path, metavar="PYTHON", help="a Python that has ModelOpt")
    add("--only", nargs="+", choices=SPECS, help="run only these models")
    add("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    add("--max-samples", type=int, help="score on fewer images")
    add(
        "--memory",
        nargs="*",
        type=int,
        metavar="N",
        help="build YOLOX from 64 and 640 images, or from N...",
    )
    options = parser.parse_args()
    if options.memory is None and options.data is None:
        parser.error("give --data, or --memory")
    if (
        options.memory is None
        and "modelopt" in options.tools
        and not (options.modelopt and options.modelopt.exists())
    ):
        parser.error("give --modelopt PYTHON, or leave modelopt out of --tools")
    return options


def main() -> None:
    options = parse_options()
    if options.memory is None:
        rows, names = (
            accuracy_rows,
            options.only or [name for name in SPECS if model_file(name, options).exists()],
        )
        headings = [
            "Model",
            "Tool",
            "Score",
            "Change (95% interval)",
            "Gate",
            "Predicted bytes",
            "Predicted kernels",
        ]
        headings += COSTS.values()
    else:
        rows, names = memory_rows, options.only or ["yolox_nano"]
        headings = ["Model", "Images", *COSTS.values(), "Peak over the first"]
    if not names:
        raise InputError(f"'{options.models}' holds none of: {', '.join(SPECS)}.")
    say(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in (row for name in names for row in rows(name, options)):
        say(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    try:
        main()
    except QuantrtError as error:
        sys.exit(f"error: {error}")
