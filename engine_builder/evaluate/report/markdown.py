"""Markdown reports, for a CI summary or a pull request."""

import html
import re
from collections.abc import Sequence
from pathlib import Path

from engine_builder.evaluate.report.facts import (
    CHANGE_HEADINGS,
    MEASURE_HEADINGS,
    REFUSED,
    describe_class_gaps,
    describe_precision,
    measure_cells,
    show_sqnr,
)
from engine_builder.evaluate.result import Evaluation
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Accuracy
from quantrt.console import printable
from quantrt.files import write_whole

_MAX_FLOAT_LAYERS, _MAX_CLASSES = 20, 20
# An underscore inside a word is plain text already. The last three would start a link or a mention.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")


def build_markdown(bundle: Bundle) -> str:
    manifest = bundle.manifest
    blocks = _verdict(bundle.name, manifest.accuracy)
    if manifest.accuracy.verdict == "fail":
        blocks.insert(2, REFUSED)
    blocks.append(escape(f"Built from {Path(manifest.source.path).name}. {describe_precision(manifest)}"))
    if changes := manifest.changes:
        rows = [[c.description, c.kind, str(len(c.nodes)), show_sqnr(c.output_sqnr_db)] for c in changes]
        blocks.append(table(CHANGE_HEADINGS, rows))
    if layers := list(manifest.coverage.float_layers.items()):
        more = len(layers) - _MAX_FLOAT_LAYERS
        shown = layers[:_MAX_FLOAT_LAYERS] + [(f"and {more} more", "")] * (more > 0)
        blocks.append(table(("Layer in float", "Why"), shown))
    return "\n\n".join(blocks) + "\n"


def evaluation_markdown(evaluation: Evaluation) -> str:
    blocks = _verdict(evaluation.bundle, evaluation.accuracy)
    blocks.append(escape(f"Run on {evaluation.backend}, against {evaluation.source}."))
    if labels := evaluation.labels:
        blocks.append(escape(f"{labels.caption()}:"))
        blocks.append(table(("Score", "Source", "Bundle", "Difference"), [s.cells() for s in labels.scores]))
        if rows := [each.cells() for each in labels.classes[:_MAX_CLASSES]]:
            blocks.append(table(("Classes that lose most", "Source", "Bundle", "Difference"), rows))
    if evaluation.notes:
        blocks.append(bullets(evaluation.notes))
    return "\n\n".join(blocks) + "\n"


def write_markdown(path: Path, text: str) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):  # Do not rename over a pipe or terminal.
        path.write_bytes(text.encode())
    else:
        write_whole(path, text.encode())


def escape(text: str) -> str:
    """Escape text for one line of Markdown, so that it cannot become markup, a link or a mention."""
    one_line = printable(text).replace("\n", " ")
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line), quote=False)


def _verdict(name: str, accuracy: Accuracy) -> list[str]:
    blocks = [f"## Accuracy of {escape(name)}: {accuracy.verdict}", escape(accuracy.reason)]
    if accuracy.measures:
        blocks.append(table(MEASURE_HEADINGS, [measure_cells(measure) for measure in accuracy.measures]))
    blocks += map(escape, describe_class_gaps(accuracy, _MAX_CLASSES))
    if accuracy.blamed_layers:
        blocks.append(f"Most sensitive layers: {escape(', '.join(accuracy.blamed_layers))}")
    if accuracy.advice:
        blocks += ["What to try:", bullets(accuracy.advice)]
    return blocks


def bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)
