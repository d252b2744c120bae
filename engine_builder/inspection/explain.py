"""Find known messages in a TensorRT log, and report their causes and fixes."""

import bisect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from engine_builder.checks.findings import Rule
from engine_builder.inspection.messages import MESSAGES, Message
from quantrt.files import decode_text, read_bytes

_MAX_LOG_BYTES = 128 << 20
_LONGEST_QUOTE = 300
_NEAR_CHARACTERS = 600
# The parser prints the whole node between the line that names it and the reason.
_NEAR_LINES = 80
_ERROR = re.compile(r"\[(?:E|!|(?:INTERNAL_)?ERROR)\]|\bERROR:|Error Code \d|Assertion failed|^\w*Error: ")
# Without a GPU, TensorRT-RTX logs this after real errors, and in builds that succeed.
_NOISE = re.compile(r"cudaError 35|catchCudaError|driver version is insufficient")
_NODE = re.compile(r"While parsing node number \d+ \[(.*?)\]|with name: (\S+) and|Invalid Node - (\S+)")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
# From trtexec, Docker, CI runners and journalctl.
_TIMESTAMP = re.compile(
    r"^\s*(?:\[?(?:\d{2,4}[-/]\d\d[-/]\d{2,4}[ T-]|[A-Z][a-z]{2} [ \d]\d )?"
    r"\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?\s*)+"
)
_NOT_COMPARED = re.compile(r"[^!-~]")


def squeeze(text: str) -> str:
    """Keep only visible ASCII, in lower case, so that line wrapping cannot hide a phrase."""
    return _NOT_COMPARED.sub("", text).lower()


class Log:
    """A log that can be searched regardless of line wrapping, colour codes and timestamps."""

    def __init__(self, data: bytes) -> None:
        text = decode_text(data, errors="replace")
        # NULs go first: they may sit inside an escape sequence or a CRLF.
        lines = re.split(r"\r*\n|\r", _ESCAPES.sub("", text.replace("\0", "")))
        self.lines = [_TIMESTAMP.sub("", _UNPRINTABLE.sub("", line)).strip() for line in lines]
        squeezed = [squeeze(line) for line in self.lines]
        self._text = "".join(squeezed)
        self._ends = list(itertools.accumulate(map(len, squeezed)))

    def find(self, phrase: str) -> int | None:
        """Return the position of the first occurrence of `phrase`, or None."""
        position = self._text.find(squeeze(phrase))
        return position if position >= 0 else None

    def distances(self, phrase: str, position: int, reach: int) -> Iterator[int]:
        """Yield the distance from `position` to each occurrence of `phrase` within `reach`."""
        start = max(position - reach, 0)
        for found in re.finditer(re.escape(squeeze(phrase)), self._text[start : position + reach]):
            yield abs(start + found.start() - position)

    def line_at(self, position: int) -> int:
        """Return the index in `lines` of a position."""
        return bisect.bisect_right(self._ends, position)


class Recognized(BaseModel):
    line: int
    text: str
    code: str
    cause: str
    fix: str
    node: str | None


class Explanation(BaseModel):
    log: str
    messages: list[Recognized]
    # Set when the log's first error is not a known message.
    first_error: str | None


def explain_log(path: Path, build_line: str = "quantrt build MODEL --out BUNDLE") -> Explanation:
    """Explain a log, listing each cause once: errors in log order, then warnings."""
    log = Log(read_bytes(path, "log", _MAX_LOG_BYTES))
    found = [
        (message, position)
        for message in MESSAGES
        for phrase in message.phrases
        if (position := log.find(phrase)) is not None
    ]
    found.sort(key=lambda item: (not item[0].is_error, item[1]))
    causes: dict[Rule, Recognized] = {}
    for message, position in found:
        rule, index = _cause(log, message, position), log.line_at(position)
        recognized = Recognized(
            line=index + 1,
            text=log.lines[index][:_LONGEST_QUOTE],
            code=rule.code,
            cause=rule.problem,
            fix=rule.fix_with(build_line),
            node=_node_named_before(log, index) if message.is_error else None,
        )
        causes.setdefault(rule, recognized)
    known = [log.line_at(position) for message, position in found if message.is_error]
    return Explanation(log=str(path), messages=list(causes.values()), first_error=_unknown_error(log, known))


def _cause(log: Log, message: Message, position: int) -> Rule:
    near = [
        (distance, rule)
        for phrase, rule in message.unless_near.items()
        for distance in log.distances(phrase, position, _NEAR_CHARACTERS)
    ]
    return min(near, key=lambda item: item[0])[1] if near else message.rule


def _node_named_before(log: Log, index: int) -> str | None:
    for line in reversed(log.lines[max(index - _NEAR_LINES, 0) : index + 1]):
        if named := _NODE.search(line[: 4 * _LONGEST_QUOTE]):
            return named[1] or named[2] or named[3]
    return None


def _unknown_error(log: Log, known: list[int]) -> str | None:
    """Return the first error, unless a known message follows close behind it."""
    errors = (i for i, line in enumerate(log.lines) if _ERROR.search(line) and not _NOISE.search(line))
    first = next(errors, None)
    if first is None or (known and min(known) <= first + _NEAR_LINES):
        return None
    # The line that names the node comes first, and the reason follows it.
    reasons = [line for line in log.lines[first : first + _NEAR_LINES] if "Assertion failed" in line]
    return (reasons[0] if reasons else log.lines[first])[:_LONGEST_QUOTE]
