"""Load torchvision models, by name or as instances, with the spec of their family."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from engine_builder.export.checkpoints import load_weights
from engine_builder.export.detection_heads import detector_subject
from engine_builder.export.preprocessing import crop_keys, filter_named, measure, stretch_note
from engine_builder.export.request import ExportOptions, LoadedModel, explained, require
from engine_builder.export.wrappers import Fields, example_image
from quantrt.console import advice
from quantrt.errors import InputError
from quantrt.spec.file import Table

_IMAGENET: Table = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
_SEGMENTER_HW = (520, 520)
_MISMATCH_FIX = (
    "Give --num-classes if it was trained on other classes. "
    "If it was built with other options, export it as MODULE:CALLABLE."
)


def torchvision_subject(name: str, request: ExportOptions) -> LoadedModel:
    require("torchvision")
    from torchvision import models

    names = [
        n
        for kind in (models, models.quantization, models.detection, models.segmentation)
        for n in models.list_models(kind)
    ]
    if (name := name.lower()) not in names:
        raise InputError(f"torchvision has no image model '{name}'.{advice(name, names)}")
    published = models.get_model_weights(name)
    chosen = _published_weights(published, request.weights)
    model = _build(name, chosen, request)
    if request.weights and not chosen:
        load_weights(model, Path(request.weights), _MISMATCH_FIX)
    known = chosen or published.DEFAULT
    subject = family_subject(model.eval(), request) or _classifier_subject(model, known.transforms(), request)
    if request.num_classes in (None, len(known.meta["categories"])):
        subject = replace(subject, spec={"labels": known.meta["categories"], **subject.spec})
    if not request.weights:
        random = "The weights are random. Give --weights DEFAULT, or a checkpoint."
        subject = replace(subject, notes=[random, *subject.notes])
    return subject


def _published_weights(published: Any, weights: str | None) -> Any:
    if weights is None or os.path.exists(weights):  # noqa: PTH110
        return None
    if weights.upper() not in published.__members__:
        known = ", ".join(published.__members__)
        raise InputError(f"--weights '{weights}' is not a file or one of torchvision's: {known}.")
    return published[weights.upper()]


def _build(name: str, chosen: Any, request: ExportOptions) -> Any:
    from torchvision import models

    builder = models.get_model_builder(name)
    options: Table = {"weights": chosen, "progress": False}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # It would be downloaded only to be overwritten.
    if name.startswith("quantized_"):
        options["quantize"] = True
    if request.num_classes:
        options["num_classes"] = request.num_classes
    fix = "Published weights need the network and fix the number of classes. --weights also takes a file."
    with explained(f"build torchvision's {name}", fix), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return builder(**options)


def family_subject(model: Any, request: ExportOptions) -> LoadedModel | None:
    """Prepare an instance of a torchvision detector or segmenter class. Return None for other models."""
    families = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("torchvision.")}
    if families & {"SSD", "RetinaNet"}:
        return detector_subject(model, request, is_ssd="SSD" in families)
    if families & {"GeneralizedRCNN", "FCOS"}:
        raise InputError(
            f"quantrt has no decoder for torchvision's {type(model).__name__}. "
            "Of its detectors, SSD, SSDlite and RetinaNet export."
        )
    if not families & {"DeepLabV3", "FCN", "LRASPP"}:
        return None
    model.aux_classifier = None
    size_hw = request.picture_hw(_SEGMENTER_HW)
    return LoadedModel(
        module=Fields(model, ["out"]),
        example=(example_image(size_hw),),
        spec={
            "preprocess": {"resize": "stretch", "antialias": True, **_IMAGENET},
            "decoder": {"type": "semantic", "layout": "NCHW"},
        },
        notes=[] if request.size_hw else [stretch_note(size_hw)],
    )


def _classifier_subject(model: Any, transform: Any, request: ExportOptions) -> LoadedModel:
    side = transform.crop_size[0]
    table = {
        **crop_keys(side / transform.resize_size[0]),
        "interpolation": filter_named(transform.interpolation.value),
    }
    steps = measure(lambda image: transform(image).numpy(), table, (side, side))
    return steps.attach(model, request, {"decoder": {"type": "classify", "activation": "softmax"}})
