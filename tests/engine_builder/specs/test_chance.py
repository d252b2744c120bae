"""Wrong specs whose results look steady, or too faint to count, still cannot pass."""

import numpy as np
import pytest

from engine_builder.specs.check import check_spec
from quantrt.spec import Spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec

IMAGES = [np.full((32, 32, 3), 8 + 15 * index, np.uint8) for index in range(16)]


def pipeline(decoder, output_shape, std):
    settings = {"height": 32, "width": 32, "layout": "NCHW", "std": [std] * 3}
    spec = Spec.model_validate({"preprocess": settings, "decoder": decoder})
    image = TensorSpec(name="x", dtype="float32", shape=(1, 3, 32, 32))
    return Pipeline(spec, image, [TensorSpec(name="y", dtype="float32", shape=output_shape)])


def test_boxes_that_fill_any_image_are_doubted():
    rows = np.float32([[[-20, -20, 60, 60, 0.9, 0]]])
    check = check_spec(pipeline({"type": "rows"}, rows.shape, 255), lambda _: {"y": rows}, IMAGES)
    assert check.evidence.consistency > 0.5 and "follow a flip" in check.doubt


@pytest.mark.parametrize(("std", "doubted"), [(255, False), (1, True)])
def test_a_classifier_that_is_never_sure_is_doubted(std, doubted):
    def run(feeds):
        level = float(feeds["x"].mean())
        return {"y": np.float32([10 * (np.arange(100) == int(100 * level))])}

    assert bool(check_spec(pipeline({"type": "classify"}, (1, 100), std), run, IMAGES).doubt) == doubted
