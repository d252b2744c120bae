import numpy as np
import pytest

from quantrt.vision.results import Segmentation
from tests.quantrt.vision.masks import decode_rle


def random_label_map(rng):
    """Runs from one pixel to a whole image long, so that counts need one to four characters."""
    height, width = rng.choice([1, 2, 7, 60, 400], 2)
    lengths = np.ceil(rng.random(200) ** 4 * rng.choice([2, 40, 3000, 200_000])).astype(int)
    classes = rng.choice([0, 1, 2, 255, 300][: rng.integers(1, 6)], 200).astype(np.uint16)
    label_map = np.resize(np.repeat(classes, lengths), (width, height)).T
    return np.ascontiguousarray(label_map, np.uint8 if label_map.max() < 256 else np.uint16)


@pytest.mark.parametrize("seed", range(60))
def test_every_class_decodes_to_its_own_pixels(seed):
    label_map = random_label_map(np.random.default_rng(seed))
    segments = Segmentation(label_map).to_dict([])["segments"]
    assert [segment["class_id"] for segment in segments] == np.unique(label_map).tolist()
    for segment in segments:
        own = label_map == segment["class_id"]
        np.testing.assert_array_equal(decode_rle(segment["rle"]), own)
        assert segment["area"] == own.sum()


def test_counts_go_down_the_columns_and_start_with_the_pixels_outside():
    segments = Segmentation(np.array([[1, 0, 0], [1, 1, 0]], np.uint8)).to_dict(["sky"])["segments"]
    assert segments == [
        {"class_id": 0, "label": "sky", "area": 3, "rle": {"size": [2, 3], "counts": "2111"}},
        {"class_id": 1, "label": "1", "area": 3, "rle": {"size": [2, 3], "counts": "021O1"}},
    ]
