"""The source's results on a few images, and the images on which the bundle differs most from it."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import cv2

from engine_builder.data.samples import Sample, Samples
from engine_builder.evaluate.classes import decode_for_gate
from engine_builder.evaluate.gate import Comparison
from engine_builder.evaluate.report.elements import remark, section, tag
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors
from quantrt.vision.draw import to_jpeg
from quantrt.vision.results import Result
from quantrt.vision.tasks import task_of

_MAX_SIDE, _EXAMPLES = 480, 4

Example = tuple[Sample, Result]


def source_examples(
    samples: Samples, pipeline: Pipeline, source: Callable[[Tensors], Tensors]
) -> list[Example]:
    """Decode the source model's results on a few of the samples."""
    decoder = pipeline.spec.decoder
    if decoder is None or not (task := task_of(decoder)).name:
        return []
    return [
        (sample, task.as_served(decoder, decode_for_gate(pipeline, sample, source(sample.feeds))))
        for sample in samples.spread(_EXAMPLES).in_full()
        if sample.rgb is not None
    ]


def examples_section(examples: Sequence[Example], labels: Sequence[str]) -> Element | None:
    figures = [
        _figure(Path(sample.name).name, "The source's result", sample.rgb, result, labels)
        for sample, result in examples
        if sample.rgb is not None
    ]
    advice = "Your model before quantization, decoded by the spec. If these look wrong, so is the spec."
    return (
        section("What the source finds", remark(advice), tag("div", *figures, class_="pair"))
        if figures
        else None
    )


def images_section(worst: Sequence[Comparison] | None, labels: Sequence[str]) -> Element:
    """Render the images that differ most. `worst` is None if user data must be omitted."""
    title = "Worst images"
    if worst is None:
        return section(title, remark("Omitted because --no-probe keeps your data out of the bundle."))
    pairs = [_pair(each, each.sample.rgb, labels) for each in worst if each.sample.rgb is not None]
    if not pairs:
        return section(title, remark("The gate compared no images."))
    return section(title, remark("The held-out images on which the two models differ most."), *pairs)


def _pair(comparison: Comparison, rgb: Array, labels: Sequence[str]) -> Element:
    name, sides = (
        Path(comparison.sample.name).name,
        {"Source": comparison.source, "Bundle": comparison.bundle},
    )
    figures = [_figure(side, f"{side} on {name}", rgb, result, labels) for side, result in sides.items()]
    heading = tag("h3", tag("code", name), f" {comparison.description}" if comparison.description else None)
    return tag("div", heading, tag("div", *figures, class_="pair"))


def _figure(title: str, alt: str, rgb: Array, result: Result, labels: Sequence[str]) -> Element:
    # Scaled before drawing: it is quicker, and the text stays legible.
    factor = _MAX_SIDE / max(rgb.shape[:2])
    size_wh = (max(1, round(rgb.shape[1] * factor)), max(1, round(rgb.shape[0] * factor)))
    small = cv2.resize(rgb, size_wh, interpolation=cv2.INTER_AREA)
    jpeg = to_jpeg(result.resized(factor, size_wh).draw(small, labels))
    image = tag("img", alt=alt)
    image.set("src", f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}")
    return tag("figure", image, tag("figcaption", ": ".join(filter(None, [title, result.caption()]))))
