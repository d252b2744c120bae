"""The job's `inspect` check."""

from collections.abc import Iterator
from pathlib import Path

from engine_builder.checks.findings import Verdict, some_names
from engine_builder.checks.targets import LIMITS
from engine_builder.ci.options import JobOptions
from engine_builder.ci.result import Check, judged
from engine_builder.inspection.report import Report, inspect_model
from quantrt.console import working
from quantrt.errors import InputError


def inspect_bundle(bundle: Path, options: JobOptions) -> Check:
    """Inspect the bundle. The source's problems are listed but do not fail: the build repairs them."""
    with working("Inspecting"):
        report = inspect_model(bundle, options.target)
        lines = [f"The bundle is '{report.verdict}' for {LIMITS[options.target].title}.", *_findings(report)]
        if not options.source.is_dir():
            lines.append(_source(options))
    return judged("inspect", report.verdict == Verdict.OK, "\n".join(lines))


def _findings(report: Report) -> Iterator[str]:
    for finding in report.findings:
        place = f" At {some_names(finding.nodes)}." if finding.nodes else ""
        yield f"{finding.severity}: {finding.problem}{place} Fix: {finding.fix}"


def _source(options: JobOptions) -> str:
    try:
        report = inspect_model(options.source, options.target, preview=False)
    except InputError as error:  # The build has repaired the source, so this must not fail the job.
        return f"Its source cannot be inspected. {error}"
    codes = ", ".join(dict.fromkeys(finding.code for finding in report.findings))
    return f"Its source is '{report.verdict}'{f' ({codes})' if codes else ''}."
