"""Charts of per-layer quantization sensitivity, and of activation ranges over their histograms."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from engine_builder.evaluate.report.elements import remark, section, table, tag
from engine_builder.quantize.calibration.statistics import TensorStatistics
from engine_builder.quantize.plan import ActivationScale, edge_tensors
from engine_builder.quantize.recovery.search import Solution
from quantrt.console import count

_MAX_BARS, _WORST_LISTED, _MAX_RANGES, _BINS = 240, 10, 24, 64
_MAX_SPAN_DB = 60
# Below this distortion, a trial saw only the rounding of floats or no change at all.
_NO_EFFECT = 1e-14


def error_section(solution: Solution) -> Element:
    title = "Layer sensitivity"
    if not solution.harms:
        return section(title, remark("Not measured: this needs an INT8 build with --calib."))
    names = [node.name for node in solution.model.graph.nodes if node.name in solution.harms]
    decibels = {
        name: _decibels(solution.harms[name]) for name in names if not solution.harms[name] < _NO_EFFECT
    }
    if not decibels:
        return section(title, remark("No layer changed the outputs measurably."))
    left_out = len(names) - len(decibels)
    in_int8, worst = set(solution.plan.nodes), sorted(decibels, key=decibels.__getitem__)
    harms = {name: 10 ** (-own / 10) for name, own in decibels.items()}
    total = sum(harms.values())
    rows = [
        [
            tag("code", name),
            f"about {decibels[name]:.0f} dB",
            tag("span", tag("meter", value=f"{harms[name] / total:.3f}"), f" {harms[name] / total:.0%}"),
            "INT8" if name in in_int8 else "float",
        ]
        for name in worst[:_WORST_LISTED]
    ]
    return section(
        title,
        remark(
            "Estimated SQNR of the results with only that layer in INT8, from the first layer to the last. "
            "Taller is worse. These are estimates: layers are measured in groups, the worst groups are split "
            "further, and a group's error is shared among its layers. "
            "A higher --effort makes the groups smaller."
            + (f" Not shown: {count(left_out, 'layer')} with no measurable effect." if left_out else "")
            + ("" if in_int8 >= decibels.keys() else " Orange layers fell back to float.")
        ),
        _error_chart(decibels, in_int8),
        table(("Most sensitive layers", "Estimated SQNR", "Share of the error", "Runs in"), rows),
    )


def _decibels(harm: float) -> float:
    return -10 * math.log10(1e15 if math.isnan(harm) else min(max(harm, 1e-15), 1e15))


def _error_chart(decibels: dict[str, float], in_int8: set[str]) -> Element:
    names, step = list(decibels), math.ceil(len(decibels) / _MAX_BARS)
    # Where there are too many layers, a bar shows the worst of several neighbours.
    shown = [min(names[at : at + step], key=decibels.__getitem__) for at in range(0, len(names), step)]
    top = 10 * math.floor(min(decibels.values()) / 10)
    span = min(_MAX_SPAN_DB, 10 * math.ceil(max(decibels.values()) / 10 + 0.5) - top)
    marks = [tag("path", d=f"M0 {y}H{len(shown)}", class_="grid") for y in range(0, span + 1, 10)]
    for x, name in enumerate(shown):
        y = min(decibels[name] - top, span - 0.3)
        tip, kind = (
            tag("title", f"{name}: about {decibels[name]:.0f} dB"),
            "int8" if name in in_int8 else "float",
        )
        marks.append(
            tag("rect", tip, x=x + 0.1, y=f"{y:.1f}", width=0.8, height=f"{span - y:.1f}", class_=kind)
        )
    axis = tag("div", *(tag("span", f"{top + y} dB") for y in range(0, span + 1, 10)), class_="axis")
    return tag("div", axis, _svg(marks, len(shown), span, "Layer sensitivity"), class_="chart")


def ranges_section(solution: Solution) -> Element:
    title, scales = "Ranges", solution.plan.activations
    if not scales:
        return section(title, remark("No activation is quantized."))
    tensors = edge_tensors(solution.model.graph)
    edges = sorted(scales, key=lambda edge: _decibels(solution.harms.get(edge.node, 0)))[:_MAX_RANGES]
    names = {edge: tensors[edge].name for edge in edges}
    which = f"The {len(edges)} of {len(scales)} ranges " + (
        "of the most sensitive layers." if solution.harms else "that come first."
    )
    if not solution.statistics:
        rows = [[tag("code", names[e]), f"±{127 * scales[e].scale:.4g}", scales[e].origin] for e in edges]
        return section(
            title, remark(f"{which} Histograms need --calib."), table(("Tensor", "Range", "Origin"), rows)
        )
    cards = [
        _range_card(edge.node or "output", names[edge], scales[edge], solution.statistics.get(names[edge]))
        for edge in edges
    ]
    how = "Each chart counts a layer's inputs by magnitude, on a log scale. Those past the line are clipped."
    return section(title, remark(f"{which} {how}"), tag("div", *cards, class_="cards"))


def _range_card(node: str, tensor: str, scale: ActivationScale, seen: TensorStatistics | None) -> Element:
    limit, caption = 127 * scale.scale, tag("figcaption", tag("code", node, title=f"Input {tensor}"))
    facts, histogram = f"±{limit:.3g}, {scale.origin}", seen.histogram() if seen else None
    if seen is None or histogram is None or not histogram.counts.any():
        return tag("figure", caption, remark(f"{facts}; no histogram"))
    end = 1.04 * max(limit, histogram.peak)
    counts = np.log1p(np.histogram(histogram.centres, _BINS, (0, end), weights=histogram.counts)[0])
    steps = "".join(f"V{y}h1" for y in np.rint(100 - 96 * counts / max(counts.max(), 1)).astype(int))
    marks = [
        tag("path", d=f"M0 100{steps}V100z", class_="int8"),
        tag("path", d=f"M{_BINS * limit / end:.2f} 0V100", class_="limit"),
    ]
    # A value within half a step of the limit is only rounded, and so may be all of the bin that holds it.
    rounded, lower_edges = limit + scale.scale / 2, histogram.centres - histogram.centres[0]
    clipped = histogram.counts[lower_edges > rounded].sum() / histogram.counts.sum()
    facts += f"; clips {_percent(max(clipped, 1e-9) if histogram.peak > rounded else 0)}"
    if seen.peak > max(rounded, histogram.peak):
        facts += f", apart from outlier samples that reach {seen.peak:.3g}"
    return tag(
        "figure",
        caption,
        _svg(marks, _BINS, 100, f"Histogram of {tensor}"),
        tag("div", tag("span", "0"), tag("span", f"{end:.3g}"), class_="ends"),
        remark(facts),
    )


def _percent(share: float) -> str:
    return "nothing" if not share else "<0.001%" if share < 1e-5 else f"{float(f'{100 * share:.2g}'):g}%"


def _svg(marks: Sequence[Element], width: int, height: int, label: str) -> Element:
    # It stretches to any window, so all text stays outside it.
    box = f"0 0 {width} {height}"
    return tag("svg", *marks, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)
