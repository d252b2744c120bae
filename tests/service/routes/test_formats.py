"""Filters, reply formats, several images, and images as people send them."""

import base64
import io

import cv2
import numpy as np
import pytest
from PIL import Image

from quantrt.vision.draw import to_jpeg
from quantrt.vision.images import decode_scaled
from quantrt.vision.masks import outline
from tests.service.images import JPEG, SCENE, assert_finds_the_shapes, saved, scene_with

DETECT, SEGMENT = "/v1/models/detector/detect", "/v1/models/segmenter/segment"
PICTURE = Image.fromarray(SCENE.rgb)


def filled(polygons, size_hw):
    mask = np.zeros(size_hw, np.uint8)
    for polygon in polygons:
        cv2.fillPoly(
            mask, [np.int32(ring).reshape(-1, 2) for ring in (polygon["outer"], *polygon["holes"])], 1
        )
    return mask > 0


def test_classes_are_chosen_by_label_or_id_before_the_best_are_counted(client):
    def found(query):
        return client.post(f"{DETECT}?{query}", content=JPEG).json()["detections"]

    everything = found("")
    other = next(each for each in everything if each["class_id"] != everything[0]["class_id"])
    assert found(f"classes={other['label']}&max_detections=1") == [other]
    assert found(f"classes={other['class_id']}") == [
        each for each in everything if each["label"] == other["label"]
    ]
    assert found("classes=0, square&classes=triangle") == found("classes=") == everything


def test_polygons_fill_to_the_same_masks_as_the_png(client):
    label_map = np.asarray(Image.open(io.BytesIO(client.post(f"{SEGMENT}?format=png", content=JPEG).content)))
    segments = client.post(f"{SEGMENT}?format=polygons", content=JPEG).json()["segments"]
    assert sum(each["area"] for each in segments) == label_map.size
    assert segments[0]["polygons"][0]["holes"]
    for each in segments:
        np.testing.assert_array_equal(
            filled(each["polygons"], label_map.shape), label_map == each["class_id"]
        )
    assert outline(np.zeros((4, 4), bool)) == []


@pytest.mark.parametrize("route", [DETECT, SEGMENT])
def test_an_overlay_is_the_image_with_something_drawn_on_it(client, route):
    reply = client.post(f"{route}?format=overlay", content=JPEG)
    changed = np.abs(np.asarray(Image.open(io.BytesIO(reply.content)), int) - SCENE.rgb).max(axis=2) > 30
    assert reply.headers["content-type"] == "image/jpeg"
    assert 0.01 < changed.mean() < 0.5


def test_several_images_get_their_own_replies_in_order(client):
    scenes = [scene_with(count, count, (300 + count, 400)) for count in (1, 2, 3)]
    files = [to_jpeg(scene.rgb) for scene in scenes]
    texts = [base64.b64encode(file).decode() for file in files]
    for way in ({"files": [("file", file) for file in files]}, {"json": {"images": texts}}):
        for reply, scene in zip(client.post(DETECT, **way).json()["results"], scenes, strict=True):
            assert_finds_the_shapes(reply, scene)
    assert len(client.post(DETECT, files={"files": JPEG}).json()["results"]) == 1
    assert "Image 2: " in client.post(DETECT, files=[("file", JPEG), ("file", b"x")]).json()["error"]
    assert "one file" in client.post(f"{SEGMENT}?format=png", json={"images": texts}).json()["error"]


def test_images_as_people_save_them_give_the_clean_result(client):
    files = [
        saved(PICTURE, "JPEG", progressive=True, quality=95),
        saved(PICTURE.convert("CMYK"), "JPEG", quality=95),
        saved(PICTURE, "MPO", save_all=True, append_images=[PICTURE.resize((48, 36))], quality=95),
        saved(PICTURE.convert("RGBA"), "PNG"),
        saved(PICTURE.quantize(), "PNG"),
        cv2.imencode(".png", SCENE.rgb[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
        *(saved(PICTURE, kind) for kind in ("WEBP", "BMP", "TIFF")),
    ]
    for file in files:
        assert_finds_the_shapes(
            client.post(DETECT, content=file, headers={"content-type": "text/plain"}).json()
        )
    grey = [saved(PICTURE.convert("L").convert(mode), "PNG") for mode in ("L", "RGB")]
    first, second = (client.post(DETECT, content=file).json()["detections"] for file in grey)
    assert first == second != []


def test_a_bomb_or_a_foreign_format_is_refused_by_name(serve, detector_bundle):
    client, _ = serve({"detector": detector_bundle}, max_megapixels=1)
    header_only = saved(Image.new("1", (1001, 1000)), "PNG")[:60]
    for body, cause in ((header_only, "1 million pixels"), (b"\0\0\0\x18ftypheic" + bytes(99), "It is HEIC")):
        reply = client.post(DETECT, content=body)
        assert (reply.status_code, cause in reply.json()["error"]) == (400, True)


def test_a_scaled_decode_answers_in_the_images_own_pixels(serve, detector_bundle, segmenter_bundle):
    scene, exif = scene_with(3, size_hw=(720, 960)), Image.Exif()
    exif[0x0112] = 6
    file = saved(Image.fromarray(np.rot90(scene.rgb)), "JPEG", exif=exif, quality=95)
    bundles = {"detector": detector_bundle, "segmenter": segmenter_bundle}
    (whole, _), (scaled, _) = serve(bundles, scaled_decode=False), serve(bundles)
    boxes = [
        sorted(each["box"] for each in one.post(DETECT, content=file).json()["detections"])
        for one in (whole, scaled)
    ]
    labels = np.asarray(Image.open(io.BytesIO(scaled.post(f"{SEGMENT}?format=png", content=file).content)))

    assert boxes[0] != boxes[1]
    np.testing.assert_allclose(*boxes, atol=12)
    assert (labels == scene.label_map).mean() > 0.97
    assert decode_scaled(file, needed_hw=lambda _: (128, 128))[0].shape == (180, 240, 3)
    assert decode_scaled(file, needed_hw=lambda _: (361, 128))[0].shape == (720, 960, 3)
