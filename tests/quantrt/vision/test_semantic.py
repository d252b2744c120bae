import io

import numpy as np
import pytest
from PIL import Image

from quantrt.errors import InputError
from quantrt.vision.decoders.semantic import Semantic
from quantrt.vision.preprocess import Preprocess, frame, preprocess

INPUT_HW = (96, 128)

# From the model's input, in which class k is colour channel k, to each form of output.
FORMS = {
    "logits": lambda planes: planes[None],
    "logits-nhwc": lambda planes: planes.transpose(1, 2, 0)[None],
    "logits-at-half-size": lambda planes: planes.reshape(1, 3, 48, 2, 64, 2).mean(axis=(3, 5)),
    "logits-nhwc-at-half-size": lambda planes: FORMS["logits-at-half-size"](planes).transpose(0, 2, 3, 1),
    "label-map": lambda planes: planes.argmax(axis=0)[None],
    "label-map-nchw": lambda planes: planes.argmax(axis=0)[None, None].astype(np.int32),
    "label-map-nhwc": lambda planes: planes.argmax(axis=0)[None, ..., None].astype(np.uint8),
}


def framing_for(image_hw):
    return frame(image_hw, Preprocess(height=INPUT_HW[0], width=INPUT_HW[1]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "letterbox_top_left"])
@pytest.mark.parametrize(("image_hw", "layout"), [((150, 290), "NCHW"), ((230, 160), "NHWC")])
def test_a_painted_mask_comes_back_where_it_was_painted(form, resize, image_hw, layout):
    truth = np.zeros(image_hw, np.uint8)
    truth[10:70, 20:90], truth[-60:, -50:] = 1, 2
    settings = Preprocess(height=INPUT_HW[0], width=INPUT_HW[1], resize=resize, layout=layout)
    tensor, framing = preprocess(255 * np.eye(3, dtype=np.uint8)[truth], settings, "float32")
    outputs = [FORMS[form](tensor[0] if layout == "NCHW" else tensor[0].transpose(2, 0, 1))]

    label_map = Semantic().decode(outputs, framing).label_map

    assert Semantic().count_classes(outputs, INPUT_HW) == (3 if "logits" in form else None)
    assert (label_map.shape, label_map.dtype) == (image_hw, np.uint8)
    for class_id in (1, 2):
        found, painted = label_map == class_id, truth == class_id
        assert (found & painted).sum() / (found | painted).sum() > 0.9


def test_the_spec_settles_a_layout_that_shapes_cannot():
    logits = np.zeros((1, 8, 8, 8), np.float32)
    logits[..., 5] = 1
    framing = frame((8, 8), Preprocess(height=8, width=8))
    assert (Semantic(layout="NHWC").decode([logits], framing).label_map == 5).all()
    assert (Semantic().decode([logits], framing).label_map == 0).all()


@pytest.mark.parametrize("class_id", [255, 300])
def test_the_png_holds_class_ids_beyond_eight_bits(class_id):
    labels = np.zeros((1, *INPUT_HW), np.int64)
    labels[0, :, 64:] = class_id
    png = Semantic().decode([labels], framing_for((2, 4))).to_png()
    assert np.asarray(Image.open(io.BytesIO(png))).tolist() == [[0, 0, class_id, class_id]] * 2


@pytest.mark.parametrize("shape", [(1, 1000), (1, 84, 8400), (1, 1, *INPUT_HW)])
def test_outputs_that_are_no_masks_are_refused_with_their_shapes(shape):
    with pytest.raises(InputError, match="expects logits") as refusal:
        Semantic().count_classes([np.zeros(shape, np.float32)], INPUT_HW)
    assert str(list(shape)) in str(refusal.value)
