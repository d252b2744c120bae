"""Rules, findings and the verdict derived from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from quantrt.console import some
from quantrt.options import Choice

# Placeholder in a rule's fix for the user's `quantrt build` command.
BUILD = "{build}"
WITH_DATA = " --calib DATA"


class Severity(Choice):
    """Severity of a finding, worst first."""

    BLOCKED = "blocked"
    WRONG = "silently_wrong"
    FLOAT = "runs_in_float"
    WARNING = "warning"


class Verdict(Choice):
    BLOCKED = "blocked"
    WRONG = "silently_wrong"
    FLOAT = "runs_in_float"
    OK = "ok"


@dataclass(frozen=True)
class Rule:
    """A kind of problem and its fix. Severity depends on the target, so each check assigns it."""

    code: str
    problem: str
    fix: str

    def fix_with(self, build_line: str) -> str:
        return self.fix.replace(BUILD, build_line).replace(WITH_DATA * 2, WITH_DATA)


class Hit(NamedTuple):
    """One violation of a rule."""

    rule: Rule
    severity: Severity
    node: str | None = None
    detail: str = ""


class Finding(BaseModel):
    """All violations of one rule at one severity."""

    code: str
    severity: Severity
    problem: str
    fix: str
    nodes: list[str]
    # What was found at the nodes, without repeats.
    details: list[str]


def gather(hits: Iterable[Hit], build_line: str) -> list[Finding]:
    """Group hits into one finding per rule and severity, worst first."""
    groups: dict[tuple[Rule, Severity], list[Hit]] = {}
    for hit in hits:
        groups.setdefault((hit.rule, hit.severity), []).append(hit)
    findings = [
        Finding(
            code=rule.code,
            severity=severity,
            problem=rule.problem,
            fix=rule.fix_with(build_line),
            nodes=list(dict.fromkeys(hit.node for hit in group if hit.node)),
            details=list(dict.fromkeys(hit.detail for hit in group if hit.detail)),
        )
        for (rule, severity), group in groups.items()
    ]
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    """Return the verdict for the worst finding."""
    found = {finding.severity.value for finding in findings}
    return next((verdict for verdict in Verdict if verdict.value in found), Verdict.OK)


def some_names(names: Sequence[str], shown: int = 3) -> str:
    return some([f"'{name}'" for name in names], shown)
