"""Load timm classifiers by name, with the pre-processing of their pretrained configuration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_builder.export.checkpoints import load_weights
from engine_builder.export.preprocessing import Preprocessing, crop_keys, filter_named, measure
from engine_builder.export.request import ExportOptions, LoadedModel, explained, require
from quantrt.console import advice
from quantrt.errors import InputError
from quantrt.spec.file import Table


def timm_subject(name: str, request: ExportOptions) -> LoadedModel:
    require("timm")
    import timm

    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'.{advice(name, timm.list_models())}")
    if request.num_classes and not request.weights:
        raise InputError(
            "With --num-classes the classifier would be random. Give its checkpoint as --weights."
        )
    options = {"num_classes": request.num_classes} if request.num_classes else {}
    fix = "Published weights need the network, and a tag that timm lists. --weights takes a checkpoint."
    with explained(f"build timm's {name}", fix):
        model = timm.create_model(name, pretrained=not request.weights, exportable=True, **options)
    if not model.num_classes:
        raise InputError(
            f"timm's {name} has no classifier. Export it as MODULE:CALLABLE to get its features."
        )
    if request.weights:
        load_weights(model, Path(request.weights), "Give --num-classes if it was trained on other classes.")
    spec: Table = {"decoder": {"type": "classify", "activation": "softmax"}}
    if not request.num_classes and (subset := timm.data.infer_imagenet_subset(model)):
        names = timm.data.ImageNetInfo(subset).label_descriptions()
        spec["labels"] = [name.partition(",")[0] for name in names]
    return read_timm_transform(timm.data.resolve_model_data_config(model)).attach(model.eval(), request, spec)


def read_timm_transform(config: Mapping[str, Any]) -> Preprocessing:
    """Describe the evaluation transform of a timm `data_config`."""
    import timm

    channels, height, width = config["input_size"]
    table = crop_keys(config["crop_pct"], keep_shape=config["crop_mode"] != "squash")
    if config["crop_mode"] == "border":
        colour = [round(255 * value) for value in config["mean"]]
        table = {"resize": "letterbox", "pad_value": colour if len(colour) == 3 else colour[0]}
    table["interpolation"] = filter_named(config["interpolation"])
    transform = timm.data.create_transform(**config, is_training=False)
    return measure(lambda image: transform(image).numpy(), table, (height, width), channels)
