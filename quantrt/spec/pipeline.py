"""Preprocessing and decoding: a spec bound to a model's input and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import ValidationError

from quantrt.errors import InputError, describe_invalid
from quantrt.spec import Spec
from quantrt.tensors import Array, Tensors, TensorSpec
from quantrt.vision.decoders import Decoder
from quantrt.vision.frames import LoadedFrame, YuvFrame
from quantrt.vision.images import MAX_PIXELS, ImageSource, LoadedImage, Size, load_image
from quantrt.vision.preprocess import Framing, frame, preprocess
from quantrt.vision.results import Result
from quantrt.vision.tiles import Tiling

# Smaller images decode quickly anyway, and so keep the pixels that their training framework sees.
_MIN_SCALED_PIXELS = 500_000


@dataclass(frozen=True)
class Pipeline:
    spec: Spec
    image_input: TensorSpec
    outputs: Sequence[TensorSpec]

    def load(
        self, source: ImageSource | YuvFrame, *, max_pixels: int = MAX_PIXELS, scaled: bool = True
    ) -> LoadedImage:
        """Decode an image as the spec says. `scaled=False` overrides the spec's `scaled_decode`."""
        scaled = scaled and self.spec.preprocess.scaled_decode
        if isinstance(source, YuvFrame):
            size_hw, settings = source.size_hw, self.spec.preprocess
            if scaled and settings.interpolation == "linear" and not settings.antialias:
                size_hw = min(size_hw, self._needed_hw(size_hw), key=math.prod)
            return LoadedFrame(source.to_rgb(size_hw), source.size_hw, frame=source)
        return load_image(source, max_pixels, self._needed_hw if scaled else None)

    def _needed_hw(self, size_hw: Size) -> Size:
        if size_hw[0] * size_hw[1] < _MIN_SCALED_PIXELS:
            return size_hw
        factor_x, factor_y = frame(size_hw, self.spec.preprocess).factor_xy
        return max(1, round(size_hw[0] * factor_y)), max(1, round(size_hw[1] * factor_x))

    def prepare(
        self, rgb: Array, *, fill_batch: bool = True, spare: tuple[Array, Framing] | None = None
    ) -> tuple[Tensors, Framing]:
        """Preprocess an RGB image. Return the model's feeds, and the image's framing in the input."""
        tensor, framing = preprocess(rgb, self.spec.preprocess, self.image_input.dtype, spare)
        if fill_batch and self.image_input.shape[0] > 1:  # A fixed batch is filled with copies.
            tensor = np.repeat(tensor, self.image_input.shape[0], axis=0)
        return self.feeds(tensor), framing

    def feeds(self, images: Array) -> Tensors:
        """Return all the model's inputs for a batch of preprocessed images."""
        size_hw = self.spec.preprocess.size_hw
        sizes = {name: each.values(size_hw, len(images)) for name, each in self.spec.inputs.items()}
        return {self.image_input.name: images, **sizes}

    def decoder(self, **overrides: object) -> Decoder:
        """Return the spec's decoder, with the `overrides` that are not None applied."""
        decoder = self.spec.decoder
        if decoder is None:
            raise InputError(
                "This bundle's spec has no decoder. Rebuild it with --preset or a [decoder] table."
            )
        given = {key: value for key, value in overrides.items() if value is not None}
        if unknown := [key for key in given if key not in type(decoder).model_fields]:
            raise InputError(f"Cannot set {unknown[0]}: a {decoder.task} model has no such setting.")
        try:
            return decoder.model_validate({**decoder.model_dump(), **given}) if given else decoder
        except ValidationError as error:
            raise InputError(f"Cannot set the decoder's options: {describe_invalid(error)}.") from error

    def tiling(self, **overrides: object) -> Tiling:
        """Return the spec's tiles and region, with the `overrides` that are not None applied."""
        if not (given := {key: value for key, value in overrides.items() if value is not None}):
            return self.spec
        try:
            tiling = Tiling.model_validate(self.spec.model_dump(include=set(Tiling.model_fields)) | given)
            self.spec.check_tiling(tiling)
        except ValueError as error:
            problem = describe_invalid(error) if isinstance(error, ValidationError) else error
            raise InputError(f"Cannot set the tiles or the region: {problem}.") from error
        if "tile_overlap" in given and not tiling.tile:
            raise InputError("tile_overlap has no effect without tile. Set both.")
        return tiling

    def class_ids(self, given: str | Sequence[str | int]) -> tuple[int, ...] | None:
        """Resolve labels and ids, optionally comma-separated, to class ids. None means all classes."""
        labels, found = self.spec.labels, []
        for entry in [given] if isinstance(given, str) else given:
            text = str(entry)
            # A label may hold commas, and may itself be a number.
            for word in [text] if text in labels else filter(None, map(str.strip, text.split(","))):
                if word in labels and isinstance(entry, str):
                    found += [class_id for class_id, label in enumerate(labels) if label == word]
                elif word.isdecimal() and len(word) < 10 and (not labels or int(word) < len(labels)):
                    found.append(int(word))
                else:
                    raise InputError(
                        f"Cannot set classes: there is no class '{word[:80]}'. Give labels or ids."
                    )
        return tuple(found) or None

    def real_outputs(self, outputs: Mapping[str, Array]) -> list[Array]:
        """Return the outputs in the model's order, dequantized."""
        return [spec.real_values(outputs[spec.name]) for spec in self.outputs]

    def decode(
        self, outputs: Mapping[str, Array], framing: Framing, decoder: Decoder | None = None
    ) -> Result:
        return (decoder or self.decoder()).decode(self.real_outputs(outputs), framing)
