"""Engine options: input form, shape profile and user settings."""

import hashlib
from typing import Literal

from pydantic import BaseModel

from quantrt.bundle.manifest import Manifest
from quantrt.errors import InputError
from quantrt.options import Calibrator, Form, Precision
from quantrt.tensors import FREE, Shape, TensorSpec, show_shape
from quantrt.vision.tiles import Tiling

# Increment when the same options start to give a different engine, so that older ones are not reused.
RECIPE = 3
IMAGE_MAX_BATCH = 8


class ShapeRange(BaseModel, frozen=True):
    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True))


class EngineSettings(BaseModel, frozen=True):
    """The flags of `quantrt engine` that change the engine."""

    max_batch: int | None = None
    shapes: dict[str, ShapeRange] = {}
    workspace_mib: int | None = None
    plugins: dict[str, str] = {}  # path -> SHA-256
    implicit: bool = False
    dla_core: int | None = None
    calibrator: Calibrator | None = None
    calib: str | None = None
    # Of what implicit quantization reads besides `model.onnx`: the float graph, the cache and the data.
    ranges_sha256: str | None = None

    @property
    def quantization(self) -> Literal["explicit", "implicit"]:
        return "implicit" if self.implicit or self.calibrator or self.dla_core is not None else "explicit"


class EngineOptions(BaseModel, frozen=True):
    recipe: int = RECIPE
    precision: Precision
    profile: dict[str, ShapeRange]  # For the inputs of `model.onnx`.
    form: Form = Form.TENSORS
    spec_sha256: str | None = None  # An image engine holds the spec's normalization.
    settings: EngineSettings = EngineSettings()

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        settings: EngineSettings | None = None,
        form: Form | None = None,
        precision: Precision | None = None,
    ) -> "EngineOptions":
        """Resolve the options for a bundle.

        Raise InputError for invalid settings, before any build starts.
        """
        settings = settings or EngineSettings()
        precision = precision or (Precision.INT8 if settings.calibrator else manifest.precision)
        takes_images = manifest.spec is not None and manifest.spec.task is not None
        form = form or (Form.IMAGES if takes_images else Form.TENSORS)
        if form == Form.IMAGES and not takes_images:
            raise InputError("This bundle has no decoder, so it cannot take images. Use --form tensors.")
        _check_precision(manifest, settings, precision)
        if precision != Precision.INT8:
            int8_only = {"implicit", "calibrator", "calib", "ranges_sha256"}
            settings = EngineSettings.model_validate(settings.model_dump(exclude=int8_only))
        if unknown := set(settings.shapes) - {spec.name for spec in manifest.inputs}:
            raise InputError(
                f"--shape names '{min(unknown)}', but the model takes {', '.join(map(str, manifest.inputs))}."
            )
        profile = {spec.name: _shape_range(spec, manifest, settings) for spec in manifest.inputs}
        digest = None
        if form == Form.IMAGES and manifest.spec is not None:
            outside_the_engine = {"labels", *Tiling.model_fields}
            digest = hashlib.sha256(
                manifest.spec.model_dump_json(exclude=outside_the_engine).encode()
            ).hexdigest()
        return cls(precision=precision, profile=profile, form=form, spec_sha256=digest, settings=settings)


def _check_precision(manifest: Manifest, settings: EngineSettings, precision: Precision) -> None:
    wants_int8 = precision == Precision.INT8 or settings.implicit or settings.calibrator
    if wants_int8 and manifest.precision != Precision.INT8 and not settings.calibrator:
        raise InputError(
            f"This bundle is {manifest.precision}, so it has no INT8 ranges, and scales are never invented. "
            "Rebuild it with --calib, or pass --calibrator entropy --calib DIR."
        )
    if settings.calibrator and not settings.calib:
        raise InputError("TensorRT's calibrator needs data. Add --calib with typical inputs.")
    if settings.calib and settings.quantization == "explicit":
        raise InputError(
            "The bundle's Q/DQ scales leave --calib unused. Add --implicit, --dla or --calibrator."
        )
    if settings.dla_core is not None and precision == Precision.FP32:
        raise InputError("DLA computes in INT8 and FP16 only. Leave out --dla, or use another precision.")


def _shape_range(spec: TensorSpec, manifest: Manifest, settings: EngineSettings) -> ShapeRange:
    """Return an input's shape range. By default a dynamic batch starts at 1; other sizes are the sample's."""
    if given := settings.shapes.get(spec.name):
        _check_range(spec, given, settings)
        return given
    sample = manifest.sample_shapes.get(spec.name, spec.shape)
    if FREE in sample or not spec.fits(sample):
        raise InputError(
            f"The input {spec} has dynamic dimensions, and the bundle records no sizes for them. "
            "Give them with: quantrt engine BUNDLE --shape NAME=1x3x640x640"
        )
    if spec.shape[:1] != (FREE,) or settings.dla_core is not None:
        return ShapeRange(min=sample, opt=sample, max=sample)
    most = settings.max_batch or sample[0]
    return ShapeRange(min=(1, *sample[1:]), opt=(min(sample[0], most), *sample[1:]), max=(most, *sample[1:]))


def _check_range(spec: TensorSpec, shapes: ShapeRange, settings: EngineSettings) -> None:
    for shape in (shapes.min, shapes.opt, shapes.max):
        if not spec.fits(shape):
            raise InputError(f"--shape gives {show_shape(shape)}, which does not fit the input {spec}.")
    if not shapes.holds(shapes.opt):
        listed = ", ".join(map(show_shape, (shapes.min, shapes.opt, shapes.max)))
        raise InputError(f"--shape for '{spec.name}' must grow from MIN to OPT to MAX, but is {listed}.")
    if settings.dla_core is not None and shapes.min != shapes.max:
        raise InputError(f"DLA takes fixed sizes only. Give one shape for '{spec.name}'.")
