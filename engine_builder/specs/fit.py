"""Validate a spec against its model."""

from dataclasses import replace

import onnx_graphsurgeon as gs

from engine_builder.ir.export import tensor_spec
from engine_builder.ir.float_model import FloatModel
from engine_builder.normalize.dialects.codes import output_coding
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.spec.file import SpecDraft
from quantrt.spec.inputs import split_inputs
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors, TensorSpec


def fit_spec(draft: SpecDraft, graph: gs.Graph) -> Pipeline:
    """Build a pipeline from the draft, filling in the model's image size and layout."""
    image, sizes = split_inputs([tensor_spec(tensor) for tensor in graph.inputs], draft.spec.inputs)
    preprocess = draft.spec.preprocess.fitted_to(image, draft.usual_size_hw)
    decoder = draft.spec.decoder
    if decoder is not None:
        decoder = decoder.with_output_names([tensor.name for tensor in graph.outputs])
    spec = draft.spec.model_copy(update={"preprocess": preprocess, "inputs": sizes, "decoder": decoder})
    return Pipeline(spec, image, [tensor_spec(tensor) for tensor in graph.outputs])


def output_specs(model: FloatModel) -> list[TensorSpec]:
    """Describe the model's outputs, with the scale and zero point of integer ones."""
    specs = []
    for output in model.graph.outputs:
        scale, zero_point = output_coding(output) or (None, 0)
        specs.append(tensor_spec(output).model_copy(update={"scale": scale, "zero_point": zero_point}))
    return specs


def fit_labels(draft: SpecDraft, pipeline: Pipeline, outputs: Tensors) -> Pipeline:
    """Validate the decoder and labels against real `outputs`, and choose which labels apply."""
    spec = pipeline.spec
    if spec.decoder is None:
        return pipeline
    classes = spec.decoder.count_classes(pipeline.real_outputs(outputs), spec.preprocess.size_hw)
    if spec.labels and classes not in (None, len(spec.labels)):
        raise InputError(
            f"The spec lists {len(spec.labels)} labels, but the model has {classes} classes. Fix the labels."
        )
    if spec.labels or not draft.usual_labels:
        return pipeline
    if classes not in (None, len(draft.usual_labels)):
        warn(
            f"The model has {classes} classes, not the preset's {len(draft.usual_labels)}: "
            "set labels in a spec to name them."
        )
        return pipeline
    return replace(pipeline, spec=spec.model_copy(update={"labels": draft.usual_labels}))
