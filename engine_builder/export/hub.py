"""Load Transformers vision models from the Hugging Face Hub or a folder. Remote code is never run."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from engine_builder.export.request import ExportOptions, LoadedModel, explained, require
from engine_builder.export.wrappers import Fields, example_image
from quantrt.errors import InputError
from quantrt.spec.file import Table

# Architecture's ending -> loader and outputs.
_TASKS = {
    "ForObjectDetection": ("AutoModelForObjectDetection", ("logits", "pred_boxes")),
    "ForSemanticSegmentation": ("AutoModelForSemanticSegmentation", ("logits",)),
    "ForImageClassification": ("AutoModelForImageClassification", ("logits",)),
}
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")
_SIGMOID_DETECTORS = ("rt_detr", "rt_detr_v2", "d_fine", "conditional_detr", "deformable_detr", "dab-detr")
# For models that take any size. DETR trains on short sides of 480 to 800; this is the cheapest of them.
_FREE_SIZE_HW = (480, 640)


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
        # Eager attention is plain MatMuls, which can be quantized.
        model, report = getattr(transformers, loader).from_pretrained(
            name,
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
    size_hw = request.picture_hw(_size_hw(processor))
    labels = [" ".join(str(label).split()) or str(i) for i, label in sorted(config.id2label.items())]
    return LoadedModel(
        module=Fields(model.to(torch.float32).eval(), outputs),
        example=(example_image(size_hw),),
        input_names=["pixel_values"],
        spec={"labels": labels, "preprocess": _preprocess(processor), "decoder": decoder},
    )


def _task_of(name: str, config: Any) -> tuple[str, tuple[str, ...], Table]:
    architecture = (config.architectures or [config.model_type])[0]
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


def _size_hw(processor: Any) -> tuple[int, int]:
    cropped = getattr(processor, "do_center_crop", False)
    size = dict(getattr(processor, "crop_size" if cropped else "size", None) or {})
    if size.get("height") and size.get("width"):
        return size["height"], size["width"]
    if size.get("shortest_edge") and not size.get("longest_edge"):
        return size["shortest_edge"], size["shortest_edge"]
    return _FREE_SIZE_HW


def _preprocess(processor: Any) -> Table:
    pixels = 1 / processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    table: Table = {"resize": "stretch", "std": pixels}
    if getattr(processor, "do_normalize", False):
        for key, values in (("mean", processor.image_mean), ("std", processor.image_std)):
            table[key] = (torch.tensor(values, dtype=torch.float64) * pixels).tolist()
    if getattr(processor, "do_flip_channel_order", False):
        table["channel_order"] = "BGR"
    if getattr(processor, "resample", None) == Image.Resampling.BICUBIC:
        table["interpolation"] = "cubic"
    return table
