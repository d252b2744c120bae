"""Uncompressed frames, as cameras and video decoders give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.images import MAX_PIXELS, ImageError, LoadedImage, Size, check_size

PixelFormat = Literal["rgb", "bgr", "nv12"]
Colorspace = Literal["bt601", "bt709"]

# The weights of red and blue in luma, from ITU-R BT.601 and BT.709.
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


@dataclass(frozen=True, eq=False)
class YuvFrame:
    """An 8-bit YUV frame. It is converted only at the size that is needed, which is far cheaper.

    `chroma` is a U and a V plane, or one interleaved plane of shape [height, width, 2].
    """

    luma: Array
    chroma: Sequence[Array]
    colorspace: Colorspace = "bt601"
    full_range: bool = False

    @property
    def size_hw(self) -> Size:
        return self.luma.shape[0], self.luma.shape[1]

    def to_rgb(self, size_hw: Size | None = None) -> Array:
        """Return uint8 RGB. Resizing the planes matches resizing the RGB image, as both steps are linear."""
        (height, width), luma, how = size_hw or self.size_hw, self.luma, cv2.INTER_LINEAR
        step = len(luma) // height
        # By an odd whole factor, as from 1080p to 640, linear sampling lands on pixel centres.
        if step % 2 and self.size_hw == (step * height, step * width):
            luma, how = luma[step // 2 :: step, step // 2 :: step].copy(), cv2.INTER_NEAREST_EXACT
        else:
            luma = cv2.resize(luma, (width, height), interpolation=how)
        planes = [luma, *(cv2.resize(plane, (width, height), interpolation=how) for plane in self.chroma)]
        if len(planes) == 2:  # OpenCV merges single planes several times faster.
            planes[1:] = cv2.split(planes[1])
        return cv2.transform(cv2.merge(planes), _to_rgb_matrix(self.colorspace, self.full_range))


@dataclass(frozen=True, eq=False)
class LoadedFrame(LoadedImage):
    """A frame whose `pixels` were converted at a reduced size."""

    frame: YuvFrame = field(kw_only=True)

    @cached_property
    def rgb(self) -> Array:
        return self.pixels if self.pixels.shape[:2] == self.size_hw else self.frame.to_rgb()


def raw_frame(
    data: bytes,
    pixel_format: PixelFormat,
    size_hw: Size,
    colorspace: Colorspace = "bt601",
    max_pixels: int = MAX_PIXELS,
) -> Array | YuvFrame:
    """Return a view of the bytes of one frame whose rows have no padding."""
    check_size(size_hw, max_pixels)
    (height, width), pixels = size_hw, np.frombuffer(data, np.uint8)
    if pixel_format == "nv12" and (height % 2 or width % 2):
        raise ImageError(f"An nv12 frame has an even width and height, not {width}x{height}. Crop it.")
    expected = height * width * 3 // (2 if pixel_format == "nv12" else 1)
    if len(data) != expected:
        raise ImageError(
            f"A {width}x{height} {pixel_format} frame has {expected} bytes, but this one has {len(data)}. "
            "Check raw, width and height, and send only the pixels, with no padding after each row."
        )
    if pixel_format == "nv12":
        luma, chroma = np.split(pixels, [height * width])
        return YuvFrame(luma.reshape(size_hw), [chroma.reshape(height // 2, width // 2, 2)], colorspace)
    image = pixels.reshape(height, width, 3)
    return image if pixel_format == "rgb" else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


@cache
def _to_rgb_matrix(colorspace: Colorspace, full_range: bool) -> Array:
    red, blue = _LUMA_WEIGHTS[colorspace]
    luma = np.array([red, 1 - red - blue, blue])
    from_rgb = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    matrix = np.linalg.inv(from_rgb) * (1 if full_range else 255 / np.array([219, 224, 224]))
    return np.column_stack([matrix, -matrix @ [0 if full_range else 16, 128, 128]])
