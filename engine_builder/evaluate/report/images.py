"""The images on which the bundle differs most from its source, side by side."""

import base64
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import cv2

from engine_builder.evaluate.gate import Comparison
from engine_builder.evaluate.report.elements import remark, section, tag
from quantrt.tensors import Array
from quantrt.vision.draw import to_jpeg

_MAX_SIDE = 480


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
    # Scaled before drawing: it is quicker, and the text stays legible.
    factor = _MAX_SIDE / max(rgb.shape[:2])
    size_wh = (max(1, round(rgb.shape[1] * factor)), max(1, round(rgb.shape[0] * factor)))
    small = cv2.resize(rgb, size_wh, interpolation=cv2.INTER_AREA)
    name, figures = Path(comparison.sample.name).name, []
    for side, result in (("Source", comparison.source), ("Bundle", comparison.bundle)):
        jpeg = to_jpeg(result.resized(factor, size_wh).draw(small, labels))
        image = tag("img", alt=f"{side} on {name}")
        image.set("src", f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}")
        caption = ": ".join(filter(None, [side, result.caption()]))
        figures.append(tag("figure", image, tag("figcaption", caption)))
    heading = tag("h3", tag("code", name), f" {comparison.description}" if comparison.description else None)
    return tag("div", heading, tag("div", *figures, class_="pair"))
