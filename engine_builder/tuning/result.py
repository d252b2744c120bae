"""The result of `quantrt tune`, which is also its JSON output, and its table."""

from typing import Literal

from pydantic import BaseModel

from quantrt.bundle.manifest import Accuracy, PredictedCost
from quantrt.console import count
from quantrt.options import Precision

# Only a right candidate can win. An unproven one showed no fault, but on too little evidence.
Status = Literal["right", "unproven", "wrong", "failed", "skipped", "not measured"]


class Trial(BaseModel):
    """What became of one candidate."""

    name: str
    description: str
    precision: Precision
    status: Status = "not measured"
    detail: str = ""
    predicted_cost: PredictedCost | None = None
    accuracy: Accuracy | None = None
    # GPU time of one batch, from CUDA events.
    p50_ms: float | None = None
    p95_ms: float | None = None
    plan: str | None = None


class Tuning(BaseModel):
    bundle: str
    measured: bool = False
    device: str | None = None
    batch: int | None = None
    runs: int | None = None
    checked_on: Literal["data", "probe", "noise"] | None = None
    check: str = ""  # What the results were compared with, as a sentence.
    candidates: list[Trial]
    winner: str | None = None


def summarize(tuning: Tuning) -> str:
    """Format the candidates as a table, followed by the method and the choice."""
    trials = tuning.candidates
    columns = {
        "candidate": [one.name for one in trials],
        "": [one.description for one in trials],
        "kernels*": [_predicted(one, "kernel_ratio") for one in trials],
        "bytes*": [_predicted(one, "byte_ratio") for one in trials],
    }
    if tuning.measured:
        columns["p50 ms"] = [_ms(one.p50_ms) for one in trials]
        columns["p95 ms"] = [_ms(one.p95_ms) for one in trials]
    if tuning.device:
        columns["results"] = [one.status + ", chosen" * (one.name == tuning.winner) for one in trials]
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    lines = [f"{tuning.bundle} on {tuning.device}" if tuning.device else f"Candidates of {tuning.bundle}", ""]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    costs = [one.predicted_cost for one in trials if one.predicted_cost]
    rules = f" for {costs[0].generation}" if costs else ""
    lines += [f"  * A prediction{rules}, as a share of FP16's.", ""]
    lines += [f"{one.name}: " + one.detail.replace("\n", "\n  ") for one in trials if one.detail]
    if tuning.measured:
        lines.append(tuning.check)
        runs = count(tuning.runs or 0, "run")
        lines.append(f"Times are of the GPU alone, for a batch of {tuning.batch}, over {runs}.")
    return "\n".join([*lines, *_choice(tuning)]).rstrip()


def _predicted(trial: Trial, ratio: str) -> str:
    if trial.predicted_cost is not None:
        return f"{getattr(trial.predicted_cost, ratio):.2f}"
    return "1.00" if trial.precision is Precision.FP16 else "-"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _choice(tuning: Tuning) -> list[str]:
    winner = next((one for one in tuning.candidates if one.name == tuning.winner), None)
    if winner is None:
        return []
    half_ms = next((one.p50_ms for one in tuning.candidates if one.precision is Precision.FP16), None)
    gain = ""
    if winner.precision is not Precision.FP16 and half_ms and winner.p50_ms:
        gain = f", {half_ms / winner.p50_ms:.2f} times as fast as FP16"
    chosen = f"Chose '{winner.name}' ({winner.precision.upper()}){gain}."
    return ["", f"{chosen} serve, predict and quantrt.load use it from their next start."]
