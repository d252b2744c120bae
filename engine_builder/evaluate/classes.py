"""Per-class evidence for the gate: which samples show each class, and how much of it the bundle keeps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine_builder.data.samples import Item, Sample, Samples
from quantrt.console import track
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.preprocess import frame
from quantrt.vision.results import label_of
from quantrt.vision.tasks import task_of

# An image gives a class at most 1, so no class is judged on a single image.
ENOUGH_EVIDENCE = 1.5
# One image with this much evidence shows its class beyond doubt.
CLEAR_EVIDENCE = 0.9


def decode_for_gate(pipeline: Pipeline, sample: Sample, outputs: Tensors) -> Any:
    decoder, preprocess = pipeline.decoder(), pipeline.spec.preprocess
    framing = sample.framing or frame(preprocess.size_hw, preprocess)
    return task_of(decoder).decode_for_gate(decoder, pipeline.real_outputs(outputs), framing)


def class_name(class_id: int, labels: Sequence[str]) -> str:
    """Name a key of `Task.class_evidence`."""
    return label_of(class_id, labels) if class_id >= 0 else f"not {label_of(~class_id, labels)}"


@dataclass
class ClassTally:
    """One class's evidence in the source's results, and the part of it that the bundle has too."""

    images: int = 0
    evidence: float = 0.0
    kept: float = 0.0

    def add(self, evidence: float, recall: float) -> None:
        self.images += 1
        self.evidence += evidence
        self.kept += evidence * recall

    @property
    def recall(self) -> float:
        return self.kept / self.evidence

    def can_be_judged(self, min_recall: float) -> bool:
        """Whether there is enough evidence. On about two images, a loss that one explains decides nothing."""
        one_image_decides = self.evidence < 2 and self.recall < min_recall and self.evidence - self.kept <= 1
        return self.evidence >= ENOUGH_EVIDENCE and not one_image_decides


class ClassSurvey:
    """The samples in which the source model finds each class. Classes are ordered from the rarest."""

    def __init__(self, evidence: Mapping[Item, Mapping[int, float]]) -> None:
        self._of_sample = evidence
        of_class = defaultdict[int, dict[Item, float]](dict)
        for item, found in evidence.items():
            for class_id, weight in found.items():
                of_class[class_id][item] = weight
        self._of_class = dict(sorted(of_class.items(), key=lambda entry: len(entry[1])))

    @classmethod
    def of(cls, samples: Samples, pipeline: Pipeline, source: Callable[[Tensors], Tensors]) -> "ClassSurvey":
        """Run the source model on every sample."""
        decoder = pipeline.decoder()
        found = [
            task_of(decoder).class_evidence(decoder, decode_for_gate(pipeline, sample, source(sample.feeds)))
            for sample in track(samples.in_full(), "Finding the classes in the data", len(samples))
        ]
        return cls(dict(zip(samples.items, found, strict=True)))

    @property
    def classes(self) -> list[int]:
        return list(self._of_class)

    def clearest(self, class_id: int, among: Collection[Item]) -> list[Item]:
        """Return the samples that show a class, from the one with the most evidence."""
        weights = self._of_class.get(class_id, {})
        return sorted((item for item in weights if item in among), key=lambda item: -weights[item])

    def stratify(self, rest: Samples, held_out: Samples, used: Collection[Item]) -> tuple[Samples, Samples]:
        """Swap samples until calibration has every clear class, and the gate every class that occurs twice.

        The sizes do not change, at most half of the held-out samples are replaced, and those that are
        already `used` for calibration stay there.
        """
        sides = calibration, gate = set(rest.items), set(held_out.items)
        fixed, swaps_left = set(used), len(gate) // 2

        def is_spare(item: Item, side: set[Item]) -> bool:
            shown = (class_id for class_id, weight in self._of_sample[item].items() if weight >= 0.5)
            return item not in fixed and all(
                any(other != item and other in side for other in self._of_class[class_id])
                for class_id in shown
            )

        for needy, other, needed in ((*sides, CLEAR_EVIDENCE), (gate, calibration, ENOUGH_EVIDENCE)):
            for class_id, weights in self._of_class.items():
                if not swaps_left or sum(weights.values()) < needed or not needy.isdisjoint(weights):
                    continue
                # Calibration may take a class's only sample from the gate, but not the reverse.
                movable = (
                    item
                    for item in self.clearest(class_id, other - fixed)
                    if needy is calibration or is_spare(item, other)
                )
                wanted = next(movable, None)
                spare = next(
                    (item for item in self._of_sample if item in needy and is_spare(item, needy)), None
                )
                if wanted and spare:
                    needy ^= {wanted, spare}
                    other ^= {wanted, spare}
                    fixed |= {wanted, spare}
                    swaps_left -= 1
        return (
            replace(rest, items=[item for item in self._of_sample if item in calibration]),
            replace(held_out, items=[item for item in self._of_sample if item in gate]),
        )

    def witnesses(self, rest: Samples, held_out: Samples) -> Samples:
        """Choose calibration samples for the classes of which the held-out samples show too little.

        They cannot prove that a class works, but they can prove that it is lost. There are at most twice
        as many as held-out samples.
        """
        checked, spare, chosen = set(held_out.items), set(rest.items), list[Item]()
        totals = {class_id: sum(weights.values()) for class_id, weights in self._of_class.items()}
        clear = [class_id for class_id, total in totals.items() if total >= CLEAR_EVIDENCE]
        for class_id in sorted(clear, key=lambda class_id: totals[class_id] < ENOUGH_EVIDENCE):
            weights = self._of_class[class_id]
            most = len(held_out) * (2 if totals[class_id] >= ENOUGH_EVIDENCE else 1)
            for item in self.clearest(class_id, spare - checked):
                evidence = sum(weight for other, weight in weights.items() if other in checked)
                if evidence >= ENOUGH_EVIDENCE or len(chosen) >= most:
                    break
                chosen.append(item)
                checked.add(item)
        return replace(rest, items=[item for item in rest.items if item in chosen])
