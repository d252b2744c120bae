"""A job's result for the log, as Markdown and as JUnit XML."""

import textwrap
from xml.etree import ElementTree

from engine_builder.ci.result import Check, JobResult
from engine_builder.evaluate.report.markdown import build_markdown, escape, table
from quantrt.bundle import Bundle

_MAX_CELL = 2000  # GitHub drops a whole summary that is over 1 MiB.
_JUNIT_TAGS = {"pass": "system-out", "fail": "failure", "error": "error", "skipped": "skipped"}
_JUNIT_COUNTS = {"failures": "fail", "errors": "error", "skipped": "skipped"}


def as_text(result: JobResult) -> str:
    lines = [
        f"{_status(check):<8}{check.name:<9}{textwrap.indent(check.detail, ' ' * 17).lstrip()}"
        for check in result.checks
    ]
    return "\n".join(lines)


def as_markdown(result: JobResult, bundle: Bundle | None) -> str:
    rows = [(check.name, _status(check), _shortened(check.detail)) for check in result.checks]
    heading = f"# quantrt, {escape(result.source)}: {result.result}"
    text = f"{heading}\n\n{table(('Check', 'Result', 'Detail'), rows)}\n"
    return f"{text}\n{build_markdown(bundle)}" if bundle else text


def as_junit(result: JobResult) -> bytes:
    """GitLab tells cases apart by class and name, and shows an element's text but not its message."""
    statuses: list[str] = [check.status for check in result.checks]
    counts = {name: str(statuses.count(status)) for name, status in _JUNIT_COUNTS.items()}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name="quantrt", tests=str(len(statuses)))
    for check in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=result.source, name=check.name)
        outcome = ElementTree.SubElement(case, _JUNIT_TAGS[check.status])
        outcome.text = check.detail
        if check.status != "pass":
            outcome.set("message", check.detail.partition("\n")[0])
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _status(check: Check) -> str:
    return check.status.upper() if check.status in ("fail", "error") else check.status


def _shortened(detail: str) -> str:
    return detail if len(detail) <= _MAX_CELL else f"{detail[:_MAX_CELL]}... (see result.json)"
