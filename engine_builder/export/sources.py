"""Load the model that the user named, with an example input."""

import copy
import functools
import importlib
import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engine_builder.export.checkpoints import load_weights, weights_only
from engine_builder.export.hub import hub_subject
from engine_builder.export.request import ExportOptions, LoadedModel, explained
from engine_builder.export.routes import is_exported_graph
from engine_builder.export.timm_models import timm_subject
from engine_builder.export.torchvision_models import family_subject, torchvision_subject
from engine_builder.export.wrappers import Fields, example_image, noise
from quantrt.errors import InputError
from quantrt.spec.file import read_spec

_FORMS = (
    "torchvision:NAME, timm:NAME, hf:OWNER/NAME, a Transformers folder, MODULE:CALLABLE, "
    "or a TorchScript or .pt2 file"
)


def open_source(source: Any, request: ExportOptions) -> LoadedModel:
    if not isinstance(source, str | os.PathLike):
        return _own_subject(source, request, borrowed=True)
    text = os.fspath(source)
    kind, _, name = text.rpartition(":")
    if os.path.isfile(text):  # noqa: PTH113 (pathlib raises on a name that is too long)
        return _own_subject(_read_file(Path(text)), request)
    if os.path.isdir(text):  # noqa: PTH112
        return hub_subject(text, request)
    if kind == "hf" and name:
        return hub_subject(name, request)
    if kind == "timm" and name:
        return timm_subject(name, request)
    if kind == "torchvision":
        return torchvision_subject(name, request)
    if kind and all(part.isidentifier() for part in name.split(".")):
        return _own_subject(_call(kind, name, request), request)
    raise InputError(f"There is no file '{text}'. A source is {_FORMS}.")


def _read_file(path: Path) -> Any:
    with explained(f"load '{path}'", "Check that it is complete, and no newer than this PyTorch."):
        names = []
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = [name.rpartition("/")[2] for name in archive.namelist()]
        if "constants.pkl" in names:
            return torch.jit.load(path, map_location="cpu")
        if "archive_format" in names or "serialized_exported_program.json" in names:
            with weights_only(), path.open("rb") as file:
                return torch.export.load(file)
    if path.suffix == ".onnx":
        raise InputError(f"'{path}' needs no export. Give it to quantrt build.")
    raise InputError(
        f"'{path}' is neither TorchScript nor a .pt2 program. If it holds weights, name the model that they "
        "belong to: quantrt export MODULE:CALLABLE --weights FILE. "
        "For an Ultralytics model, run: yolo export model=FILE format=onnx"
    )


def _call(where: str, name: str, request: ExportOptions) -> Any:
    folder, module = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
    sys.path.insert(0, str(folder.resolve()))
    try:
        with explained(
            f"find '{name}' in '{where}'", "Run this in the folder that holds it, or give FILE.py."
        ):
            made = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if isinstance(made, torch.nn.Module | torch.export.ExportedProgram):
            return made
        arguments = {"num_classes": request.num_classes} if request.num_classes else {}
        with explained(
            f"call '{where}:{name}'", "Name a function that needs no arguments and returns the model."
        ):
            return made(**arguments)  # type: ignore[operator]
    finally:
        sys.path.remove(str(folder.resolve()))


def _own_subject(model: Any, request: ExportOptions, *, borrowed: bool = False) -> LoadedModel:
    example = None
    if isinstance(model, torch.export.ExportedProgram):
        example = model.example_inputs[0] if model.example_inputs else None
        model = model.module(check_guards=False)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The source is a {type(model).__name__}, not a torch.nn.Module. Give {_FORMS}.")
    if borrowed:
        with explained("copy the model", "Export a freshly built one, with its weights in a checkpoint."):
            model = copy.deepcopy(getattr(model, "_orig_mod", model))
    if request.weights:
        load_weights(model, Path(request.weights), "Build the model as it was when they were saved.")
    model = model.cpu()
    if not any(map(is_exported_graph, model.modules())):
        model.eval()
    return family_subject(model, request) or LoadedModel(module=model, example=_example(request, example))


def _example(request: ExportOptions, stored: Any) -> tuple[Any, ...]:
    given = request.example
    if sum([given is not None, bool(request.shapes), bool(request.size_hw)]) > 1:
        raise InputError("Give one of --size, --shape and an example, not several.")
    if request.shapes:
        return tuple(noise(shape) for shape in request.shapes)
    if request.size_hw:
        return (example_image(request.size_hw),)
    if given is not None or stored is not None:
        given = stored if given is None else given
        with explained("read the example", "Give a tensor, or a tuple with one for each input."):
            parts = given if isinstance(given, tuple | list) else [given]
            return tuple(torch.as_tensor(part).detach().cpu() for part in parts)
    if request.preset and (size_hw := read_spec(preset=request.preset).usual_size_hw):
        return (example_image(size_hw),)
    raise InputError(
        "The model does not say what input it takes. Give --size HEIGHTxWIDTH for an image, "
        "or --shape 1x32 for each input."
    )


def without_auxiliary_head(module: Any, result: Any) -> Any:
    """Drop the "aux" output of a torchvision segmenter, recognized by its output keys."""
    return (
        Fields(module, ["out"]) if isinstance(result, Mapping) and set(result) == {"out", "aux"} else module
    )
