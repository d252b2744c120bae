"""Check that a spec can be right, by what it finds in images. The gate cannot: both of its sides use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from engine_builder.data.samples import Samples
from engine_builder.ir.run import Runner
from engine_builder.specs.candidates import (
    Candidate,
    describe_input,
    takes_bytes,
    with_other_colours,
    with_scalings,
)
from engine_builder.specs.search import Ranking, SpecSearch
from engine_builder.specs.trials import (
    ROUNDS,
    Evidence,
    Run,
    Trial,
    TrialRunner,
    synthetic_images,
    trial_images,
)
from quantrt.bundle.manifest import Accuracy
from quantrt.console import count, warn, working
from quantrt.errors import InputError
from quantrt.spec.file import SpecDraft
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array
from quantrt.vision.tasks.findings import Move

CHECK_OFF = "The spec was not checked, because --spec-check is off."
OVERRIDE = "To use it all the same, pass --spec-check off; the verdict is then unverified."

# Right specs of real models measure 0.3 to 0.8.
_MIN_CONSISTENCY = 0.1
# Boxes that fill the image recur wherever it moves, and so earn almost no credit for their weight.
_MIN_CREDIT_SHARE = 0.01
# The mean weight of a classifier's answers, which is 1 if it is always sure.
_UNSURE = 0.25
# The leads over the given spec that warn, and that withhold a pass.
_CLEAR_LEAD, _WIDE_LEAD = 0.15, 0.35


@dataclass(frozen=True)
class SpecCheck:
    """What speaks against a spec. A `fault` or a `doubt` rules out a pass."""

    fault: str | None = None  # Why it cannot be right.
    doubt: str | None = None  # Why it is probably wrong.
    warning: str | None = None
    # What is wrong with its results. It is the model's own doing, unless another spec does better.
    symptom: str | None = None
    evidence: Evidence | None = None


def check_spec(pipeline: Pipeline, run: Run, images: Sequence[Array] = ()) -> SpecCheck:
    """Check a spec on RGB images, such as `trial_images` gives. `run` maps the model's inputs to outputs.

    With no images, it looks only for values that no input can excuse.
    """
    if pipeline.spec.decoder is None:
        return SpecCheck()
    runner, own = TrialRunner(run, images or synthetic_images()), Trial(pipeline)
    runner.advance([own], ROUNDS[1])
    if (fault := own.fault()) or len(images) < ROUNDS[0]:
        return SpecCheck(fault)
    if _ignores_moves(own):
        runner.advance([own], ROUNDS[2])
    symptom = _symptom(own)
    rival = None if symptom else _better_input(own, runner)
    evidence = own.weigh()
    opening = f"The spec may be wrong: on {count(len(evidence.total), 'image')},"
    if rival is None:
        doubt = symptom and f"{opening} {symptom}."
        return SpecCheck(doubt=doubt, warning=doubt, symptom=symptom, evidence=evidence)
    theirs = rival.weigh()
    warning = (
        f"{opening} the input ({describe_input(rival.pipeline)}) gives surer and steadier results than the "
        f"spec's ({describe_input(pipeline)}): {theirs.strength:.2f} against {evidence.strength:.2f}."
    )
    # Finding little is no sign of a wrong spec: most images of an inspection line show no defect.
    often = 4 * evidence.images_with_findings >= len(evidence.total)
    stray = evidence.images_with_findings > 0 and evidence.consistency < _MIN_CONSISTENCY  # Defects recur.
    doubt = (
        warning if (often or stray or _is_unsure(own)) and theirs.lead_over(evidence) >= _WIDE_LEAD else None
    )
    return SpecCheck(doubt=doubt, warning=warning, evidence=evidence)


def _symptom(trial: Trial) -> str | None:
    if all(plain.everywhere for plain, _ in trial.pairs):
        return "it finds an object at every position"
    if _ignores_moves(trial):
        return "few of its results follow a flip or a shift of the image"
    return None


def _ignores_moves(trial: Trial) -> bool:
    evidence = trial.weigh()
    enough = evidence.images_with_findings >= ROUNDS[0]
    by_chance = bool(evidence.credit.sum() < _MIN_CREDIT_SHARE * evidence.total.sum())
    return trial.task.follows_moves and enough and (evidence.consistency < _MIN_CONSISTENCY or by_chance)


def _is_unsure(trial: Trial) -> bool:
    """A classifier answers on every image, so unlike a detector it has no excuse for finding little."""
    weights = [plain.compare(plain, Move())[1] for plain, _ in trial.pairs]
    return not trial.task.follows_moves and sum(weights) < _UNSURE * len(weights)


def _better_input(own: Trial, runner: TrialRunner) -> Trial | None:
    """Return the trial of another scaling or colour order that clearly beats `own`, if there is one."""
    draft = SpecDraft(own.pipeline.spec, [], None)
    given = Candidate("", draft, draft)
    others = [*with_other_colours(given), *(() if takes_bytes(own.pipeline) else with_scalings(given))]
    rivals = [Trial(replace(own.pipeline, spec=each.draft.spec)) for each in others]
    for size in ROUNDS:
        runner.advance([own, *rivals], size)
        evidence = own.weigh()
        weighed = [(each.weigh(), each) for each in rivals if not each.fault()]
        # Early rounds only need a rival to be ahead, since they have few images.
        ahead = [
            pair
            for pair in weighed
            if pair[0].lead_over(evidence.first(size)) > _CLEAR_LEAD * size / ROUNDS[-1]
        ]
        ahead = sorted(ahead, key=lambda pair: -pair[0].strength)[:2]
        for theirs, rival in ahead if size >= min(ROUNDS[2], len(runner.images)) else ():
            steadier = theirs.consistency > evidence.consistency + (0 if own.task.follows_moves else 0.1)
            if steadier and theirs.convincing and theirs.beats(evidence, _CLEAR_LEAD):
                return rival
        if not (rivals := [rival for _, rival in ahead]):
            break
    return None


def require_sound_spec(pipeline: Pipeline, graph: gs.Graph, samples: Samples | None) -> str | None:
    """Refuse a spec that cannot be right, with the likely fix. Return the reason to doubt it, if any."""
    if pipeline.spec.decoder is None:
        return None
    with working("Checking the spec"):
        images = trial_images(samples)
        run = Runner(graph, fast=bool(images))
        check = check_spec(pipeline, run, images)
        fault, fix = check.fault, ""
        wanted = (fault or check.doubt) and len(images) >= ROUNDS[0]
        ranking = SpecSearch(graph, pipeline.outputs, run).rank(images) if wanted else None
        if ranking and ranking.best and (ranking.winner or not fault):
            fix = _propose(ranking)
            if check.symptom and check.evidence and ranking.best.evidence.beats(check.evidence, _WIDE_LEAD):
                fault = check.symptom
        elif fault:
            sound = SpecSearch(graph, pipeline.outputs, run).without_faults(images or synthetic_images())
            names = [each.candidate.describe() for each in sound]
            fix = f"These presets fit, and show no such fault: {', '.join(names)}." if names else ""
    if fault:
        lines = [f"The spec cannot be right for this model: {fault}.", fix or "See docs/specs.md.", OVERRIDE]
        raise InputError("\n".join(lines))
    if check.warning:
        warn(f"{check.warning} {fix}".strip())
    return check.doubt


def _propose(ranking: Ranking) -> str:
    if ranking.winner is None:
        return "To see the specs that rank highest on these images, build with --calib and no spec."
    if not (candidate := ranking.winner.candidate).changes:
        return f"The likely fix is --preset {candidate.preset}, which works on these images."
    return f"This spec works on these images. Save it, and pass it with --config:\n\n{ranking.spec_file()}"


def withhold_pass(accuracy: Accuracy, doubt: str | None) -> None:
    """Turn a pass into unverified if there is a reason to doubt the spec."""
    if doubt and accuracy.verdict == "pass":
        accuracy.verdict, accuracy.reason = "unverified", f"{doubt} {accuracy.reason}"
