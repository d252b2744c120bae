"""Load Transformers vision models from the Hugging Face Hub or a folder. Remote code is never run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from engine_builder.export.preprocessing import read_processor
from engine_builder.export.request import ExportOptions, LoadedModel, explained, require
from engine_builder.export.timm_models import read_timm_transform
from engine_builder.export.wrappers import Fields
from quantrt.errors import InputError
from quantrt.spec.file import Table

# Architecture's ending -> loader and outputs.
_TASKS = {
    "ForObjectDetection": ("AutoModelForObjectDetection", ("logits", "pred_boxes")),
    "ForSemanticSegmentation": ("AutoModelForSemanticSegmentation", ("logits",)),
    "ForImageClassification": ("AutoModelForImageClassification", ("logits",)),
}
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")
_SIGMOID_DETECTORS = (
    *("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "rf_detr", "lw_detr"),
    *("conditional_detr", "deformable_detr", "dab-detr"),
)


def hub_subject(name: str, request: ExportOptions) -> LoadedModel:
    require("transformers", "torchvision")
    import transformers

    if request.weights or request.num_classes:
        raise InputError("A hub model has its own weights and classes. Drop --weights and --num-classes.")
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    fix = "Check the name (hf:OWNER/NAME) and the network. A folder needs what save_pretrained writes."
    with explained(f"load '{name}'", f"{fix} Models that need remote code are not run."):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader, outputs, decoder = _task_of(name, config)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper" and config.model_args:
            config.model_args.pop("num_classes", None)  # timm saves it here too; Transformers passes both.
        # Eager attention is plain MatMuls, which can be quantized.
        model, report = getattr(transformers, loader).from_pretrained(
            name,
            config=config,
            trust_remote_code=False,
            weights_only=True,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' lacks {len(missing)} of the model's weights, such as '{missing[0]}'. "
            "They would be random. Choose a checkpoint that was trained for this task."
        )
    if config.model_type == "timm_wrapper":
        steps = read_timm_transform(processor.data_config)
    else:
        steps = read_processor(processor, _channels(config), may_crop=decoder["type"] == "classify")
    labels = [" ".join(str(label).split()) or str(i) for i, label in sorted(config.id2label.items())]
    module = Fields(model.to(torch.float32).eval(), outputs)
    loaded = steps.attach(module, request, {"labels": labels, "decoder": decoder})
    return replace(loaded, input_names=["pixel_values"])


def _channels(config: Any) -> int:
    return int(getattr(getattr(config, "backbone_config", None) or config, "num_channels", 3))


def _task_of(name: str, config: Any) -> tuple[str, tuple[str, ...], Table]:
    architecture = (config.architectures or [config.model_type])[0]
    if config.model_type == "timm_wrapper" and config.num_labels:  # timm's own files name no architecture.
        architecture = "TimmWrapperForImageClassification"
    ending = next((ending for ending in _TASKS if architecture.endswith(ending)), None)
    decoder: Table | None = None
    if ending == "ForSemanticSegmentation":
        decoder = {"type": "semantic", "layout": "NCHW"}
    elif ending == "ForImageClassification":
        many = config.problem_type == "multi_label_classification" or config.num_labels == 1
        decoder = {"type": "classify", "activation": "sigmoid" if many else "softmax"}
    elif config.model_type in _SOFTMAX_DETECTORS:
        decoder = {"type": "detr", "score_threshold": 0.5}
    elif config.model_type in _SIGMOID_DETECTORS:
        decoder = {"type": "rt-detr", "score_threshold": 0.5, "max_detections": config.num_queries}
    if ending is None or decoder is None:
        raise InputError(
            f"'{name}' is a {architecture}, not a classifier, semantic segmenter or DETR variant. "
            "Wrap it in a module that takes and returns tensors, and export that as MODULE:CALLABLE."
        )
    return (*_TASKS[ending], decoder)
