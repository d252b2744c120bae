"""Write a job's output folder, and format its result as text, Markdown and JUnit XML.

The folder is replaced as a whole, so everything in it comes from one run.
"""

import shutil
import textwrap
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from engine_builder.ci.options import JobOptions
from engine_builder.ci.result import Check, JobResult
from engine_builder.ci.store import BUNDLE, copy_bundle
from engine_builder.evaluate.report.markdown import build_markdown, escape, table
from quantrt.bundle import ENGINES, Bundle
from quantrt.errors import InputError
from quantrt.runtime.tensorrt.engines import Engine

RESULT, SUMMARY, JUNIT = "result.json", "summary.md", "junit.xml"

_MAX_CELL = 2000  # GitHub drops a whole summary that is over 1 MiB.
_JUNIT_TAGS = {"pass": "system-out", "fail": "failure", "error": "error", "skipped": "skipped"}
_JUNIT_COUNTS = {"failures": "fail", "errors": "error", "skipped": "skipped"}


def check_places(options: JobOptions) -> None:
    """Raise if `--out` contains an input, or an output folder is inside the source bundle."""
    build = options.build
    given = [
        path for path in (build.model, build.calib, build.config, build.cache, options.tune_data) if path
    ]
    try:
        out, cache_dir = options.out.resolve(), options.cache_dir.resolve()
        for path in (out, cache_dir, *given):
            path.exists()  # Raises for a name that is too long.
        inside = [path for path in (*given, options.cache_dir, Path()) if path.resolve().is_relative_to(out)]
        in_bundle = [path for path in (out, cache_dir) if path.is_relative_to(options.source.resolve())]
    except (OSError, RuntimeError) as error:  # A name that is too long, or a loop of links.
        raise InputError(f"Cannot use a path: {error}. Check the paths given.") from error
    if inside:
        raise InputError(f"Writing '{options.out}' would delete '{inside[0]}'. Choose another --out.")
    if in_bundle:
        raise InputError(f"'{in_bundle[0]}' is inside '{options.source}'. Choose a place outside it.")


def refuse_to_replace(out: Path) -> None:
    """Raise unless `out` is missing, empty or the output of an earlier job."""
    if not out.exists():
        return
    with suppress(OSError, ValueError):
        names = {entry.name for entry in out.iterdir()}
        if names:
            JobResult.model_validate_json((out / RESULT).read_bytes())
        if names <= {RESULT, SUMMARY, JUNIT, BUNDLE, ENGINES}:
            return
    raise InputError(
        f"'{out}' holds files that quantrt ci did not write, so it is left alone. Choose another --out."
    )


def write_output(
    folder: Path, result: JobResult, bundle: Bundle | None, engine: Engine | None, choice: Path | None = None
) -> None:
    if bundle:
        copy_bundle(bundle.path, folder / BUNDLE)
    if engine:
        (folder / ENGINES).mkdir()
        for file in [*engine.plan_path.parent.glob(f"{engine.record.key}.*"), *filter(None, [choice])]:
            shutil.copyfile(file, folder / ENGINES / file.name)
    (folder / SUMMARY).write_text(as_markdown(result, bundle), encoding="utf-8")
    (folder / JUNIT).write_bytes(as_junit(result))
    (folder / RESULT).write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")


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
    """Format JUnit XML. GitLab identifies cases by class and name, and shows text but not `message`."""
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
