"""Run quantrt commands as child processes, echoing each one, and send requests to the server."""

import json
import shlex
import subprocess
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from quantrt.console import say
from quantrt.errors import InputError, MachineError
from quantrt.runtime.children import python_command, python_environment

_TIMEOUT_S = 120

_READY = "Listening on "
_STOP_TIMEOUT_S = 30


def request(url: str, path: str, body: bytes | None = None) -> bytes:
    """POST `body`, or GET without one. Unlike urllib, http.client never sends this through a proxy."""
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            reply = connection.getresponse()
            content = reply.read()
    except (OSError, HTTPException) as error:
        raise MachineError(f"The server at {url} did not answer ({error}). See its output above.") from error
    if reply.status != 200:
        raise MachineError(f"{url}{path} answered {reply.status}: {content.decode(errors='replace')}")
    return content


def request_json(url: str, path: str, body: bytes | None = None) -> Any:
    return json.loads(request(url, path, body))


@dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen[str]


def run_command(*arguments: object, statuses: Collection[int] = (0,)) -> None:
    with _child(arguments) as process:
        if process.wait() not in statuses:
            raise failure_of(process, str(arguments[0]))


@contextmanager
def running_server(*arguments: object) -> Iterator[RunningServer]:
    """Run `quantrt serve ARGUMENTS` for the length of the block."""
    with _child(("serve", *arguments), stdout=subprocess.PIPE, errors="replace") as process:
        for line in process.stdout or ():
            say(line.rstrip("\n"))
            if line.startswith(_READY):
                yield RunningServer(line.removeprefix(_READY).split()[0], process)
                return
        raise failure_of(process, "serve")


def failure_of(process: subprocess.Popen[str], command: str) -> InputError | MachineError:
    status = process.wait()
    if status < 0:
        return MachineError(f"'quantrt {command}' was ended by signal {-status}. Check the free memory.")
    kind = InputError if status == InputError.exit_status else MachineError
    return kind(f"'quantrt {command}' ended with status {status}. Its message is above.")


@contextmanager
def _child(arguments: tuple[object, ...], **options: Any) -> Iterator[subprocess.Popen[str]]:
    words = [str(argument) for argument in arguments]
    say(f"$ quantrt {shlex.join(words)}")
    command = python_command("quantrt", words)
    with subprocess.Popen(
        command, env=python_environment(), stdin=subprocess.DEVNULL, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # Not a kill: the child has its own children and files to clear away.
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
