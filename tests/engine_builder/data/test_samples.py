"""Data as people keep it."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from engine_builder.data.arrays import ArrayFile
from engine_builder.data.samples import list_files, open_samples
from quantrt.errors import InputError
from quantrt.spec import Spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from quantrt.vision.preprocess import Preprocess

INPUT = TensorSpec(name="input:0", dtype="float32", shape=(1, 3, 4, 4))
PIPELINE = Pipeline(Spec(preprocess=Preprocess(height=4, width=4, layout="NCHW")), INPUT, [])
DATA = np.arange(5 * 48, dtype=np.float32).reshape(5, 3, 4, 4)


def save_image(path, grey, size=(20, 10), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (grey,) * 3).convert(mode).save(path)


def greys(samples):
    return [round(float(feeds["input:0"].mean())) for feeds in samples]


def stacked(path, inputs=(INPUT,)):
    return np.concatenate([feeds[inputs[0].name] for feeds in open_samples(path, inputs, None)])


def test_nested_folders_with_mixed_sizes_formats_and_litter(tmp_path, capsys):
    save_image(tmp_path / "a.JPG", 10)
    save_image(tmp_path / "día 1" / "b.png", 20, (7, 90), "L")
    save_image(tmp_path / "día 1" / "deep" / "c.bmp", 30)
    save_image(tmp_path / "día 1" / "deep" / "copy of c.bmp", 30)
    save_image(tmp_path / "masks" / "a.png", 1, mode="L")
    save_image(tmp_path / ".thumbnails" / "d.png", 99)
    (tmp_path / "día 1" / "loop").symlink_to(tmp_path)
    (tmp_path / "labels.json").write_text("{}")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.JPG").read_bytes()[:200])
    samples = open_samples(tmp_path, [INPUT], PIPELINE)
    assert greys(samples) == [10, 20, 30]
    assert samples.skipped == [str(tmp_path / "cut.jpg")]
    assert "cut.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_file_as_people_save_it(encoding, tmp_path):
    save_image(tmp_path / "my images" / "é.png", 10)
    save_image(tmp_path / "b.png", 20)
    text = f'# two\r\n my images\\é.png \r\n\r\n"{tmp_path / "b.png"}"\r\ngone.png'
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    samples = open_samples(tmp_path / "list.txt", [INPUT], PIPELINE)
    assert (greys(samples), len(samples.skipped)) == ([10, 20], 1)


def test_a_video_is_thinned_evenly(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for index in range(20):
        writer.write(np.full((32, 32, 3), (0, 0, 10 * index), np.uint8))
    writer.release()
    reds = [feeds["input:0"][0, 0].mean() for feeds in open_samples(tmp_path / "v.avi", [INPUT], PIPELINE, 4)]
    np.testing.assert_allclose(reds, [20, 70, 120, 170], atol=5)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path / "d.npz", **{"input:0": DATA, "labels": np.arange(5)}),
        lambda path: np.savez_compressed(path / "d.npz", DATA),
        lambda path: np.save(path / "d.npy", DATA[:, None]),
        lambda path: np.save(path / "d.npy", DATA.astype(">f8")),
        lambda path: np.save(path / "d.npy", np.asfortranarray(DATA)),
        lambda path: [np.save(path / f"{index}.npy", sample) for index, sample in enumerate(DATA)],
    ],
)
def test_arrays_however_they_were_saved(save, tmp_path):
    save(tmp_path)
    found = stacked(tmp_path)
    np.testing.assert_array_equal(found, DATA)
    assert found.dtype == np.float32


def test_a_fixed_batch_and_an_input_without_samples(tmp_path):
    inputs = [
        INPUT.model_copy(update={"shape": (2, 3, 4, 4)}),
        TensorSpec(name="size", dtype="int64", shape=(2,)),
    ]
    np.savez(tmp_path / "d.npz", **{"input:0": DATA, "size": np.array([4, 4], np.int32)})
    np.testing.assert_array_equal(stacked(tmp_path / "d.npz", inputs), DATA[:4])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_several_inputs_keep_their_own_values_in_any_order_of_reading(save, tmp_path):
    inputs = [TensorSpec(name=name, dtype="float32", shape=(1, 3000)) for name in "abc"]
    arrays = dict(zip("abc", np.arange(90000, dtype=np.float32).reshape(3, 10, 3000), strict=True))
    save(tmp_path / "d.npz", **arrays)
    order = [1, 4, 9, 0, 7]
    samples = list(ArrayFile(tmp_path / "d.npz", inputs, takes_pictures=False).read(order))
    for name, values in arrays.items():
        np.testing.assert_array_equal(np.concatenate([feeds[name] for feeds in samples]), values[order])


def test_uint8_images_in_an_array_go_through_the_spec(tmp_path):
    np.save(
        tmp_path / "d.npy", np.array([10, 20], np.uint8).reshape(2, 1, 1, 1) * np.ones((9, 7, 3), np.uint8)
    )
    assert greys(open_samples(tmp_path / "d.npy", [INPUT], PIPELINE)) == [10, 20]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": DATA.transpose(0, 2, 3, 1)}, r"is float32 \[5, 4, 4, 3\].*shape \[samples, 3, 4, 4\]"),
        ({"x": DATA.astype(np.uint8)}, "is uint8.*after pre-processing"),
        ({"x": DATA, "y": DATA}, r"holds the arrays \['x', 'y'\].*\['input:0'\]"),
        ({"x": DATA[:0]}, "0} samples"),
        ({"x": DATA * np.float32(np.nan)}, "Sample 0 .* NaN"),
        ({"x": np.array([None])}, "is object"),
    ],
)
def test_wrong_arrays_are_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        stacked(tmp_path / "d.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, np.save])
def test_a_damaged_array_file_gives_an_input_error_or_samples(save, tmp_path):
    with (tmp_path / "d.npz").open("wb") as file:
        save(file, DATA)
    whole, rng, refused = (tmp_path / "d.npz").read_bytes(), np.random.default_rng(0), 0
    for trial in range(300):
        damaged = bytearray(whole[: rng.integers(len(whole))] if trial % 3 == 0 else whole)
        if trial % 3:
            damaged[rng.integers(-150, 200)] = rng.integers(256)
        (tmp_path / "d.npz").write_bytes(damaged)
        try:
            assert stacked(tmp_path / "d.npz").shape[1:] == (3, 4, 4)
        except InputError:
            refused += 1
    assert refused >= 100


def test_the_key_follows_content_and_pre_processing_but_not_names(tmp_path):
    save_image(tmp_path / "a.png", 10)
    first = open_samples(tmp_path, [INPUT], PIPELINE).key
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    assert open_samples(tmp_path, [INPUT], PIPELINE).key == first
    other = Pipeline(
        Spec(preprocess=PIPELINE.spec.preprocess.model_copy(update={"channel_order": "BGR"})), INPUT, []
    )
    assert open_samples(tmp_path, [INPUT], other).key != first
    save_image(tmp_path / "b.png", 11)
    assert open_samples(tmp_path, [INPUT], PIPELINE).key != first


def test_duplicate_files_are_named(tmp_path, capsys):
    for index in range(5):
        np.save(tmp_path / f"{index}.npy", np.ones((1, 4), np.float32))
    samples = open_samples(tmp_path, [TensorSpec(name="x", dtype="float32", shape=(1, 4))], None)
    said = capsys.readouterr().err
    assert len(samples) == 1 and "Ignored 4 duplicate files" in said
    assert f"'{tmp_path / '1.npy'}' is identical to '{tmp_path / '0.npy'}'" in said


def test_a_camera_url_is_refused_without_its_password():
    with pytest.raises(InputError, match="is a URL") as raised:
        list_files(Path("rtsp://admin:hunter2@127.0.0.1/stream"))
    assert "hunter2" not in str(raised.value)
