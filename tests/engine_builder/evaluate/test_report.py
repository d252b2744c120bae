import base64
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from markdown_it import MarkdownIt

from engine_builder.evaluate.report.markdown import build_markdown
from engine_builder.evaluate.report.page import render_report
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.quantize.calibration.statistics import TensorStatistics
from engine_builder.quantize.plan import ActivationScale, Plan
from engine_builder.quantize.recovery.search import Solution
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Accuracy, Change
from quantrt.options import EngineChoice, Method, Precision
from quantrt.vision.images import decode_image
from tests.commands import SAMPLES, quantrt

MARKUP = '<script>x</script>"><img src=x> a|b *c* _d_ [e](f) `g` \\ &amp; ~~h~~ http://i.example 層'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def page_of(bundle):
    return Page((bundle / "report.html").read_text(encoding="utf-8"))


def solution_of(names):
    tensors = [gs.Variable(f"{name} in") for name in [*names, "last"]]
    nodes = [
        gs.Node("Relu", name, inputs=[tensors[i]], outputs=[tensors[i + 1]]) for i, name in enumerate(names)
    ]
    seen = TensorStatistics.of(np.linspace(0, 4, 1000, dtype=np.float32)[None])
    return Solution(
        FloatModel(gs.Graph(nodes, tensors[:1], tensors[-1:])),
        Method.MSE,
        Plan({Edge(name, 0): ActivationScale(3 / 127, "measured") for name in names}),
        {tensor.name: seen for tensor in tensors},
        harms={name: index * 1e-6 for index, name in enumerate(names)},
    )


def manifest_naming(names, bundle):
    manifest = Bundle.open(bundle).manifest
    manifest.source.path = names[0].replace("/", "")
    manifest.coverage.float_layers = dict.fromkeys(names, "it is so")
    manifest.changes = [Change(name="x", description="Changed", kind="exact", nodes=names)]
    manifest.accuracy = Accuracy(verdict="fail", blamed_layers=names[:5], class_agreement={names[0]: 0.5})
    return manifest


@pytest.mark.parametrize("fixture", ["detector_bundle", "segmenter_bundle"])
def test_a_report_stands_alone_with_charts_and_images(fixture, request):
    bundle = request.getfixturevalue(fixture)
    page = page_of(bundle)
    assert f"Pass {Bundle.open(bundle).manifest.accuracy.reason}" in page.text
    assert page.tags.count("svg") > 2
    assert not {"script", "link"} & set(page.tags)
    images = [base64.b64decode(link.removeprefix("data:image/jpeg;base64,")) for link in page.links]
    assert [decode_image(data).shape for data in images] == [(360, 480, 3)] * 12
    order = ["quantrt serve BUNDLE", "What the source finds", "Layers in float", "Worst images", "Ranges"]
    assert sorted(order, key=page.text.index) == order
    assert f"<h1>{bundle.name}</h1>" in (bundle / "report.html").read_text(encoding="utf-8")


def test_a_failure_is_reported_in_both_forms_and_no_probe_keeps_images_out(scene_folder, tmp_path):
    flags = ["--config", SAMPLES / "detector.toml", "--calib", scene_folder, "--effort", "fast", "--no-probe"]
    flags += ["--engine", "none", "--threshold", "box_iou=1", "--markdown", tmp_path / "ci.md"]
    quantrt("build", SAMPLES / "detector.onnx", "--out", tmp_path / "b", *flags, status=1)
    page, accuracy = page_of(tmp_path / "b"), Bundle.open(tmp_path / "b").manifest.accuracy
    markdown = Page(MarkdownIt().render((tmp_path / "ci.md").read_text(encoding="utf-8")))
    for fact in (accuracy.reason, accuracy.blamed_layers[0], accuracy.advice[0], "FAIL", "refuse this"):
        assert fact in page.text
        assert fact in markdown.text
    assert not page.links
    assert ".jpg" not in page.text


def test_a_build_with_no_data_and_no_spec_has_a_report(tmp_path):
    plain = {"precision": Precision.FP32, "engine": EngineChoice.NONE}
    build_bundle(BuildOptions(model=SAMPLES / "detector.onnx", out=tmp_path / "b", **plain))
    text = page_of(tmp_path / "b").text
    assert "Unverified" in text
    assert "FP32, with no INT8 layers" in text


def test_names_stay_text(detector_bundle, tmp_path):
    manifest = manifest_naming([MARKUP, "line\nbreak\x1b\udcff"], detector_bundle)
    html = render_report(manifest, solution_of([MARKUP, "line\nbreak\x1b\udcff"]), [])
    markdown = (
        MarkdownIt().enable(["table", "strikethrough"]).render(build_markdown(Bundle(tmp_path, manifest)))
    )
    for page in (Page(text.encode().decode()) for text in (html, markdown)):
        assert page.text.count(MARKUP) >= 2
        assert not {"script", "img", "a", "em", "s"} & set(page.tags)


def test_a_huge_model_gives_a_small_report_with_the_worst_layers_first(detector_bundle, tmp_path):
    names = [f"backbone/block_{index}/conv" for index in range(10_000)]
    manifest = manifest_naming(names, detector_bundle)
    html = render_report(manifest, solution_of(names), [])
    ranges = Page(html).text.partition("24 of 10000 ranges")[2]
    assert len(html) < 100_000
    assert len(build_markdown(Bundle(tmp_path, manifest))) < 5000
    assert ranges.index("block_9999/") < ranges.index("block_9998/")
    assert "±3, measured; clips 25%" in ranges


def test_sensitivity_is_an_estimate_in_graph_order_without_unmeasured_layers(detector_bundle):
    solution = replace(
        solution_of(["first", "second", "third"]), harms={"third": 1e-2, "second": 0, "first": 1e-3}
    )
    text = Page(render_report(Bundle.open(detector_bundle).manifest, solution, [])).text
    assert text.index("first: about 30 dB") < text.index("third: about 20 dB")
    assert "150 dB" not in text and "1 layer with no measurable effect" in text


@pytest.mark.parametrize(
    ("peaks", "claim"),
    [
        ([255], "clips nothing"),
        ([255] * 20 + [2550], "clips nothing, apart from outlier samples that reach 2.55e+03"),
    ],
)
def test_clipping_is_claimed_only_where_it_happens(peaks, claim, detector_bundle):
    pixels = np.arange(256, dtype=np.float32)[None] / 255
    seen = sum((TensorStatistics.of((pixels * peak).round()) for peak in peaks), TensorStatistics())
    plan = Plan({Edge("a", 0): ActivationScale(255 / 127, "measured")})
    solution = replace(solution_of(["a"]), plan=plan, statistics={"a in": seen})
    assert f"{claim}</p>" in render_report(Bundle.open(detector_bundle).manifest, solution, [])
