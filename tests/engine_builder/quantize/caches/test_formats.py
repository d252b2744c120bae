"""Caches as TensorRT, ONNX Runtime and people write them."""

import json

import numpy as np
import pytest
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.quant_utils import write_calibration_table

from engine_builder.quantize.caches.formats import format_onnxruntime, format_tensorrt, header_for, read_cache
from quantrt import InputError
from tests.commands import quantrt

HEADER = "TRT-8601-EntropyCalibration2"
TEXT = f"{HEADER}\ninput:0: 3c010204\n(Unnamed Layer* 3) [Shuffle]_output: 3e000000\n"
SCALES = {"input:0": float(np.float32(1 / 127)), "(Unnamed Layer* 3) [Shuffle]_output": 0.125}


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        (tmp_path / "cache").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cache(tmp_path / "cache")

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        TEXT.encode("utf-16"),
        TEXT.strip(),
        TEXT.replace("\n", " \n\n"),
    ],
)
def test_line_endings_marks_and_odd_names_are_read(read, content):
    assert read(content).scales == SCALES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT[:-4], r"Line 3 of .* is cut off"),
        (TEXT[:-14], r"Line 3 of .* is cut off"),
        ("a 1.5\nb 2.2", r"Line 2 of .* may be cut off"),
        ("a 1,5\n", r"Line 1 of .* not a cache"),
        ("TRT-86", "Line 1 of .* is not a header"),
        (TEXT.partition("\n")[2], "no header"),
        (TEXT + "input:0: 3e000000\n", "Line 4 .* a second, different scale"),
        (HEADER, "lists no tensors"),
        ("", "lists no tensors"),
        ('{"a": [0, ', "cut off"),
    ],
)
def test_damage_is_named(read, content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_a_scale_that_tensorrt_would_assert_on_is_set_aside(read):
    cache = read(TEXT + "zero: 00000000\nnan: 7fc00000\nnegative: be000000\n")
    assert (cache.scales, cache.unusable) == (SCALES, ["zero", "nan", "negative"])


@pytest.mark.parametrize("seed", range(10))
def test_both_formats_return_every_bit_and_any_cut_is_refused_or_loses_whole_lines(read, seed):
    rng = np.random.default_rng(seed)
    names = [f"{''.join(rng.choice(list('ab:/ é.7'), 6))}t{index}" for index in range(12)]
    scales = dict(zip(names, (10 ** rng.uniform(-12, 6, 12)).astype(np.float32).tolist(), strict=True))
    for text in (format_tensorrt(scales, HEADER), format_onnxruntime(scales)):
        assert read(text).scales == scales
        for end in rng.integers(0, len(text), 20):
            try:
                found = read(text[:end]).scales
            except InputError:
                continue
            assert found.items() <= scales.items()


@pytest.mark.parametrize("name", ["calibration.cache", "calibration.json"])
def test_what_onnx_runtime_writes_is_read_as_ranges(tmp_path, name):
    ends = TensorData(lowest=np.float32([-2.54]), highest=np.float32([2.54]))
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, {"a b:0": ends}), dir=str(tmp_path))
    assert read_cache(tmp_path / name).scales == {"a b:0": pytest.approx(0.02)}


def test_headers_count_versions_as_tensorrt_does():
    codes = [
        header_for(version).split("-")[1] for version in ("7.1.3", "8.5.2.2", "8.6", "10.3.0", "10.16.1.11")
    ]
    assert codes == ["7103", "8502", "8600", "100300", "101601"]
    with pytest.raises(InputError, match="up to 10"):
        header_for("11.0")


def test_convert_show_and_diff(tmp_path):
    first, ranges, second = (tmp_path / name for name in ("first", "ranges", "second"))
    first.write_text(TEXT)
    quantrt("cache", "convert", first, "--to", "onnxruntime", "--out", ranges)
    ranges.write_text(ranges.read_text().replace("15.875", "31.75") + "new 1\n")
    quantrt("cache", "convert", ranges, "--tensorrt", "10.3", "--calibrator", "minmax", "--out", second)

    assert quantrt("cache", "show", second).stdout.startswith("TRT-100300-MinMaxCalibration: 3 tensors")
    found = json.loads(quantrt("cache", "diff", first, second, "--json").stdout)
    assert (found["equal"], found["only_second"]) == (1, ["new"])
    assert [change["ratio"] for change in found["changed"].values()] == [2]
    assert "--tensorrt VERSION" in quantrt("cache", "convert", first, "--out", second, status=2).stderr
