"""The page and /docs in Chromium. QUANTRT_SCREENSHOTS names a folder for images of them."""

import base64
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.quantrt.vision.masks import decode_rle
from tests.service.doubles import edit_manifest
from tests.service.images import JPEG, SCENE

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
    expect(page.locator("#found")).to_contain_text("background")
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
