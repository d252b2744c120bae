import cv2
import numpy as np
import pytest
from PIL import Image

from quantrt.errors import InputError
from quantrt.spec import Spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, TensorSpec
from quantrt.vision.preprocess import PILLOW_FILTERS, Preprocess, frame, preprocess

ORANGE = np.full((4, 8, 3), (250, 130, 10), np.uint8)


def tensor(*shape, dtype="float32"):
    return TensorSpec(name="images", dtype=dtype, shape=shape)


@pytest.mark.parametrize(
    ("keys", "dtype", "pixel"),
    [
        ({}, "float32", [250, 130, 10]),
        ({"mean": [10, 20, 30], "std": [2, 10, 20]}, "float32", [120, 11, -1]),
        ({"channel_order": "BGR", "mean": [10, 0, 0]}, "float16", [0, 130, 250]),
        ({"channel_order": "GRAY", "std": 2}, "float32", [76]),
        ({"mean": 127.5, "std": 127.5}, "uint8", [250, 130, 10]),
        ({}, "int8", [122, 2, -118]),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pixel_values(keys, dtype, pixel, layout):
    batch, _ = preprocess(ORANGE, Preprocess(height=6, width=5, layout=layout, **keys), dtype)
    channels_last = batch.transpose(0, 2, 3, 1) if layout == "NCHW" else batch
    assert batch.dtype == dtype
    np.testing.assert_array_equal(channels_last, np.full((1, 6, 5, len(pixel)), pixel))


@pytest.mark.parametrize(
    ("resize", "column"),
    [("stretch", [250] * 5), ("letterbox", [7, 250, 250, 7, 7]), ("letterbox_top_left", [250, 250, 7, 7, 7])],
)
def test_where_the_padding_goes(resize, column):
    settings = Preprocess(height=5, width=4, layout="NCHW", resize=resize, pad_value=7)
    assert preprocess(ORANGE, settings, "uint8")[0][0, 0, :, 0].tolist() == column


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int8"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "letterbox_top_left", "center_crop"])
@pytest.mark.parametrize("order", ["RGB", "BGR", "GRAY"])
def test_a_spare_tensor_changes_neither_the_result_nor_an_image(dtype, layout, resize, order):
    keys = {"layout": layout, "resize": resize, "channel_order": order, "pad_value": (1, 2, 3)}
    settings, rng = Preprocess(height=8, width=8, mean=9, std=2, **keys), np.random.default_rng(0)
    sizes = rng.choice([(8, 8), (4, 8), (8, 4), (12, 24)], 20)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    originals, spare = [image.copy() for image in images], None
    for image in images:
        spare = preprocess(image, settings, dtype, spare)
        np.testing.assert_array_equal(spare[0], preprocess(image, settings, dtype)[0], strict=True)
    assert all(map(np.array_equal, images, originals))


@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "float32"), ("NHWC", "uint8")])
def test_a_spare_tensor_of_the_same_framing_is_used(layout, dtype):
    settings = Preprocess(height=8, width=8, layout=layout, resize="letterbox")
    spare = preprocess(ORANGE, settings, dtype)
    assert np.shares_memory(preprocess(ORANGE, settings, dtype, spare)[0], spare[0])


@pytest.mark.parametrize("image_hw", [(1, 1), (1, 5000), (65000, 1)])
@pytest.mark.parametrize("resize", ["letterbox", "center_crop"])
@pytest.mark.parametrize("antialias", [False, True])
def test_a_sliver_of_a_picture_keeps_at_least_one_pixel(image_hw, resize, antialias):
    settings = Preprocess(
        height=320, width=320, layout="NCHW", resize=resize, pad_value=0, antialias=antialias
    )
    assert preprocess(np.full((*image_hw, 3), 9, np.uint8), settings, "uint8")[0].max() == 9


@pytest.mark.parametrize(
    ("keys", "shape", "fitted"),
    [
        ({}, (1, 3, 20, 30), ("NCHW", 20, 30)),
        ({}, (FREE, 20, 30, 3), ("NHWC", 20, 30)),
        ({}, (1, 3, FREE, FREE), ("NCHW", 64, 96)),
        ({"height": 8, "width": 9}, (1, FREE, FREE, 3), ("NHWC", 8, 9)),
        ({"channel_order": "gray"}, (1, 1, 20, 30), ("NCHW", 20, 30)),
        ({"layout": "nhwc"}, (FREE,) * 4, ("NHWC", 64, 96)),
    ],
)
def test_the_model_gives_layout_and_size_and_the_preset_fills_what_is_free(keys, shape, fitted):
    settings = Preprocess(**keys).fitted_to(tensor(*shape), (64, 96))
    assert (settings.layout, *settings.size_hw) == fitted


@pytest.mark.parametrize(
    ("keys", "shape", "fix"),
    [
        ({"height": 21}, (1, 3, 20, 30), "Remove 'height'"),
        ({}, (1, 1, 20, 30), 'channel_order = "GRAY"'),
        ({}, (FREE,) * 4, "Set layout"),
        ({"layout": "NHWC"}, (1, 3, 20, 30), "Set layout"),
        ({}, (1, 4, 20, 30), "has 4 channels.*from pre-processed arrays"),
        ({}, (1, 20, 30, 13), "has 13 channels"),
        ({}, (1, 128), "no batch of images"),
        ({}, (1, 3, FREE, FREE), "Set height and width"),
    ],
)
def test_a_spec_that_does_not_fit_the_input_gets_a_fix(keys, shape, fix):
    with pytest.raises(InputError, match=fix):
        _ = Preprocess(**keys).fitted_to(tensor(*shape), None).size_hw


def test_the_pipeline_fills_a_fixed_batch_and_reads_quantized_outputs():
    spec = Spec(preprocess=Preprocess(height=4, width=8, layout="NCHW"), decoder={"type": "yolov8"})
    output = TensorSpec(name="out", dtype="uint8", shape=(2, 5, 6), scale=0.5, zero_point=10)
    pipeline = Pipeline(spec, tensor(2, 3, 4, 8), [output])
    codes = np.full(output.shape, 10, np.uint8)
    codes[0, :, 3] = [18, 14, 14, 14, 11]

    feeds, framing = pipeline.prepare(ORANGE)
    found = pipeline.decode({"out": codes}, framing)

    assert feeds["images"].shape == (2, 3, 4, 8)
    assert found.to_dict(["cat"]) == {
        "detections": [{"box": [3, 1, 5, 3], "score": 0.5, "class_id": 0, "label": "cat"}]
    }


@pytest.mark.parametrize("image_hw", [(108, 192), (180, 320), (72, 128), (109, 192)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_shortcut_for_whole_factors_gives_linear_samplings_own_pixels(image_hw, dtype):
    rgb = np.random.default_rng(0).integers(0, 256, (*image_hw, 3), np.uint8)
    tensor, _ = preprocess(rgb, Preprocess(height=36, width=64, layout="NHWC"), dtype)
    np.testing.assert_array_equal(tensor[0], cv2.resize(rgb, (64, 36)))


@pytest.mark.parametrize(
    ("image_hw", "keys", "content_hw", "offset_xy"),
    [
        ((427, 640), {"crop_fraction": 0.875}, (256, 383), (-80, -16)),
        ((427, 640), {"crop_fraction": 0.875, "crop_offset": "floor"}, (256, 383), (-79, -16)),
        ((640, 480), {"crop_fraction": 0.95}, (313, 235), (-6, -44)),
        ((300, 300), {"crop_fraction": 0.9655173}, (232, 232), (-4, -4)),
        ((100, 200), {}, (224, 448), (-112, 0)),
        ((100, 200), {"resize": "stretch_crop", "crop_fraction": 0.875}, (256, 256), (-16, -16)),
        ((100, 200), {"resize": "stretch", "crop_fraction": 0.875}, (224, 224), (0, 0)),
    ],
)
def test_where_a_crop_lies(image_hw, keys, content_hw, offset_xy):
    framing = frame(image_hw, Preprocess(**{"height": 224, "width": 224, "resize": "center_crop", **keys}))
    assert (framing.content_hw, framing.offset_xy) == (content_hw, offset_xy)
    whole = np.add([0, 0, *content_hw[::-1]], 2 * offset_xy)
    np.testing.assert_allclose(framing.to_image(whole), [0, 0, *image_hw[::-1]], atol=1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_a_crop_equals_resizing_the_whole_image_and_cutting_it(seed):
    rng = np.random.default_rng(seed)
    rgb = rng.integers(0, 256, (*rng.integers(40, 120, 2), 3), np.uint8)
    (height, width), antialias = rng.integers(24, 64, 2).tolist(), bool(seed % 4)
    settings = Preprocess(
        height=height,
        width=width,
        layout="NHWC",
        resize=["center_crop", "stretch_crop"][seed // 12],
        crop_fraction=rng.uniform(0.7, 1),
        interpolation=["linear", "linear", "cubic", "lanczos"][seed % 4],
        antialias=antialias,
    )
    tensor, framing = preprocess(rgb, settings, ["uint8", "float32"][seed % 3 % 2])

    size_wh, (x, y) = framing.content_hw[::-1], framing.offset_xy
    pillows = Image.fromarray(rgb).resize(size_wh, PILLOW_FILTERS[settings.interpolation])
    whole = np.asarray(pillows) if antialias else cv2.resize(rgb, size_wh)
    np.testing.assert_array_equal(tensor[0], whole[-y : height - y, -x : width - x])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("order", "pixel"), [("RGB", [200, 20, 2]), ("BGR", [2, 20, 200]), ("GRAY", [72])])
def test_a_padding_colour_is_red_green_blue_in_any_channel_order(order, pixel, dtype):
    keys = {"resize": "letterbox_top_left", "pad_value": [200, 20, 2], "channel_order": order}
    tensor, _ = preprocess(ORANGE, Preprocess(height=8, width=8, layout="NHWC", **keys), dtype)
    assert tensor[0, -1, -1].tolist() == pixel


def test_a_label_map_cannot_come_from_a_crop():
    with pytest.raises(ValueError, match="no labels outside"):
        Spec(preprocess={"resize": "center_crop"}, decoder={"type": "semantic"})
