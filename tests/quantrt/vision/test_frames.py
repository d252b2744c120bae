import cv2
import numpy as np
import pytest

from quantrt.vision.frames import raw_frame


@pytest.mark.parametrize("size_hw", [(180, 240), (60, 80), (90, 120), (50, 77)])
def test_resizing_before_the_conversion_matches_opencvs_conversion_and_then_resizing(size_hw):
    rng = np.random.default_rng(0)
    luma, chroma = rng.integers(70, 180, (180, 240), np.uint8), rng.integers(108, 148, (9, 12, 2), np.uint8)
    nv12 = np.vstack([luma, cv2.resize(chroma, (120, 90)).reshape(90, 240)])
    wanted = cv2.resize(cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), size_hw[::-1])
    difference = np.abs(raw_frame(nv12.tobytes(), "nv12", (180, 240)).to_rgb(size_hw).astype(int) - wanted)
    assert difference.mean() < 0.7 and difference.max() <= 4


def test_bt709_gives_the_standards_red():
    frame = raw_frame(bytes([63] * 4 + [102, 240]), "nv12", (2, 2), "bt709")
    np.testing.assert_allclose(frame.to_rgb()[0, 0], [255, 0, 0], atol=1)
