"""Format inspection reports for the terminal."""

import textwrap
from collections.abc import Iterator

from engine_builder.checks.findings import Finding, Severity, Verdict, some_names
from engine_builder.checks.targets import LIMITS
from engine_builder.evaluate.report.facts import headline
from engine_builder.inspection.explain import Explanation
from engine_builder.inspection.report import BuildOutlook, Report
from engine_builder.quantize.cost.summary import describe_cost
from quantrt.console import count

_WIDTH = 100
_DETAILS_SHOWN, _NODES_SHOWN = 4, 5
_HEADINGS = {
    Severity.BLOCKED: "Blocks the build",
    Severity.WRONG: "Would be silently wrong",
    Severity.FLOAT: "Would run in float",
    Severity.WARNING: "Warnings",
}
_VERDICTS = {
    Verdict.BLOCKED: "blocked. TensorRT cannot build this file as it is.",
    Verdict.WRONG: "silently wrong. TensorRT builds an engine that does not compute what the file says.",
    Verdict.FLOAT: "runs in float. TensorRT builds it, but leaves quantized layers out of INT8.",
    Verdict.OK: "ok. TensorRT accepts the file and runs it as written.",
}


def render_report(report: Report) -> str:
    lines = [
        f"Model:    {report.model}, opset {report.opset}",
        f"Inputs:   {', '.join(map(str, report.inputs))}",
        f"Dialect:  {', '.join(report.dialects)}",
        f"Target:   {LIMITS[report.target].title}",
    ]
    for severity, heading in _HEADINGS.items():
        findings = [finding for finding in report.findings if finding.severity == severity]
        if findings:
            lines += ["", f"{heading}:", *(line for finding in findings for line in _finding(finding))]
    if report.predicted_cost is not None:
        lines += ["", *describe_cost(report.predicted_cost, nodes=_NODES_SHOWN)]
    lines += ["", *_coverage(report)]
    if report.build is not None:
        lines += ["", *_outlook(report.build)]
    if report.build is not None and (cost := report.build.predicted_cost) is not None:
        if report.predicted_cost is None:
            title = "Predicted cost after quantrt build, without accuracy recovery,"
            lines += ["", *describe_cost(cost, nodes=_NODES_SHOWN, title=title)]
        else:
            lines.append(f"  {headline(cost)} Accuracy recovery can add to that.")
    return "\n".join([*lines, "", report.evidence, f"Verdict: {_VERDICTS[report.verdict]}"])


def _bullet(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )


def _finding(finding: Finding) -> Iterator[str]:
    # Names and commands are never wrapped, so that they can be copied.
    yield _bullet(finding.problem)
    if finding.details:
        more = "; ..." if len(finding.details) > _DETAILS_SHOWN else ""
        yield f"    Found: {'; '.join(finding.details[:_DETAILS_SHOWN])}{more}"
    if finding.nodes:
        yield f"    At:    {some_names(finding.nodes, 2)}"
    yield f"    Fix:   {finding.fix}"


def _coverage(report: Report) -> Iterator[str]:
    coverage = report.coverage
    share = f"{coverage.int8_multiply_add_share:.0%}"
    if coverage.float_layers and share == "100%":
        share = "over 99%"
    tally = f"{coverage.int8_layers} of {count(coverage.layers, 'layer')}, {share} of the multiply-adds"
    if report.verdict != Verdict.BLOCKED:
        yield f"INT8: {tally}."
    elif coverage.int8_layers:
        yield f"INT8: {tally}, once the model builds."
    else:
        yield "INT8: 0% of the multiply-adds."
    plain = [name for name, why in coverage.float_layers.items() if why == "not_quantized"]
    if plain and coverage.int8_layers:
        yield f"  Not quantized, so in float: {some_names(plain)}"


def _outlook(outlook: BuildOutlook) -> Iterator[str]:
    if outlook.refusal:
        yield f"quantrt build would refuse it: {outlook.refusal}"
        return
    yield "What quantrt build would change:" if outlook.changes else "quantrt build would change nothing."
    yield from (f"  {change.kind}  {change.description} ({len(change.nodes)})" for change in outlook.changes)
    if outlook.needs_data:
        yield f"  It needs --calib DATA. {outlook.needs_data}"


def render_explanation(explanation: Explanation) -> str:
    if not explanation.messages:
        lines = [f"No known TensorRT message was recognized in '{explanation.log}'."]
        if explanation.first_error:
            lines.append(f"Its first error is: {explanation.first_error}")
        return "\n".join([*lines, "To check the model itself: quantrt inspect MODEL --target TARGET"])
    lines = [f"In '{explanation.log}', the first error first:"]
    for message in explanation.messages:
        lines += ["", f"Line {message.line}: {message.text}", _bullet(message.cause)]
        lines += [f"    At:    {message.node}"] if message.node else []
        lines.append(f"    Fix:   {message.fix}")
    if explanation.first_error:
        lines += ["", f"An earlier error was not recognized: {explanation.first_error}"]
    return "\n".join(lines)
