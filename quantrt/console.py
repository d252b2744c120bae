"""Terminal output: results on stdout, progress and warnings on stderr. Text is never parsed as markup."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a file or node name cannot control the terminal."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], text)


def say(text: str = "") -> None:
    """Print a result to stdout."""
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Print progress to stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    note(f"warning: {text}")


def say_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2), flush=True)


def say_json_line(value: object) -> None:
    """Print `value` as one line of printable ASCII."""
    import json

    import orjson

    # orjson is ten times as fast, but escapes too little and refuses a file name that is not UTF-8.
    with suppress(orjson.JSONEncodeError):
        if (line := orjson.dumps(value)).isascii() and b"\x7f" not in line:
            print(line.decode(), flush=True)
            return
    print(json.dumps(value, separators=(",", ":")), flush=True)


def count(number: int, noun: str) -> str:
    """Format a number with its noun, pluralized."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 5) -> str:
    """Join the first `shown` names, and count the rest."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` with a progress bar, or print one line if stderr is not a terminal."""
    if not sys.stderr.isatty():
        note(f"{description}...")
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Rich would also send to stderr the results that are meant for a pipe or a file.
    with Progress(console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as progress:
        yield from progress.track(items, total=total, description=escape(printable(description)))


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show an indeterminate progress bar and the elapsed time during the block."""
    if not sys.stderr.isatty():
        note(f"{description}...")
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(printable(description), total=None)
        yield
        progress.update(task, total=1, completed=1)


def advice(word: str, known: Iterable[str]) -> str:
    """Suggest the closest match for a misspelled word, or list the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean '{close[0]}'?" if close else f" Choose from: {', '.join(choices)}."
