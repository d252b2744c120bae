import numpy as np
import pytest

from quantrt.vision.results import Detections, Segmentation, draw


def black(height=200, width=300):
    rgb = np.zeros((height, width, 3), np.uint8)
    rgb.flags.writeable = False
    return rgb


def one_box(*box):
    return Detections(np.array([box], np.float32), np.array([0.9]), np.array([0]))


def test_a_box_is_outlined_and_tagged_but_not_filled():
    marked = draw(black(), one_box(50, 60, 150, 160), ["猫 <b>"]).any(axis=2)
    assert marked[60:160, 50].all() and marked[160, 50:150].all() and marked[45:60, 50:70].any()
    assert not marked[70:150, 60:140].any() and not marked[170:].any()


@pytest.mark.parametrize(("first_label", "tinted"), [("background", False), ("road", True)])
def test_every_class_but_the_background_is_tinted(first_label, tinted):
    label_map = np.zeros((200, 300), np.uint8)
    label_map[100:, 150:] = 1
    marked = draw(black(), Segmentation(label_map), [first_label, "car"]).any(axis=2)
    assert marked[100:, 150:].all()
    assert (marked[100:, :150] == tinted).all()


def test_a_picture_smaller_than_its_tag_can_be_drawn():
    assert draw(black(1, 1), one_box(0, 0, 1, 1), []).any()
    assert draw(black(1, 1), Segmentation(np.ones((1, 1), np.uint8)), []).any()
