"""Decode image files to RGB arrays, applying EXIF orientation and flattening transparency."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from quantrt.errors import InputError
from quantrt.files import read_bytes
from quantrt.tensors import Array, show_shape
from quantrt.vision.jpeg import decode_jpeg, is_cut_off, plain_size, with_end_marker

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_500  # The most that a JPEG can hold, so that every result can be saved.
MAX_FILE_BYTES = 256 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_SIGNATURES = {
    b"ftyphei": "HEIC",
    b"ftypmif1": "HEIF",
    b"ftypavi": "AVIF",
    b"ftyp": "a video",
    b"%PDF": "a PDF",
    b"<svg": "SVG",
    b"PK\x03\x04": "a ZIP archive",
    b"\x93NUMPY": "a NumPy array",
}
_WHITE_12, _WHITE_16 = 4095, 65535
_EXIF_ORIENTATION = 0x0112
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]
ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Array | Image.Image

# MAX_PIXELS is lower than Pillow's limit and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageError(InputError):
    """One image cannot be used. Callers may skip it and continue."""


def decode_image(data: bytes) -> Array:
    """Return uint8 RGB of shape [height, width, 3]."""
    return decode_scaled(data)[0]


def decode_scaled(
    data: bytes, max_pixels: int = MAX_PIXELS, needed_hw: Callable[[Size], Size] | None = None
) -> tuple[Array, Size]:
    """Return the pixels, and the image's own height and width.

    Given `needed_hw`, a JPEG is decoded at 1/2, 1/4 or 1/8 size if that covers `needed_hw(own size)`.
    """
    if not data:
        raise ImageError("The image is empty. Save or copy it again.")
    data = with_end_marker(data)
    if size_hw := plain_size(data):
        check_size(size_hw, max_pixels)
        if quick := decode_jpeg(data, size_hw, None, needed_hw):
            return quick
    with _explained_failures(data, max_pixels), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        check_size(image.size, max_pixels)
        is_colour_jpeg = image.format in ("JPEG", "MPO") and image.mode == "RGB"  # Many phones write MPO.
        if is_colour_jpeg and (quick := decode_jpeg(data, image.size[::-1], _orientation(image), needed_hw)):
            return quick
        if image.format in ("JPEG", "MPO") and is_cut_off(data):
            raise ImageError("The image is damaged or cut off (its data ends early). Save or copy it again.")
        rgb = _to_rgb(image)
        return rgb, (rgb.shape[0], rgb.shape[1])


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """An image's `pixels` for the model, which may be at a reduced scale, and the image's own size."""

    pixels: Array
    size_hw: Size
    jpeg: bytes | None = None  # The file, if it was decoded at a reduced scale.

    @cached_property
    def rgb(self) -> Array:
        """The image at its own size."""
        return self.pixels if self.jpeg is None else decode_scaled(self.jpeg, math.prod(self.size_hw))[0]


def load_image(
    source: ImageSource, max_pixels: int = MAX_PIXELS, needed_hw: Callable[[Size], Size] | None = None
) -> LoadedImage:
    """Load any kind of image. A JPEG file, as a path or as bytes, is decoded as `decode_scaled` does."""
    if isinstance(source, str | os.PathLike):
        with _naming(Path(source)):
            return load_image(read_bytes(Path(source), "image", MAX_FILE_BYTES), max_pixels, needed_hw)
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        pixels, size_hw = decode_scaled(data, max_pixels, needed_hw)
        return LoadedImage(pixels, size_hw, None if pixels.shape[:2] == size_hw else data)
    rgb = as_rgb(source)
    return LoadedImage(rgb, rgb.shape[:2])


def stored_size(data: bytes) -> Size:
    """Return the height and width in an image file's header, before any EXIF rotation."""
    with _explained_failures(data), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        return image.height, image.width


def read_image(path: Path) -> Array:
    return load_image(path).rgb


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise ImageError(f"Cannot read '{path}'. {error}") from error
    except InputError as error:
        raise ImageError(str(error)) from error


def as_rgb(source: ImageSource) -> Array:
    """Convert a path, encoded bytes, a Pillow image, or a uint8 RGB, RGBA or grey array to an RGB array."""
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_image(bytes(source))
    if isinstance(source, Image.Image):
        with _explained_failures():  # Pillow reads the file only now.
            return _to_rgb(source)
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source))
    if not isinstance(source, np.ndarray):
        raise ImageError(
            f"An image is a path, bytes, a Pillow image or an array, not {type(source).__name__}."
        )
    if (
        source.dtype != np.uint8
        or not source.size
        or source.ndim < 2
        or source.shape[2:] not in ((), (3,), (4,))
    ):
        found = f"{source.dtype} {show_shape(source.shape)}"
        raise ImageError(f"An image array must be uint8 RGB [height, width, 3], but this is {found}.")
    return np.ascontiguousarray(source) if source.shape[2:] == (3,) else _to_rgb(Image.fromarray(source))


@contextmanager
def _explained_failures(data: bytes = b"", max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(max_pixels) from error
    except UnidentifiedImageError as error:
        raise _unidentified(data) from error
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise ImageError(f"The image is damaged or cut off ({error}). Save or copy it again.") from error


def check_size(size: Size, max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels or max(size) > MAX_SIDE:
        raise _too_large(max_pixels)


def _too_large(max_pixels: int) -> ImageError:
    return ImageError(
        f"The image is over the limit of {max_pixels / 1e6:g} million pixels, "
        f"or of {MAX_SIDE} on a side. Scale it down."
    )


def _unidentified(data: bytes) -> ImageError:
    if pixels := _tiff_pixel_format(data):
        return ImageError(f"This TIFF has {pixels}, which is not supported. Save it as 8-bit RGB or grey.")
    if data.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")):
        return ImageError("The image is damaged or cut off in its header. Save or copy it again.")
    kind = next((name for mark, name in _SIGNATURES.items() if mark in data[:16]), None)
    advice = f" It is {kind}: convert it to JPEG or PNG." if kind else ""
    return ImageError(f"This is not an image in a supported format ({', '.join(FORMATS)}).{advice}")


def _tiff_pixel_format(data: bytes) -> str | None:
    """Describe the pixels of a TIFF, if its header can be read and they are unusual."""
    try:
        tags, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        bits = tags[TiffImagePlugin.BITSPERSAMPLE]
        kind = "floats" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "integers"
        is_usual = bits[0] == 8 and len(bits) <= 4
        return None if is_usual else f"{len(bits)} channels of {bits[0]}-bit {kind}"
    except Exception:  # Pillow's parsers raise many types on damaged files.
        return None


def _check_depth(low: int, high: int) -> None:
    """Refuse deep pixels that are not on the scale of 16 bits, since the file does not say which is white."""
    if low < 0 or high > _WHITE_16 or 0 < high <= _WHITE_12:
        raise ImageError(
            f"The image has more than 8 bits, but its values go from {low} to {high}, so white is unknown. "
            f"Save it with 8 bits, or scale it so that white is {_WHITE_16}."
        )


def _orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return _ORIENTATIONS.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # Viewers show an image whose metadata is damaged, and so do we.
        return None


def _to_rgb(image: Image.Image) -> Array:
    # Pillow keeps only the high byte of 16-bit colour, and only the unread tiles still show the depth.
    is_deep_colour = image.mode == "RGB" and any(
        ";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in getattr(image, "tile", ())
    )
    image.load()  # First, because loading a TIFF turns it and drops its orientation.
    if (turn := _orientation(image)) is not None:
        image = image.transpose(turn)
    if image.mode == "F":
        raise ImageError("The image's pixels are floats of unknown range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it.
        values = np.asarray(image)
        _check_depth(int(values.min()), int(values.max()))
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif is_deep_colour and (high := int(np.asarray(image).max())):
        _check_depth(0, high << 8 | 0xFF)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
