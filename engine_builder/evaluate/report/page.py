"""Render `report.html`: a single file that needs no network and no script."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from engine_builder.evaluate.gate import Comparison
from engine_builder.evaluate.report import facts
from engine_builder.evaluate.report.cost import cost_section
from engine_builder.evaluate.report.elements import name_list, remark, section, table, tag
from engine_builder.evaluate.report.images import Example, examples_section, images_section
from engine_builder.evaluate.report.layers import error_section, ranges_section
from engine_builder.quantize.recovery.search import Solution
from quantrt.bundle.manifest import Accuracy, Manifest, Measure
from quantrt.console import count
from quantrt.options import Precision

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MAX_NAMES, _MAX_CLASSES, _MAX_REASONS = 40, 12, 20


def render_report(
    manifest: Manifest,
    solution: Solution,
    worst: Sequence[Comparison] | None,
    name: str = "bundle",
    examples: Sequence[Example] = (),
) -> str:
    """Render the report of the bundle `name`. `worst` is None if user data must be omitted."""
    labels, style = manifest.spec.labels if manifest.spec else [], Element("style")
    style.text = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: {manifest.accuracy.verdict}"),
        style,
    )
    versions = ", ".join(f"{package} {version}" for package, version in manifest.versions.items())
    body = tag(
        "body",
        tag("h1", name),
        remark(
            f"Built from {Path(manifest.source.path).name} ({', '.join(manifest.source.dialects)}). "
            f"{facts.describe_precision(manifest)}"
        ),
        _verdict(manifest),
        examples_section(examples if worst is not None else (), labels),
        _measures(manifest.accuracy),
        _float_layers(manifest),
        cost_section(manifest),
        _changes(manifest),
        images_section(worst, labels),
        error_section(solution),
        ranges_section(solution),
        tag(
            "footer",
            remark("Measured on the CPU, where INT8 is simulated. To measure an engine, run quantrt eval."),
            remark(f"{manifest.source.path}, SHA-256 {manifest.source.sha256[:16]}. {versions}."),
        ),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html") + "\n"


def _verdict(manifest: Manifest) -> Element:
    accuracy = manifest.accuracy
    headline = tag("strong", accuracy.verdict.capitalize())
    parts = [tag("p", headline, f" {accuracy.reason}", class_=f"verdict {accuracy.verdict}")]
    if accuracy.verdict == "fail":
        parts.append(tag("p", facts.REFUSED))
    if accuracy.blamed_layers:
        parts += [tag("h3", "Most sensitive layers"), name_list(accuracy.blamed_layers, _MAX_NAMES)]
    if accuracy.advice:
        parts += [tag("h3", "What to try"), tag("ul", *(tag("li", advice) for advice in accuracy.advice))]
    if steps := _next_steps(manifest):
        items = (tag("li", tag("code", command), f" {purpose}") for command, purpose in steps)
        parts += [tag("h3", "Next"), tag("ul", *items)]
    return tag("section", *parts)


def _next_steps(manifest: Manifest) -> list[tuple[str, str]]:
    """Return commands and their purposes. A bundle is made to be copied, so they do not name its path."""
    if manifest.accuracy.verdict == "fail":
        return []
    has_task = manifest.spec is not None and manifest.spec.task is not None
    purpose = (
        "checks its accuracy." if manifest.accuracy.verdict == "unverified" else "scores it on your labels."
    )
    steps = [
        (has_task, "quantrt predict BUNDLE IMAGE", "tries it. BUNDLE is the folder of this report."),
        (has_task, "quantrt eval BUNDLE --data IMAGES", purpose),
        (not has_task, "quantrt eval BUNDLE --data INPUTS.npz --min-sqnr DB", "checks its outputs."),
        (True, "quantrt engine BUNDLE", "builds the engine, on the Jetson or GPU machine."),
        (True, "quantrt serve BUNDLE", "serves it over HTTP."),
    ]
    return [(command, text) for applies, command, text in steps if applies]


def _measures(accuracy: Accuracy) -> Element | None:
    if not accuracy.measures:
        return None
    parts = [table(facts.MEASURE_HEADINGS, map(_measure_row, accuracy.measures))]
    if classes := sorted(accuracy.class_agreement.items(), key=lambda item: item[1])[:_MAX_CLASSES]:
        rows = [
            [tag("code", label), tag("span", tag("meter", value=iou), f" {iou:.3f}")]
            for label, iou in classes
        ]
        parts.append(table(("Classes that agree least", "IoU with the source"), rows))
    elif accuracy.class_recalls:
        recalls: list[list[Element | str]] = [
            [tag("code", each.label), str(each.images), f"{each.recall:.3f}"]
            for each in accuracy.class_recalls[:_MAX_CLASSES]
        ]
        parts.append(table(("Classes that agree least", "Images", "Recall of the source's results"), recalls))
    return section(
        "Agreement with the source", *parts, *map(remark, facts.describe_class_gaps(accuracy, _MAX_NAMES))
    )


def _measure_row(measure: Measure) -> list[Element | str]:
    name, *cells, result = facts.measure_cells(measure)
    described = tag("div", tag("code", name), remark(facts.MEANINGS.get(measure.name, "")))
    return [described, *cells, tag("b", result, class_="pass" if measure.passed else "fail")]


def _changes(manifest: Manifest) -> Element:
    if not manifest.changes:
        return section("What changed", remark("The model needed no change."))
    rows: list[list[Element | str]] = [
        [
            tag("details", tag("summary", change.description), name_list(change.nodes, _MAX_NAMES)),
            change.kind,
            str(len(change.nodes)),
            facts.show_sqnr(change.output_sqnr_db),
        ]
        for change in manifest.changes
    ]
    rows.append([tag("b", "The bundle against the source"), "", "", facts.show_sqnr(manifest.output_sqnr_db)])
    how = f"Output SQNR of each change, measured on {manifest.measured_on}. Higher is better."
    return section("What changed", remark(how), table(facts.CHANGE_HEADINGS, rows))


def _float_layers(manifest: Manifest) -> Element:
    by_reason = defaultdict(list)
    for name, why in manifest.coverage.float_layers.items():
        by_reason[why].append(name)
    parts = []
    for why, names in list(by_reason.items())[:_MAX_REASONS]:
        parts += [tag("h3", f"{count(len(names), 'layer')}, because {why}"), name_list(names, _MAX_NAMES)]
    if len(by_reason) > _MAX_REASONS:
        parts.append(remark("The others are in manifest.json."))
    int8 = manifest.precision is Precision.INT8
    otherwise = "None: every Conv, Gemm and MatMul is in INT8." if int8 else "All, because of --precision."
    return section("Layers in float", *(parts or [remark(otherwise)]))
