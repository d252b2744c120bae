"""Apply `--min-score` and `--max-drop` to the labelled scores."""

from dataclasses import dataclass

from engine_builder.evaluate.gate import describe_failure
from engine_builder.evaluate.result import LabelledScores
from quantrt.bundle.manifest import Accuracy, Measure
from quantrt.console import count
from quantrt.errors import InputError


@dataclass(frozen=True)
class ScoreLimits:
    """Limits on the main labelled score, in percent and in percentage points."""

    min_score: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        # A fraction such as 0.3 would pass every model.
        if self.min_score is not None and not 1 < self.min_score <= 100:
            raise InputError("--min-score is in percent: give a number above 1 and up to 100, such as 28.5.")
        if self.max_drop is not None and not 0 <= self.max_drop < 100:
            raise InputError("--max-drop is in percentage points: give a number from 0 to 99, such as 1.5.")

    def apply(self, accuracy: Accuracy, labelled: LabelledScores) -> None:
        """Add the limits to `accuracy`, and fail it if one is missed or the source scores almost nothing."""
        score, measures = labelled.scores[0], []
        if self.min_score is not None:
            passed = score.bundle.value >= self.min_score
            measures.append(
                Measure(name=score.name, value=score.bundle.value, minimum=self.min_score, passed=passed)
            )
        if self.max_drop is not None:
            drop = 0.0 - score.difference.value
            measures.append(
                Measure(
                    name=f"{score.name}_drop", value=drop, maximum=self.max_drop, passed=drop <= self.max_drop
                )
            )
        accuracy.measures += [each.model_copy(update={"samples": labelled.pictures}) for each in measures]
        faults = [describe_failure(each) for each in measures if not each.passed]
        if labelled.source_is_blind:
            faults.append(
                f"the source itself is no better than a guess: its {score.name} is {score.source.value:g}"
            )
            accuracy.advice.insert(0, "Check the spec's decoder and pre-processing, and the labels' classes.")
        if faults:
            earlier = f"{accuracy.reason} " if accuracy.verdict == "fail" else ""
            accuracy.verdict = "fail"
            accuracy.reason = (
                f"{earlier}On {count(labelled.pictures, 'labelled image')}, {'; '.join(faults)}."
            )
