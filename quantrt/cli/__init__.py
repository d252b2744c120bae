"""The `quantrt` command. Commands import heavy dependencies only when they run."""

import io
import signal
import sys
from types import FrameType

from quantrt.console import note
from quantrt.errors import QuantrtError


def main() -> None:
    from quantrt.cli.app import COMMANDS, make_app

    if isinstance(sys.stdout, io.TextIOWrapper):  # A label must not stop a run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _unwind)
    try:
        named = [word for word in sys.argv[1:2] if word in COMMANDS]
        make_app(named or COMMANDS)(prog_name="quantrt")
    except QuantrtError as error:
        note(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        note(f"error: {error}")
        sys.exit(3)
    except MemoryError:
        note("error: This machine ran out of memory. Free some, or use a larger machine.")
        sys.exit(3)


def _unwind(number: int, frame: FrameType | None) -> None:
    """Exit through `finally` blocks, which stop child processes and remove unfinished files."""
    sys.exit(128 + number)
