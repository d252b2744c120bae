"""The page and /docs in Chromium. QUANTRT_SCREENSHOTS names a folder for images of them."""

import ast
import base64
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pycocotools import mask as coco

from quantrt.spec import Spec
from tests.doubles.bundles import make_bundle
from tests.quantrt.vision.masks import decode_rle
from tests.service.doubles import Gate, edit_manifest
from tests.service.images import JPEG, SCENE, saved

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
DROP = """async (text) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], "scene.jpg"));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""
MASK = """async (found) => {
    const { draw } = await import("./static/draw.js");
    const [height, width] = found.rle.size, canvas = document.createElement("canvas");
    draw(canvas, null, { image: { width, height } }, [found]);
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    return data.filter((_, at) => at % 4 == 3).join();
}"""
PIXELS = """(points) =>
    points.map(([x, y]) => [...view.getContext("2d").getImageData(x, y, 1, 1).data.slice(0, 3)])"""
DRAWN = """async ([found, points]) => {
    const { draw } = await import("./static/draw.js");
    const canvas = document.createElement("canvas");
    draw(canvas, null, { image: { width: 200, height: 200 } }, [found]);
    return points.map(([x, y]) => canvas.getContext("2d").getImageData(x, y, 1, 1).data[3] > 0);
}"""


def choose(page, data=JPEG, name="a.jpg"):
    page.set_input_files("#file", {"name": name, "mimeType": "application/octet-stream", "buffer": data})


def changed_spec(source, target, change):
    bundle = shutil.copytree(source, target)
    spec = json.loads((bundle / "manifest.json").read_text())["spec"]
    change(spec)
    edit_manifest(bundle, spec=spec)
    return bundle


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs Chromium: apt-get install chromium"
        )
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser, request):
    """A script error, a breach of the content policy or a request to another host fails the test."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    context.route(lambda url: "//127.0.0.1:" not in url, lambda route: faults.append(route.request.url))
    yield page
    if folder := os.environ.get("QUANTRT_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name[5:25]}.png")
    context.close()
    assert faults == []


def test_boxes_follow_the_threshold_and_the_curl_line_is_copied(client, page):
    page.goto(str(client.base_url))
    page.evaluate(DROP, base64.b64encode(JPEG).decode())
    expect(page.locator("#found li")).to_have_count(3)
    expect(page.locator("#latency tr")).to_have_count(7)
    page.locator("#threshold").fill("1")
    expect(page.locator("#summary")).to_contain_text("360, 0 found")
    page.locator("#threshold").fill("0.4")
    expect(page.locator("#found li")).to_have_count(3)
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    url = f"{client.base_url}/v1/models/detector/detect?score_threshold=0.4"
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == [
        "curl",
        "--data-binary",
        "@scene.jpg",
        url,
    ]


def test_masks_are_drawn_where_they_are_and_a_bad_file_says_why(client, page):
    page.goto(str(client.base_url))
    page.select_option("#model", "segmenter")
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": JPEG[:900]})
    expect(page.locator("#error")).to_contain_text("cut off")
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": JPEG})
    expect(page.locator("#summary")).to_contain_text("found")
    expect(page.locator("#error")).to_be_hidden()
    found = client.post("/v1/models/segmenter/segment", content=JPEG).json()["segments"][1]
    alpha = np.array(page.evaluate(MASK, found).split(","), int).reshape(SCENE.label_map.shape)
    np.testing.assert_array_equal(alpha > 0, decode_rle(found["rle"]))


def test_the_camera_streams_once_the_key_is_given(serve, detector_bundle, page):
    client, repository = serve({"detector": detector_bundle}, api_key="a+b/c???")
    page.goto(str(client.base_url))
    page.fill("#key", "a+b/c???")
    page.press("#key", "Enter")
    expect(page.locator("#curl")).to_contain_text("$QUANTRT_API_KEY")
    with page.expect_websocket() as opened:
        page.click("#camera")
    opened.value.wait_for_event("framereceived", lambda text: json.loads(text)["frame"] >= 2)
    expect(page.locator("#summary")).to_contain_text("found")
    page.click("text=Stop the camera")
    assert repository.find("detector").scheduler.usage.to_dict()["inference_count"] >= 3


def test_names_and_labels_stay_text(serve, detector_bundle, page, tmp_path):
    text, file_name = "<img src=x onerror=alert(1)> '猫'", "it's $(a) `b`.jpg"
    bundle = shutil.copytree(detector_bundle, tmp_path / "m")
    edit_manifest(
        bundle, spec=json.loads((bundle / "manifest.json").read_text())["spec"] | {"labels": [text] * 3}
    )
    page.goto(str(serve({text: bundle})[0].base_url))
    page.set_input_files("#file", {"name": file_name, "mimeType": "image/jpeg", "buffer": JPEG})
    expect(page.locator("#found bdi")).to_have_text([text] * 3)
    expect(page.locator("#model")).to_have_text(text)
    assert page.locator("img").count() == 0
    assert page.inner_text("#curl").startswith("curl --data-binary '@it'\\''s $(a) `b`.jpg' '")


def test_the_api_viewer_works_offline(client, page):
    page.goto(f"{client.base_url}/docs")
    page.click("[data-path='/v1/models/{name}/detect']")
    expect(page.locator("[data-param-name='score_threshold']")).to_be_visible()
    expect(page.locator("#models")).to_contain_text("segmenter: POST /v1/models/segmenter/segment")
    page.click("text=Try a model")
    expect(page.locator("#choose")).to_be_visible()


def test_the_legend_has_no_background_and_its_colours_are_those_of_the_outlines(client, page):
    segments = client.post("/v1/models/segmenter/segment", content=JPEG).json()["segments"][1:]
    page.goto(str(client.base_url))
    page.select_option("#model", "segmenter")
    choose(page)
    expect(page.locator("#found bdi")).to_have_text([each["label"] for each in segments])
    expect(page.locator("#summary")).to_contain_text(f" {len(segments)} found")
    swatches = page.locator("#found i").evaluate_all("(all) => all.map((one) => one.style.background)")
    edges = [np.argwhere(decode_rle(each["rle"]))[0, ::-1].tolist() for each in segments]
    assert [f"rgb{tuple(colour)}" for colour in page.evaluate(PIXELS, edges)] == swatches
    # Any twelve classes get colours that are far apart, whatever their ids.
    paint = "async (ids) => ids.map((await import('./static/draw.js')).newPalette())"
    colours = np.array(page.evaluate(paint, list(range(0, 96, 8))))
    assert np.sort(np.linalg.norm(colours[:, None] - colours, axis=2))[:, 1].min() > 55


def test_the_slider_starts_at_the_models_threshold_and_a_drag_sends_one_request(client, page):
    page.goto(str(client.base_url))
    choose(page)
    expect(page.locator("#found li")).to_have_count(3)
    expect(page.locator("#threshold")).to_have_value("0.5")
    box = page.locator("#threshold").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"], box["y"] + box["height"] / 2, steps=15)
    page.mouse.up()
    expect(page.locator("#summary")).to_contain_text(" 0 found")
    stats = client.get("/v1/stats").json()["models"][0]
    assert (stats["requests"], stats["errors"]) == (2, 0)


def test_old_results_give_way_to_a_busy_sign_and_no_request_is_abandoned(client, page):
    page.goto(str(client.base_url))
    choose(page)
    expect(page.locator("#found li")).to_have_count(3)
    with Gate(client.server_context.repository.find("detector")) as gate:
        with page.expect_request("**/detect"):
            choose(page, name="b.jpg")
        expect(page.locator("#busy")).to_be_visible()
        expect(page.locator("#found li")).to_have_count(0)
        expect(page.locator("#view")).to_be_hidden()
        gate.await_call()
        page.select_option("#model", "segmenter")
    expect(page.locator("#found")).to_contain_text("%")
    expect(page.locator("#busy")).to_be_hidden()
    assert "quantrt_errors_total{" not in client.get("/metrics").text


@pytest.mark.parametrize("model", ["detector", "segmenter"])
def test_old_results_give_way_to_a_new_threshold_or_model(client, page, model):
    page.goto(str(client.base_url))
    choose(page)
    expect(page.locator("#found li")).to_have_count(3)
    with Gate(client.server_context.repository.find(model)):
        if model == "detector":
            page.locator("#threshold").fill("0.4")
        else:
            page.select_option("#model", model)
        expect(page.locator("#busy")).to_be_visible()
        expect(page.locator("#found li")).to_have_count(0)
        expect(page.locator("#summary")).to_be_empty()
    expect(page.locator("#summary")).to_contain_text("found")
    expect(page.locator("#busy")).to_be_hidden()


def test_a_stopped_server_is_named_and_the_camera_reconnects(serve, detector_bundle, page):
    client, _ = serve({"detector": detector_bundle})
    page.goto(str(client.base_url))
    page.click("#camera")
    expect(page.locator("#summary")).to_contain_text("found")
    client.stop_server()
    expect(page.locator("#offline")).to_contain_text("quantrt serve is running")
    expect(page.locator("#summary")).to_be_empty()
    serve({"detector": detector_bundle}, port=client.base_url.port)
    expect(page.locator("#summary")).to_contain_text("found")
    expect(page.locator("[role=alert]:visible")).to_have_count(0)


def test_the_list_follows_the_server_and_each_version_has_its_own_latency(
    serve, detector_bundle, page, tmp_path
):
    shutil.copytree(detector_bundle, tmp_path / "m/1")
    client, repository = serve(tmp_path, versions=0)
    page.goto(str(client.base_url))
    expect(page.locator("#model option")).to_have_text(["m, version 1"])
    shutil.copytree(detector_bundle, tmp_path / "m/2")
    (shutil.copytree(detector_bundle, tmp_path / "broken") / "model.onnx").write_bytes(b"")
    repository.refresh()
    expect(page.locator("#model option")).to_have_text(["m, version 2", "m, version 1"])
    expect(page.locator("#faults")).to_contain_text("broken failed to load")
    for _ in range(3):
        client.post("/v1/models/m/detect", content=JPEG)
    page.select_option("#model", "m, version 1")
    choose(page)
    expect(page.locator("#latency tr")).to_have_count(7)
    last, p50, p99 = map(float, page.locator("#latency tr").last.locator("td").all_inner_texts()[2:])
    assert last == p50 == p99


def test_the_key_opens_the_links_and_survives_the_back_button(serve, detector_bundle, page):
    page.goto(str(serve({"detector": detector_bundle}, api_key="k")[0].base_url))
    page.fill("#key", "k")
    page.press("#key", "Enter")
    for link, text in (("Stats", "uptime_s"), ("Metrics", "quantrt_model_ready")):
        page.click(f"nav >> text={link}")
        expect(page.locator("#viewed")).to_contain_text(text)
        page.click("text=Close")
    page.click("nav >> text=API")
    expect(page.locator("#models")).to_contain_text("detector: POST")
    page.go_back()
    choose(page)
    expect(page.locator("#found li")).to_have_count(3)


def test_every_format_is_shown_as_the_model_saw_it_and_errors_speak_of_images(client, page):
    exif, upright = Image.Exif(), Image.fromarray(SCENE.rgb)
    exif[0x0112] = 6
    turned = saved(upright.transpose(Image.Transpose.ROTATE_90), "WEBP", exif=exif, lossless=True, method=0)
    centres = (SCENE.boxes_xyxy[:, :2] + SCENE.boxes_xyxy[:, 2:]).astype(int) // 2
    page.goto(str(client.base_url))
    for data in (turned, saved(upright, "TIFF"), saved(upright, "PPM")):
        choose(page, data)
        expect(page.locator("#found li")).to_have_count(3)
        shown = page.evaluate(PIXELS, centres.tolist())
        np.testing.assert_allclose(shown, SCENE.rgb[centres[:, 1], centres[:, 0]], atol=25)
    for data, cause in ((b"", "The image is empty"), (b'{"a": 1}', "This is not an image")):
        choose(page, data)
        expect(page.locator("#error")).to_contain_text(cause)


def test_labels_are_listed_and_only_the_demos_models_offer_a_sample(serve, detector_bundle, page, tmp_path):
    other = changed_spec(detector_bundle, tmp_path / "m", lambda spec: spec.update(labels=["a", "b", "c"]))
    page.goto(str(serve({"demo": detector_bundle, "other": other})[0].base_url))
    expect(page.locator("#labels")).to_have_text("circle, square, triangle")
    page.click("#sample")
    expect(page.locator("#summary")).to_contain_text("480 \u00d7 360")
    page.select_option("#model", "other")
    expect(page.locator("#labels")).to_have_text("a, b, c")
    expect(page.locator("#sample")).to_be_hidden()


def test_a_classifiers_labels_are_listed_with_their_scores(serve, page, tmp_path):
    graph = "g (float[1,3,8,8] x) => (float[1,3] y) { y = ReduceMean<axes=[2,3], keepdims=0>(x) }"
    bundle, labels = make_bundle(tmp_path / "m", graph, "fp32").path, ["red", "green", "blue"]
    preprocess = {"height": 8, "width": 8, "layout": "NCHW", "std": 255}
    spec = Spec(labels=labels, preprocess=preprocess, decoder={"type": "classify"})
    edit_manifest(bundle, spec=spec.model_dump())
    client, _ = serve({"m": bundle})
    page.goto(str(client.base_url))
    choose(page, saved(Image.new("RGB", (16, 16), (0, 255, 99)), "PNG"), "a.png")
    expect(page.locator("#found li bdi")).to_have_text(["green", "blue", "red"])
    expect(page.locator("#found li").first).to_have_text(re.compile(r"green[01]\.\d\d"))


def test_an_instance_has_its_mask_and_its_box(client, page):
    page.goto(str(client.base_url))
    # Down the columns: the 40 columns from x = 80 are inside.
    rle = coco.frPyObjects({"size": [200, 200], "counts": [16000, 8000, 16000]}, 200, 200)
    found = {"box": [20, 40, 180, 190], "score": 0.9, "class_id": 0, "label": "a"}
    found["rle"] = rle | {"counts": rle["counts"].decode()}
    assert page.evaluate(DRAWN, [found, [(100, 100), (20, 100), (50, 100)]]) == [True, True, False]


def test_keypoints_and_corners_are_drawn_and_the_request_is_offered_as_python(client, page):
    page.goto(str(client.base_url))
    found = {"box": [20, 40, 180, 190], "score": 0.9, "class_id": 0, "label": "a"}
    pose = found | {"keypoints": [[60, 100, 0.9], [140, 100, 0.9], [60, 150, 0.1], *[[0, 0, 0]] * 14]}
    assert page.evaluate(DRAWN, [pose, [(60, 100), (100, 100), (60, 150)]]) == [True, True, False]
    turned = found | {"corners": [[100, 40], [180, 120], [100, 190], [20, 120]]}
    assert page.evaluate(DRAWN, [turned, [(140, 80), (180, 190)]]) == [True, False]

    choose(page, name='a"\\b.jpg')
    expect(page.locator("#found li")).to_have_count(3)
    page.select_option("#language", "Python")
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    nodes = ast.walk(ast.parse(page.evaluate("navigator.clipboard.readText()")))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert texts == {'a"\\b.jpg', "rb", f"{client.base_url}/v1/models/detector/detect"}
