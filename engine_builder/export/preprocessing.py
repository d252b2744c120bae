"""Turn a framework's image transform into a spec's [preprocess] table, and check one against the other.

The geometry comes from the transform's settings. The colour steps are measured by running it, because they
combine in many ways (`rescale_offset`, `include_top`, channel flips) and all come to one mean and std.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

from engine_builder.export.request import ExportOptions, LoadedModel, explained
from engine_builder.export.wrappers import noise
from quantrt.errors import InputError
from quantrt.spec.file import Table
from quantrt.tensors import Array, show_shape
from quantrt.vision.preprocess import PILLOW_FILTERS, Preprocess, preprocess

# From an image to [channels, height, width].
Transform = Callable[[Image.Image], Array]
Size = tuple[int, int]

# For models that take any size. DETR trains on short sides of 480 to 800; this is the cheapest of them.
_FREE_SIZE_HW = (480, 640)
# Larger than most inputs, so that antialiasing shows, and with margins that round both ways.
_TEST_SIZES_HW = ((600, 803), (901, 640))
# In 8-bit levels. Libraries' rounding gives under 0.5; another filter, or a shift by a pixel, gives over 2.
_MAX_MEAN_ERROR = 1.0
_FILTER_NAMES = {"bilinear": "linear", "bicubic": "cubic", "box": "area", "nearest-exact": "nearest"}


@dataclass(frozen=True)
class Preprocessing:
    """What a source states about its input. `table` is empty if images cannot supply it."""

    table: Table
    size_hw: Size
    channels: int = 3
    notes: Sequence[str] = ()
    # The source keeps each image's shape, which a file of one size cannot.
    any_size: bool = False

    def attach(self, module: Any, request: ExportOptions, spec: Table) -> LoadedModel:
        size_hw = request.picture_hw(self.size_hw)
        stretched = [stretch_note(size_hw)] if self.any_size and not request.size_hw else []
        return LoadedModel(
            module=module,
            example=(noise((1, self.channels, *size_hw)),),
            spec={**spec, "preprocess": self.table} if self.table else {},
            notes=[*self.notes, *stretched],
        )


def stretch_note(size_hw: Size) -> str:
    return (
        "The model's own pre-processing keeps each image's shape. The file has one size, so images are "
        f"stretched to {size_hw[0]}x{size_hw[1]}. Give --size in the shape of your images."
    )


def filter_named(name: str) -> str:
    """Return the spec's name for a filter of Pillow, torchvision or timm. `measure` reports a poor match."""
    name = _FILTER_NAMES.get(name.lower(), name.lower())
    return name if name in PILLOW_FILTERS else "linear"


def crop_keys(fraction: float, *, keep_shape: bool = True) -> Table:
    if not keep_shape and fraction >= 1:
        return {"resize": "stretch"}
    resize = "center_crop" if keep_shape else "stretch_crop"
    return {"resize": resize, "crop_fraction": min(max(fraction, 0.25), 1.0)}


def read_processor(processor: Any, channels: int, *, may_crop: bool) -> Preprocessing:
    """Describe an image processor of Transformers."""

    def transform(image: Image.Image) -> Array:
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])

    table, size_hw = _geometry(processor)
    resample = getattr(processor, "resample", None)
    name = Image.Resampling(resample).name if isinstance(resample, int) else getattr(resample, "value", "")
    table["interpolation"] = filter_named(name)
    if "crop_fraction" in table:
        table["crop_offset"] = "floor"
    steps = measure(transform, table, size_hw, channels)
    if may_crop or "crop_fraction" not in steps.table:
        return steps
    whole = {key: value for key, value in steps.table.items() if not key.startswith("crop_")}
    note = (
        "The model's own pre-processing crops the centre of an image. The spec stretches it instead, so that "
        "results cover all of it."
    )
    return Preprocessing({**whole, "resize": "stretch"}, steps.size_hw, channels, [*steps.notes, note])


def _geometry(processor: Any) -> tuple[Table, Size | None]:
    """Return the resize keys, and the input's size if the processor has one."""
    size = dict(getattr(processor, "size", None) or {}) if getattr(processor, "do_resize", True) else {}
    crop = dict(processor.crop_size) if getattr(processor, "do_center_crop", False) else {}
    crop_hw = (crop["height"], crop["width"]) if crop.get("height") else None
    exact_hw = (size["height"], size["width"]) if size.get("height") else None
    short = None if size.get("longest_edge") else size.get("shortest_edge")
    short = getattr(processor, "resize_short", None) or short
    fraction = getattr(processor, "crop_pct", None)
    if type(processor).__name__.startswith("Levit") and short:
        fraction = 224 / 256
    if fraction and short and not crop_hw:  # ConvNeXt's, which ResNet and RegNet share, crops below 384 only.
        return crop_keys(fraction) if short < 384 else {"resize": "stretch"}, (short, short)
    if fraction and exact_hw and exact_hw[0] == exact_hw[1]:
        short = exact_hw[0]
    if crop_hw and short:
        return crop_keys(min(crop_hw) / int(short / (fraction or 1))), crop_hw
    if crop_hw and exact_hw:
        return crop_keys(crop_hw[0] / int(exact_hw[0] / (fraction or 1)), keep_shape=False), crop_hw
    return {"resize": "stretch"}, crop_hw or exact_hw or ((short, short) if short else None)


def measure(transform: Transform, table: Table, size_hw: Size | None, channels: int = 3) -> Preprocessing:
    """Complete the resize keys in `table` by running `transform`, and note if the result differs."""
    if channels not in (1, 3):
        note = (
            f"The model takes {channels} channels, and an image gives 1 or 3, so it gets no spec. "
            "Calibrate it on pre-processed arrays, and send it tensors."
        )
        return Preprocessing({}, size_hw or _FREE_SIZE_HW, channels, [note])

    def run(rgb: Array) -> Array:
        with explained(
            "run the model's own pre-processing", "Export it as MODULE:CALLABLE, with a --preset."
        ):
            result = transform(Image.fromarray(rgb).convert("L" if channels == 1 else "RGB"))
        if result.ndim != 3 or len(result) != channels:
            raise InputError(
                f"The model's own pre-processing gives {show_shape(result.shape)}, not an image of "
                f"{channels} channels, so a spec cannot express it. Export it as MODULE:CALLABLE, and build "
                "it from arrays."
            )
        return result

    colours = _colours(run)
    pairs = [(rgb, run(rgb)) for rgb in map(_test_image, _TEST_SIZES_HW)]
    tables = [{**table, "antialias": antialias, **colours} for antialias in (True, False)]
    errors = [max(_mean_error(each, *pair) for pair in pairs) for each in tables]
    # Enlarging hides the difference, and the frameworks antialias unless told not to.
    best = int(errors[1] < errors[0] - _MAX_MEAN_ERROR / 2)
    notes = []
    if errors[best] > _MAX_MEAN_ERROR:
        notes.append(
            f"A spec cannot express all of the model's own pre-processing: on a test image they differ by "
            f"{errors[best]:.1f} of 255 levels on average. Compare [preprocess] with the model's settings."
        )
    shapes = {wanted.shape[1:] for _, wanted in pairs}
    any_size = len(shapes) > 1
    own_hw = (size_hw or _FREE_SIZE_HW) if any_size else shapes.pop()
    return Preprocessing(tables[best], (own_hw[0], own_hw[1]), channels, notes, any_size)


def _colours(run: Callable[[Array], Array]) -> Table:
    """Find the channel order, mean and std from the centre pixel of three plain images."""

    def centre(*colour: int) -> Array:
        planes = run(np.full((*_TEST_SIZES_HW[0], 3), colour, np.uint8))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2].astype(np.float64)

    black, white, red = centre(0, 0, 0), centre(255, 255, 255), centre(255, 0, 0)
    if not (white > black).all() or (white - black).max() > 255.01:
        raise InputError(
            f"The model's own pre-processing maps black to {black[0]:g} and white to {white[0]:g}, which a "
            "spec cannot express. Check its rescaling, mean and std."
        )
    std = 255 / (white - black)
    table: Table = {}
    if len(std) == 1 or red[2] > black[2]:
        table["channel_order"] = "GRAY" if len(std) == 1 else "BGR"
    for key, values in (("mean", -black * std), ("std", np.maximum(std, 1))):
        table[key] = [float(f"{value + 0:.6g}") for value in values]  # Hide float32's rounding.
    return table


def _test_image(size_hw: Size) -> Array:
    """Return coloured blocks with noise: the blocks show a shift, and the noise shows the filter."""
    rng = np.random.default_rng(0)
    blocks = cv2.resize(rng.uniform(64, 192, (40, 40, 3)), size_hw[::-1], interpolation=cv2.INTER_NEAREST)
    return np.asarray(blocks + rng.uniform(-48, 48, blocks.shape), np.uint8)


def _mean_error(table: Table, rgb: Array, wanted: Array) -> float:
    settings = Preprocess(**table, layout="NCHW", height=wanted.shape[1], width=wanted.shape[2])
    found = preprocess(rgb, settings, "float32")[0][0]
    return float(np.mean(np.abs(found - wanted).mean(axis=(1, 2)) * settings.std[: len(wanted)]))
