"""Errors that users see. Each message names the cause and the fix; the class gives the exit status."""

import reprlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class QuantrtError(Exception):
    exit_status = 3


class VerdictError(QuantrtError):
    """The work ran, and the model did not pass."""

    exit_status = 1


class InputError(QuantrtError):
    """A file, an option or a request is wrong."""

    exit_status = 2


class MachineError(QuantrtError):
    """This machine or its TensorRT cannot do the work."""

    exit_status = 3


def describe_invalid(error: "ValidationError") -> str:
    """Format pydantic's first complaint as a clause: the key, the problem and the value found."""
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))[:80]
    problem = first["msg"].removeprefix("Value error, ")
    found = "" if isinstance(first["input"], dict) else f" (found {reprlib.repr(first['input'])})"
    return f"'{key}' is wrong: {problem}{found}" if key else problem
