"""Images as people save them give the pixels that a viewer shows."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from quantrt.vision.images import ImageError, as_rgb, decode_image, read_image

COLOURS = np.array([[(220, 30, 30), (30, 220, 30), (30, 30, 220)], [(0, 0, 0), (128,) * 3, (255,) * 3]])
RGB = COLOURS.astype(np.uint8).repeat(32, axis=0).repeat(32, axis=1)
PICTURE = Image.fromarray(RGB)
GREY = np.asarray(PICTURE.convert("L"))


def saved(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def assert_shows(rgb, expected):
    assert (rgb.shape, rgb.dtype) == (expected.shape, np.uint8)
    assert np.abs(rgb.astype(int) - expected).mean() < 3


def png_header(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT")


COLOUR_FILES = {
    **{name: saved(PICTURE, name) for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")},
    "progressive": saved(PICTURE, "JPEG", progressive=True),
    "trailing bytes": saved(PICTURE, "JPEG") + b"a phone's video clip",
    "multi-picture JPEG": saved(PICTURE, "MPO", save_all=True, append_images=[PICTURE.rotate(180)]),
    "animated": saved(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(180)]),
    "CMYK JPEG": saved(PICTURE.convert("CMYK"), "JPEG"),
    "CMYK TIFF": saved(PICTURE.convert("CMYK"), "TIFF"),
    "opaque alpha": saved(PICTURE.convert("RGBA"), "PNG"),
    "palette": saved(PICTURE.quantize(6), "PNG"),
    "16-bit": cv2.imencode(".png", RGB[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
    "damaged EXIF in JPEG": saved(PICTURE, "JPEG", exif=b"Exif\0\0not a TIFF header"),
    "damaged EXIF in PNG": saved(PICTURE, "PNG", exif=b"Exif\0\0not a TIFF header"),
}
DEEP_GREY = GREY.astype(np.uint16) * 257
GREY_FILES = {
    "JPEG": saved(Image.fromarray(GREY), "JPEG"),
    "with alpha": saved(Image.fromarray(GREY).convert("LA"), "PNG"),
    "16-bit PNG": saved(Image.fromarray(DEEP_GREY), "PNG"),
    "16-bit PGM": cv2.imencode(".pgm", DEEP_GREY)[1].tobytes(),
    "16-bit big-endian TIFF": saved(Image.fromarray(DEEP_GREY.astype(">u2")), "TIFF"),
}
# How a camera stores the upright image under each EXIF orientation.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("form", COLOUR_FILES)
def test_colour_files(form):
    assert_shows(decode_image(COLOUR_FILES[form]), RGB)


@pytest.mark.parametrize("form", GREY_FILES)
def test_grey_files(form):
    assert_shows(decode_image(GREY_FILES[form]), np.dstack([GREY] * 3))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(STORED[orientation]), file_format, exif=exif)
    assert_shows(decode_image(data), RGB)
    assert_shows(as_rgb(Image.open(io.BytesIO(data))), RGB)


def test_what_is_transparent_shows_white_and_not_its_hidden_colour():
    clear = Image.new("RGBA", (4, 4), (200, 0, 0, 0))
    for data in (saved(clear, "PNG"), saved(Image.new("P", (4, 4)), "PNG", transparency=0)):
        assert (decode_image(data) == 255).all()


@pytest.mark.parametrize("form", ["JPEG", "progressive", "CMYK JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM"])
def test_a_truncated_file_is_refused_and_not_half_shown(form):
    data = COLOUR_FILES[form]
    with pytest.raises(ImageError, match="damaged or cut off"):
        decode_image(data[: len(data) * 4 // 5])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<svg/>", "not an image in a supported format"),
        (saved(PICTURE, "PCX"), "not an image in a supported format"),
        (saved(Image.new("F", (4, 4), 0.5), "TIFF"), "floats"),
        (png_header(8001, 8000), "64 million pixels"),
        (png_header(60_000, 60_000), "64 million pixels"),
        (png_header(70_000, 1), "65500 on a side"),
    ],
    ids=["empty", "text", "pcx", "float", "just over", "bomb", "thread"],
)
def test_refusals_name_their_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(data)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "notes.jpg").write_text("hello")
    for name in ("notes.jpg", "missing.jpg"):
        with pytest.raises(ImageError, match=name):
            read_image(tmp_path / name)


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path, data = tmp_path / "picture.png", COLOUR_FILES["PNG"]
    path.write_bytes(data)
    with_alpha, flipped_twice = np.asarray(PICTURE.convert("RGBA")), RGB[..., ::-1].copy()[..., ::-1]
    for source in (path, str(path), data, bytearray(data), PICTURE, RGB, with_alpha, flipped_twice):
        np.testing.assert_array_equal(as_rgb(source), RGB)
    np.testing.assert_array_equal(as_rgb(GREY), np.dstack([GREY] * 3))


@pytest.mark.parametrize("source", [RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB[:0], None, [[0]]])
def test_other_arrays_and_objects_are_refused(source):
    with pytest.raises(ImageError, match=r"must be uint8 RGB|is a path"):
        as_rgb(source)


def test_a_jpeg_with_a_damaged_header_gives_pixels_or_a_picture_error():
    rng, file, refused = random.Random(0), io.BytesIO(), 0
    Image.new("RGB", (32, 16), "red").save(file, "JPEG")
    for _ in range(2000):
        data, at = bytearray(file.getvalue()), rng.randrange(220)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            assert decode_image(bytes(data)).shape[2] == 3
        except ImageError:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_only_the_end_marker_of_a_jpeg_may_be_missing(mode, progressive):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    data = saved(noise.convert(mode), "JPEG", progressive=progressive)
    np.testing.assert_array_equal(decode_image(data[:-2]), decode_image(data))
    for ending in (b"", data[-2:]):
        with pytest.raises(ImageError, match="cut off"):
            decode_image(data[: len(data) * 2 // 3] + ending)


@pytest.mark.parametrize(
    ("suffix", "pixels", "cause"),
    [
        (".png", np.full((8, 8), 4080, np.uint16), "values go from 4080 to 4080"),
        (".png", np.full((8, 8, 3), 4080, np.uint16), "values go from 0 to 4095"),
        (".tif", np.full((8, 8), 255, np.int32), "white is unknown"),
        (".tif", np.full((8, 8), 1 << 20, np.int32), "white is unknown"),
        (".tif", np.full((8, 8, 3), 0.5, np.float32), "3 channels of 32-bit floats"),
    ],
)
def test_pixels_of_an_unknown_range_are_refused_with_the_cause(suffix, pixels, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(cv2.imencode(suffix, pixels)[1].tobytes())
