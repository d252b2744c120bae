"""The doctor's report, and access to the system files that its checks read."""

from pathlib import Path

from pydantic import BaseModel

from quantrt.files import decode_text
from quantrt.runtime.tensorrt import machine


class Fault(BaseModel):
    problem: str
    fix: str
    # False for what only costs speed or matters only to containers.
    blocking: bool = True


class DoctorReport(BaseModel):
    facts: dict[str, str] = {}
    faults: list[Fault] = []

    def fault(self, problem: str, fix: str, *, blocking: bool = True) -> None:
        self.faults.append(Fault(problem=problem, fix=fix, blocking=blocking))

    def __str__(self) -> str:
        width = max(map(len, self.facts))
        lines = [f"{name:<{width}}  {value}" for name, value in self.facts.items()]
        for one in self.faults:
            fix = one.fix.replace("\n", "\n  ")
            lines += ["", f"{'Fault' if one.blocking else 'Note'}: {one.problem}", f"  {fix}"]
        return "\n".join(lines if self.faults else [*lines, "", "No faults found."])


def system_path(name: str) -> Path:
    return machine.ROOT / name.lstrip("/")


def system_text(name: str) -> str:
    """Read a system file. Return an empty string if it is missing or unreadable."""
    try:
        return decode_text(system_path(name).read_bytes(), "replace")
    except OSError:
        return ""
