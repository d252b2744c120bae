"""The result of a job, as written to `result.json`."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from quantrt.console import printable
from quantrt.errors import VerdictError

Status = Literal["pass", "fail", "error", "skipped"]
CHECKS = ("build", "inspect", "gate", "engine", "outputs", "latency")


def _plain(text: str) -> str:
    """Escape control characters, U+FFFE and U+FFFF, which XML cannot contain."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


Text = Annotated[str, BeforeValidator(_plain)]


class Check(BaseModel):
    name: str
    status: Status
    detail: Text


def judged(name: str, passed: bool, detail: str) -> Check:
    return Check(name=name, status="pass" if passed else "fail", detail=detail)


def skipped(name: str, detail: str) -> Check:
    return Check(name=name, status="skipped", detail=detail)


class JobResult(BaseModel):
    format: Literal["quantrt-ci"]
    source: Text
    result: Literal["pass", "fail", "error"]
    exit_status: int
    cache_hit: bool
    checks: list[Check]

    @classmethod
    def of(cls, source: str, checks: list[Check], cache_hit: bool, error_status: int | None) -> "JobResult":
        """Build a result. Checks that were not reached are listed as skipped."""
        found = {check.name: check for check in checks}
        failed = any(check.status == "fail" for check in checks)
        unreached = "Not run, as another check did not pass."
        return cls(
            format="quantrt-ci",
            source=source,
            result="error" if error_status else "fail" if failed else "pass",
            exit_status=error_status or (VerdictError.exit_status if failed else 0),
            cache_hit=cache_hit,
            checks=[found.get(name, skipped(name, unreached)) for name in CHECKS]
            + [check for check in checks if check.name not in CHECKS],
        )
