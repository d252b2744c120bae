"""The export steps. Files are moved into place only after they are verified."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine_builder.export.check import MIN_DB, agreement_db, other_input, run_file, run_module
from engine_builder.export.quantized import freeze_quantizers, stop_observers
from engine_builder.export.request import Exported, ExportOptions, LoadedModel, cause_of, explained
from engine_builder.export.routes import Exporter, exporters_for, quietly, write_onnx
from engine_builder.export.sources import open_source, without_auxiliary_head
from engine_builder.export.wrappers import Flat
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.specs.fit import fit_labels, fit_spec
from quantrt.console import working
from quantrt.errors import InputError, QuantrtError, VerdictError
from quantrt.files import write_whole
from quantrt.spec.file import Table, holds_spec, read_spec, spec_beside, spec_text
from quantrt.spec.labels import read_labels
from quantrt.tensors import Tensors, show_shape


def run_export(source: Any, request: ExportOptions) -> Exported:
    out = request.out
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"--out is '{out}'. Name a file that ends in .onnx.")
    asked = _asked_spec(request)
    with working("Loading the model"), quietly():
        subject = open_source(source, request)
    if request.preset and subject.spec:
        raise InputError("This model has its own spec. Drop --preset, and edit the spec after the export.")
    text = spec_text({**subject.spec, **asked}) if subject.spec or asked else None
    spec = spec_beside(out)
    unchanged = text is not None and holds_spec(spec, text)
    if text and spec.exists() and not request.force and not unchanged:
        raise InputError(f"'{spec}' holds another spec. Choose another --out, or replace it with --force.")
    with explained(f"write '{out}'", "Choose a writable place."):
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-")
    with scratch as folder:
        with working("Exporting, and comparing with PyTorch"), quietly():
            exported, results = _export(subject, Path(folder) / "model.onnx")
        if text:
            _check_spec(text, exported.model, results)
            if not unchanged:  # Keep the user's comments.
                write_whole(spec, text.encode())
        elif spec.exists():
            exported.notes.append(f"'{spec}' was there before, and quantrt build will use it.")
        exported.model.replace(out)
    return replace(exported, model=out, spec=spec if text else None)


def _asked_spec(request: ExportOptions) -> Table:
    asked: Table = {}
    if request.preset:
        read_spec(preset=request.preset)  # A misspelling should not wait for the model to load.
        asked["preset"] = request.preset
    if (labels := request.labels) is not None:
        asked["labels"] = read_labels(labels, Path()) if isinstance(labels, str) else list(labels)
    return asked


def _export(subject: LoadedModel, path: Path) -> tuple[Exported, Tensors]:
    module, inputs = subject.module, other_input(subject.example)
    stop_observers(module)
    shapes = ", ".join(show_shape(part.shape) for part in inputs)
    with explained(f"run the model on {shapes}", "Check --size or --shape."), torch.no_grad():
        module = without_auxiliary_head(module, module(*(part.clone() for part in inputs)))
        wanted = run_module(module, inputs)
    if not wanted or not all(np.isfinite(values).all() for values in wanted.values()):
        raise InputError("In PyTorch the model gives NaN, infinity or no tensor at all. Check its weights.")
    flat = Flat(module)
    freeze_quantizers(flat)
    names = subject.input_names or [f"input_{i}" if len(inputs) > 1 else "input" for i in range(len(inputs))]
    exporter, found = _first_working_route(flat, subject.example, inputs, path, names, list(wanted))
    graph = load_graph(path)
    quantized = any(node.op == "DequantizeLinear" for node in graph.nodes)
    decibels, least = (
        agreement_db(module, inputs, wanted, found),
        MIN_DB["quantized" if quantized else "float"],
    )
    if decibels < least:
        raise VerdictError(
            f"The exported model differs from PyTorch: {decibels:g} dB, and the minimum is {least:g}. "
            "Look for Python code that depends on tensor values (if, .item(), NumPy) or is random."
        )
    exported = Exported(
        model=path,
        spec=None,
        inputs=[tensor_spec(tensor) for tensor in graph.inputs],
        outputs=[tensor_spec(tensor) for tensor in graph.outputs],
        exporter=exporter,
        quantized=quantized,
        sqnr_db=decibels,
        notes=[*subject.notes, *_constant_outputs(wanted, quantized)],
    )
    return exported, found


def _first_working_route(
    flat: Flat, example: Any, inputs: Any, path: Path, names: Sequence[str], outputs: Sequence[str]
) -> tuple[Exporter, Tensors]:
    failures = []
    for exporter in exporters_for(flat):
        try:
            write_onnx(flat, tuple(part.clone() for part in example), path, exporter, names, outputs)
            return exporter, run_file(path, names, inputs)
        except (QuantrtError, MemoryError):
            raise
        except Exception as error:  # The exporters raise errors of any type.
            failures.append(f"  {exporter}: {cause_of(error)}")
    fix = "Replace the operation that is named, or export only the part of the model before it."
    raise InputError("\n".join(["PyTorch cannot export this model.", *failures, fix]))


def _constant_outputs(outputs: Tensors, quantized: bool) -> list[str]:
    fix = (
        "Check its calibration, and that no ReLU was fused ahead of a residual add."
        if quantized
        else "Check the weights."
    )
    return [
        f"In PyTorch too, every value of '{name}' is {values.flat[0]:g}. {fix}"
        for name, values in outputs.items()
        if values.size > 1 and values.min() == values.max()
    ]


def _check_spec(text: str, model: Path, results: Tensors) -> None:
    spec = spec_beside(model)
    spec.write_text(text, encoding="utf-8")
    draft = read_spec(spec, where="the model's spec")
    fit_labels(draft, fit_spec(draft, load_graph(model)), results)
