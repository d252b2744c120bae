"""Convert an image to the model's input tensor, and map input coordinates back to the image."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from quantrt.errors import InputError
from quantrt.tensors import FREE, Array, TensorSpec

_INTERPOLATIONS = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
    "nearest": cv2.INTER_NEAREST_EXACT,
}
PILLOW_FILTERS = {
    "linear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "cubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
}
# A resized image may be this many times the area of its crop. A longer one is cropped first.
_MAX_OVERHANG = 32

Side = Annotated[int, Field(ge=1, le=16384)]
Level = Annotated[int, Field(ge=0, le=255)]


class Preprocess(BaseModel):
    """A float input is `(pixel - mean) / std` with pixels in 0..255; an 8-bit input takes the pixels."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    height: Side | None = None
    width: Side | None = None
    layout: Literal["NCHW", "NHWC"] | None = None
    resize: Literal["stretch", "letterbox", "letterbox_top_left", "center_crop", "stretch_crop"] = "stretch"
    # The crops resize to `size / crop_fraction`, and keep the centre.
    crop_fraction: Annotated[float, Field(ge=0.25, le=1)] = 1.0
    # Where an odd margin puts the crop: torchvision and timm round, Transformers floors.
    crop_offset: Literal["round", "floor"] = "round"
    interpolation: Literal["linear", "area", "cubic", "lanczos", "nearest"] = "linear"
    # Pillow's filters, which widen as the image shrinks, instead of OpenCV's.
    antialias: bool = False
    # One level, or red, green and blue, whatever `channel_order` is.
    pad_value: Level | tuple[Level, Level, Level] = 114
    channel_order: Literal["RGB", "BGR", "GRAY"] = "RGB"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    # Decode a large JPEG at 1/2, 1/4 or 1/8 size: in calibration, `eval`, `predict` and the server alike.
    scaled_decode: bool = True

    @field_validator("layout", "channel_order", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_number_serves_all_channels(cls, value: Any) -> Any:
        values = list(value) if isinstance(value, list | tuple) else [value]
        if len(values) not in (1, 3):
            raise ValueError("give one number, or one for each of the three channels")
        return values * (3 // len(values))

    @field_validator("pad_value", mode="wrap")
    @classmethod
    def _one_message_for_both_forms(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("give one whole number from 0 to 255, or three: red, green and blue") from None

    @field_validator("std")
    @classmethod
    def _std_is_in_pixel_units(cls, std: tuple[float, float, float]) -> tuple[float, float, float]:
        if min(std) < 1:
            raise ValueError("mean and std apply to pixels in 0..255, so multiply both by 255")
        return std

    @property
    def crops(self) -> bool:
        return self.resize in ("center_crop", "stretch_crop")

    @property
    def size_hw(self) -> tuple[int, int]:
        if self.height is None or self.width is None:
            raise InputError("The model takes any image size. Set height and width under [preprocess].")
        return self.height, self.width

    def fitted_to(self, tensor: TensorSpec, usual_size_hw: tuple[int, int] | None) -> "Preprocess":
        """Fill in the layout and the size from the model's input, and refuse what contradicts it."""
        layout = self._layout_of(tensor)
        fixed_hw = tensor.shape[2:] if layout == "NCHW" else tensor.shape[1:3]
        size: dict[str, int | None] = {}
        for index, (key, own) in enumerate((("height", self.height), ("width", self.width))):
            if own and fixed_hw[index] not in (FREE, own):
                raise InputError(f"The spec's {key} is {own}, but the model takes {tensor}. Remove '{key}'.")
            usual = usual_size_hw[index] if usual_size_hw else None
            size[key] = (own or usual) if fixed_hw[index] == FREE else fixed_hw[index]
        return self.model_copy(update={"layout": layout, **size})

    def _layout_of(self, tensor: TensorSpec) -> str:
        if len(tensor.shape) != 4 or tensor.dtype not in ("float32", "float16", "uint8", "int8"):
            raise InputError(f"The input {tensor} is no batch of images. Build it from arrays, with no spec.")
        channels = 1 if self.channel_order == "GRAY" else 3
        found = {"NCHW": tensor.shape[1], "NHWC": tensor.shape[3]}
        found = {layout: size for layout, size in found.items() if self.layout in (None, layout)}
        fitting = [layout for layout, size in found.items() if size == channels]
        fitting = fitting or [layout for layout, size in found.items() if size == FREE]
        if len(fitting) == 1:
            return fitting[0]
        if not {1, 3, FREE} & {tensor.shape[1], tensor.shape[3]}:
            raise InputError(
                f"The input {tensor} has {min(tensor.shape[1], tensor.shape[3])} channels, and an image "
                "gives 1 or 3. Build it with no spec, from pre-processed arrays (--calib INPUTS.npz), "
                "and send it tensors."
            )
        fix = (
            'layout = "NCHW" or "NHWC"'
            if fitting or self.layout
            else 'channel_order = "GRAY" for one channel'
        )
        raise InputError(
            f"Cannot find the {channels} {self.channel_order} channels in the input {tensor}. "
            f"Set {fix} under [preprocess]."
        )


@dataclass(frozen=True)
class Framing:
    """Where the image lies in the model's input: input pixel = image pixel * factor + offset.

    `content_hw` is the size of the whole resized image. With a crop it exceeds the input, and the offset is
    negative.
    """

    image_hw: tuple[int, int]
    input_hw: tuple[int, int]
    content_hw: tuple[int, int]
    factor_xy: tuple[float, float]
    offset_xy: tuple[int, int]

    def to_image(self, boxes_xyxy: Array) -> Array:
        boxes = (boxes_xyxy - np.array(2 * self.offset_xy)) / np.array(2 * self.factor_xy)
        return np.asarray(np.minimum(np.maximum(boxes, 0), 2 * self.image_hw[::-1]), np.float32)

    def for_size(self, image_hw: tuple[int, int]) -> "Framing":
        """Return this framing for the full-size image, when a downscaled copy was preprocessed."""
        if image_hw == self.image_hw:
            return self
        factor_xy = (
            self.factor_xy[0] * self.image_hw[1] / image_hw[1],
            self.factor_xy[1] * self.image_hw[0] / image_hw[0],
        )
        return replace(self, image_hw=image_hw, factor_xy=factor_xy)


def frame(image_hw: tuple[int, int], settings: Preprocess) -> Framing:
    (image_h, image_w), (height, width) = image_hw, settings.size_hw
    if settings.resize == "stretch":
        return Framing(
            image_hw, (height, width), (height, width), (width / image_w, height / image_h), (0, 0)
        )
    if settings.crops:
        return _frame_crop(image_hw, settings)
    ratio = min(height / image_h, width / image_w)
    centred = settings.resize == "letterbox"
    # Each as its family trains: Ultralytics rounds the sides, YOLOX cuts them down.
    content_h, content_w = (
        max(1, round(side * ratio) if centred else int(side * ratio)) for side in image_hw
    )
    offset = ((width - content_w) // 2, (height - content_h) // 2) if centred else (0, 0)
    return Framing(image_hw, (height, width), (content_h, content_w), (ratio, ratio), offset)


def _frame_crop(image_hw: tuple[int, int], settings: Preprocess) -> Framing:
    (image_h, image_w), (height, width) = image_hw, settings.size_hw
    # The margin is for a fraction such as 224 / 232 that a spec file has rounded up.
    content_h, content_w = (int(side / settings.crop_fraction + 1e-3) for side in (height, width))
    if settings.resize == "center_crop":
        content_h, content_w = (
            max(content_h, content_w * image_h // image_w),
            max(content_w, content_h * image_w // image_h),
        )
    left, top = (
        margin // 2 if settings.crop_offset == "floor" else round(margin / 2)
        for margin in (content_w - width, content_h - height)
    )
    factor_xy = (content_w / image_w, content_h / image_h)
    return Framing(image_hw, (height, width), (content_h, content_w), factor_xy, (-left, -top))


def preprocess(
    rgb: Array, settings: Preprocess, dtype: str, spare: tuple[Array, Framing] | None = None
) -> tuple[Array, Framing]:
    """Return a batch of one image, and its framing.

    `spare` is an earlier, unchanged result for these settings, which may be overwritten. If its framing is
    the same, its padding is kept: that is almost half of the tensor for a camera's frame.
    """
    framing = frame((rgb.shape[0], rgb.shape[1]), settings)
    is_canvas = dtype == ("float32" if settings.layout == "NCHW" else "uint8")  # The others are copies of it.
    canvas = spare[0][0] if spare and is_canvas and spare[1] == framing else None
    in_bytes, order = dtype in ("int8", "uint8"), settings.channel_order
    # OpenCV would copy a view slowly. NumPy reads one as fast as any array.
    as_view = not in_bytes and order != "GRAY"
    pixels = _visible_pixels(rgb, framing, settings, as_view=as_view)
    offset_xy = (0, 0) if settings.crops else framing.offset_xy
    if order == "GRAY":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    elif order == "BGR":
        pixels = pixels[..., ::-1] if as_view else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    if in_bytes:
        tensor = _padded(pixels, offset_xy, settings, canvas)
        tensor = tensor if settings.layout != "NCHW" else np.stack(cv2.split(tensor))
        tensor = tensor if dtype == "uint8" else (tensor ^ 0x80).view(np.int8)
    else:
        tensor = _normalized(pixels, offset_xy, settings, canvas)
        tensor = tensor if settings.layout == "NCHW" else np.stack(list(tensor), axis=2)
    return tensor[None].astype(dtype, copy=False), framing


def _padding(settings: Preprocess) -> list[int]:
    """Return the padding's level in each of the model's channels."""
    colour = settings.pad_value
    if isinstance(colour, int):
        return [colour] * 3
    if settings.channel_order == "GRAY":
        return [int(cv2.cvtColor(np.array([[colour]], np.uint8), cv2.COLOR_RGB2GRAY).item())]
    return list(colour[::-1] if settings.channel_order == "BGR" else colour)


def _padded(pixels: Array, offset_xy: tuple[int, int], settings: Preprocess, canvas: Array | None) -> Array:
    (left, top), (height, width, channels) = offset_xy, pixels.shape
    if (height, width) == settings.size_hw:
        return pixels
    if canvas is None:
        canvas = np.empty((*settings.size_hw, channels), np.uint8)
        canvas[0] = _padding(settings)[:channels]
        canvas[1:] = canvas[0]  # Whole rows copy far faster than single pixels.
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def _normalized(
    pixels: Array, offset_xy: tuple[int, int], settings: Preprocess, canvas: Array | None
) -> Array:
    """Normalize plane by plane and in place. Broadcasting over the last axis is five times slower."""
    tensor = np.empty((pixels.shape[2], *settings.size_hw), np.float32) if canvas is None else canvas
    (left, top), (height, width) = offset_xy, pixels.shape[:2]
    means, stds = np.array([settings.mean, settings.std], np.float32)
    planes = cv2.split(pixels) if pixels.flags.c_contiguous else pixels.transpose(2, 0, 1)
    for plane, out, mean, std, level in zip(planes, tensor, means, stds, _padding(settings), strict=False):
        if canvas is None:
            out[:top] = out[top + height :] = padding = (np.float32(level) - mean) / std
            out[:, :left] = out[:, left + width :] = padding
        content = out[top : top + height, left : left + width]
        content[...] = plane
        if mean:
            content -= mean
        if std != 1:
            content /= std
    return tensor


def _visible_pixels(rgb: Array, framing: Framing, settings: Preprocess, *, as_view: bool) -> Array:
    """Return the part of the resized image that lies inside the input."""

    def resized(pixels: Array, size_hw: tuple[int, int]) -> Array:
        if settings.antialias:
            return np.array(
                Image.fromarray(pixels).resize(size_hw[::-1], PILLOW_FILTERS[settings.interpolation])
            )
        return _resized(pixels, size_hw, _INTERPOLATIONS[settings.interpolation], as_view=as_view)

    if not settings.crops:
        return resized(rgb, framing.content_hw)
    (x, y), (height, width) = framing.offset_xy, framing.input_hw
    if math.prod(framing.content_hw) > _MAX_OVERHANG * height * width:
        x1, y1, x2, y2 = framing.to_image(np.array([0, 0, width, height])).tolist()
        return resized(rgb[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)], (height, width))
    return np.ascontiguousarray(resized(rgb, framing.content_hw)[-y : height - y, -x : width - x])


def _resized(rgb: Array, size_hw: tuple[int, int], interpolation: int, *, as_view: bool) -> Array:
    step = rgb.shape[0] // size_hw[0]
    # By an odd whole factor, as from 1080p to 640, linear sampling lands on pixel centres and blends nothing.
    if (
        interpolation == cv2.INTER_LINEAR
        and step % 2
        and rgb.shape[:2] == (step * size_hw[0], step * size_hw[1])
    ):
        if as_view:
            return rgb[step // 2 :: step, step // 2 :: step]
        rgb, interpolation = rgb[step // 2 :: step], cv2.INTER_NEAREST_EXACT
    return cv2.resize(rgb, size_hw[::-1], interpolation=interpolation)
