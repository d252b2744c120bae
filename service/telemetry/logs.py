"""The log: one JSON object on each line of stderr."""

import json
import logging
import sys
import traceback
from contextlib import suppress
from datetime import datetime, timezone


def log(event: str, level: str = "info", **fields: object) -> None:
    time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    # ASCII only, so that a client's text cannot steer a terminal.
    line = json.dumps({"time": time, "level": level, "event": event, **fields})
    with suppress(OSError):  # A full disk or a closed pipe must not fail requests.
        sys.stderr.write(line + "\n")


def trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        more = {"traceback": trace(error)} if error else {}
        log(record.name, record.levelname.lower(), message=record.getMessage(), **more)


def capture_library_logs() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_Forwarder()])
