"""Search for a model's spec: try the candidates on images, and drop each one that another clearly beats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.run import RunError
from engine_builder.specs.candidates import (
    Candidate,
    describe_input,
    preset_candidates,
    scaling_of,
    takes_bytes,
    with_decoder_keys,
    with_other_colours,
    with_resizes,
    with_scalings,
)
from engine_builder.specs.fit import fit_spec
from engine_builder.specs.trials import ROUNDS, Evidence, Run, Trial, TrialRunner
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.file import spec_text
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, TensorSpec

# The leads that decide. A stretched image has larger objects, which gains up to 10% with any model, so a
# family's own preset keeps its resize against more.
_MARGIN, _MARGIN_OVER_PRESET = 0.12, 0.25
_TIE = 0.04
_SHOWN = 8


@dataclass(eq=False)
class Entry:
    """A candidate in the search."""

    candidate: Candidate
    trial: Trial
    labels_fit: bool  # Whether the preset names as many classes as the model has.
    evidence: Evidence
    beaten: bool = False
    fault: str | None = None

    @property
    def is_family_preset(self) -> bool:
        return self.trial.task.outputs_show_family and not self.candidate.changes

    @property
    def names_fit(self) -> bool:
        """Whether the model has the inputs and outputs that the preset's family is known by."""
        pipeline, names = self.trial.pipeline, set(self.candidate.draft.usual_names)
        return bool(names) and names <= {*pipeline.spec.inputs, *(each.name for each in pipeline.outputs)}

    @property
    def oddity(self) -> tuple[int, bool, bool]:
        """Of candidates with equal results, the one nearest to a preset is kept."""
        return sum(map(len, self.candidate.changes.values())), not self.names_fit, not self.labels_fit

    @property
    def pixel_values(self) -> tuple[str, str]:
        """The channel order and the scaling."""
        pipeline = self.trial.pipeline
        settings = pipeline.spec.preprocess
        return settings.channel_order, "" if takes_bytes(pipeline) else scaling_of(settings)

    def describe(self) -> str:
        return f"{self.candidate.describe()} ({describe_input(self.trial.pipeline)})"

    def equals(self, other: "Entry") -> bool:
        """Whether the two gave the same results from the same inputs."""
        own, theirs = self.evidence, other.evidence
        return (
            (self.trial.input_key, self.trial.task) == (other.trial.input_key, other.trial.task)
            and len(own.total) == len(theirs.total)
            and np.allclose([own.shared, own.total], [theirs.shared, theirs.total], rtol=1e-3)
        )

    def only_adds_to(self, other: "Entry") -> bool:
        """Whether this reads angles or keypoints out of what are class scores to `other`, which works."""
        return (
            type(other.trial.task) in type(self.trial.task).__mro__[1:]
            and self.trial.input_key == other.trial.input_key
            and other.evidence.convincing
            and self.evidence.lead_over(other.evidence) < 0.5
        )

    def beats(self, other: "Entry") -> bool:
        own, theirs = self.evidence, other.evidence
        if other.fault:
            return False
        # A classifier is surer of any class when its input is too large, so that alone proves nothing.
        if not other.trial.task.follows_moves and own.consistency < theirs.consistency + 0.05:
            return False
        # Many findings that ignore the image lose even where the right spec has few to show.
        refuted = theirs.images_with_findings >= ROUNDS[1] and theirs.consistency < own.consistency / 3
        if refuted and own.convincing and own.strength > theirs.strength:
            return True
        protected = other.is_family_preset and self.pixel_values == other.pixel_values
        return own.beats(theirs, _MARGIN_OVER_PRESET if protected else _MARGIN)


@dataclass(frozen=True)
class Ranking:
    """The outcome of a search. `entries` has the unbeaten first, and each group by strength."""

    entries: list[Entry]
    winner: Entry | None

    @property
    def unbeaten(self) -> list[Entry]:
        return [each for each in self.entries if not each.beaten]

    @property
    def best(self) -> Entry | None:
        """The winner, or else the leader if it works at all."""
        return self.winner or next((each for each in self.unbeaten if each.evidence.convincing), None)

    def close_calls(self) -> list[str]:
        """Name what the images could not decide, between the best candidate and the other unbeaten ones."""
        best = self.best
        if best is None:
            return []
        calls, aspects = [], _aspects(best)
        for index, own in enumerate(aspects):
            if others := dict.fromkeys(a[index] for a in map(_aspects, self.unbeaten) if a[index] != own):
                calls.append(f"{own} against {' or '.join(list(others)[:3])}")
        return calls

    def table(self) -> list[str]:
        rows = ["  strength  consistency  images  spec"]
        for entry in self.entries[:_SHOWN]:
            evidence, remark = entry.evidence, ": beaten" if entry.beaten else ""
            figures = f"{evidence.strength:8.2f}  {evidence.consistency:11.0%}  {len(evidence.total):6}"
            rows.append(f"  {figures}  {entry.describe()}{remark}")
        return rows

    def spec_file(self) -> str:
        """Format the best candidate as a spec file, with its pre-processing written out for editing."""
        assert self.best is not None
        table, pipeline = self.best.candidate.as_table(), self.best.trial.pipeline
        keys = {"resize", "channel_order"} | (set() if takes_bytes(pipeline) else {"mean", "std"})
        table["preprocess"] = pipeline.spec.preprocess.model_dump(include=keys)
        return spec_text(table)

    def reason(self) -> str:
        """Say why the winner won."""
        assert self.winner is not None
        evidence = self.winner.evidence
        text = (
            f"On {count(len(evidence.total), 'image')}, {evidence.consistency:.0%} of its results follow a "
            "flip or a shift of the image."
        )
        if calls := self.close_calls():
            return f"{text} Too close to call, so the preset's own choice stands: {'; '.join(calls)}."
        return f"{text} It clearly beats every other spec that fits."


def _aspects(entry: Entry) -> tuple[str, ...]:
    return *entry.pixel_values, entry.candidate.preprocess.resize, entry.candidate.describe()


class SpecSearch:
    """One search: fits candidates to a model and races them. `run` runs `graph`, which gives `outputs`."""

    def __init__(self, graph: gs.Graph, outputs: Sequence[TensorSpec], run: Run) -> None:
        self._graph, self._outputs, self._run = graph, outputs, run
        self._examples: dict[tuple[int, int], Sequence[Array]] = {}
        self._entries: list[Entry] = []
        self._tried: set[tuple[str, str]] = set()
        self._presets = [self._with_channels(each) for each in preset_candidates()]
        self.fitting_presets = self._enter(self._presets)

    def without_faults(self, images: Sequence[Array]) -> list[Entry]:
        """Return the presets that fit and show no fault. This needs no real images."""
        self._advance(TrialRunner(self._run, images), 1)
        return [each for each in self.fitting_presets if not each.fault]

    def rank(self, images: Sequence[Array]) -> Ranking:
        """Try every preset with every scaling, and then vary the leader until nothing new leads."""
        runner = TrialRunner(self._run, images)
        self._enter(varied for each in self.fitting_presets for varied in with_scalings(each.candidate))
        self._race(runner, ROUNDS[1])
        if not any(each.evidence.convincing for each in self._alive()):
            self._enter(varied for each in self._presets for varied in with_decoder_keys(each))
        for size in ROUNDS[1:]:
            self._race(runner, size)
            while self._vary_leader():
                self._race(runner, size)
            if size >= len(images) or (size >= ROUNDS[2] and self._winner()):
                break
        sound = [each for each in self._entries if not each.fault]
        return Ranking(sorted(sound, key=lambda each: (each.beaten, -each.evidence.strength)), self._winner())

    def _alive(self) -> list[Entry]:
        return [each for each in self._entries if not (each.beaten or each.fault)]

    def _advance(self, runner: TrialRunner, size: int) -> None:
        runner.advance((each.trial for each in self._alive()), size)
        for entry in self._alive():
            entry.fault, entry.evidence = entry.trial.fault(), entry.trial.weigh()

    def _race(self, runner: TrialRunner, last: int) -> None:
        """Bring the unbeaten entries up to `last` images, round by round."""
        self._advance(runner, 1)  # Most faults show at once.
        for size in ROUNDS[: ROUNDS.index(last) + 1]:
            while any(len(each.evidence.total) < min(size, len(runner.images)) for each in self._alive()):
                self._advance(runner, size)
                self._drop_equals()
                # Strongest first. An entry returns if the one that beat it has fallen since.
                standing: list[Entry] = []
                for entry in sorted(self._entries, key=lambda each: (each.beaten, -each.evidence.strength)):
                    entry.beaten = any(other.beats(entry) for other in standing)
                    if not (entry.beaten or entry.fault):
                        standing.append(entry)

    def _drop_equals(self) -> None:
        """Keep one of the candidates that give the same results, such as two presets of one family."""
        kept: list[Entry] = []
        for entry in sorted(alive := self._alive(), key=lambda each: each.oddity):
            is_copy = entry.evidence.total.any() and any(map(entry.equals, kept))
            if is_copy or any(map(entry.only_adds_to, alive)):
                self._entries.remove(entry)
            else:
                kept.append(entry)

    def _vary_leader(self) -> bool:
        alive = [each for each in self._alive() if each.evidence.convincing]
        if not alive:
            return False
        # While a family's preset is unbeaten it is the one to test, wherever chance has ranked it.
        leader = max(alive, key=lambda each: (each.is_family_preset, each.evidence.strength)).candidate
        ways = (with_other_colours, with_resizes, with_scalings)
        return bool(self._enter(varied for way in ways for varied in way(leader)))

    def _winner(self) -> Entry | None:
        alive = self._alive()
        alive = [each for each in alive if each.is_family_preset] or _with_usual_details(alive)
        alive = [each for each in alive if each.is_family_preset and each.names_fit] or alive
        if len(alive) != 1 or not alive[0].evidence.convincing:
            return None
        # A preset settles a tie, but not a lead that more images might prove.
        rivals = (each for each in self._alive() if each.pixel_values != alive[0].pixel_values)
        return None if any(each.evidence.lead_over(alive[0].evidence) > _TIE for each in rivals) else alive[0]

    def _with_channels(self, candidate: Candidate) -> Candidate:
        try:
            fit_spec(candidate.draft, self._graph)
        except InputError:
            return candidate.varied(channel_order="GRAY")
        return candidate

    def _enter(self, candidates: Iterable[Candidate]) -> list[Entry]:
        """Add the candidates that are new and fit the model, and return their entries."""
        added = []
        for candidate in candidates:
            try:
                pipeline = replace(fit_spec(candidate.draft, self._graph), outputs=self._outputs)
                if not (outputs := self._example(pipeline)):
                    continue
                classes = pipeline.decoder().count_classes(outputs, pipeline.spec.preprocess.size_hw)
            except InputError:
                continue
            trial = Trial(pipeline)
            key = (candidate.preset, trial.input_key + pipeline.decoder().model_dump_json())
            if key not in self._tried:
                self._tried.add(key)
                added.append(
                    Entry(candidate, trial, classes == len(candidate.draft.usual_labels), trial.weigh())
                )
        self._entries += added
        return added

    def _example(self, pipeline: Pipeline) -> Sequence[Array]:
        """Return the outputs at the pipeline's input size, or none if the model fails at that size."""
        size_hw = pipeline.spec.preprocess.size_hw
        if size_hw not in self._examples:
            try:
                outputs = pipeline.real_outputs(self._run(pipeline.prepare(np.zeros((8, 8, 3), np.uint8))[0]))
            except RunError:
                outputs = []
            self._examples[size_hw] = outputs
        return self._examples[size_hw]


def _with_usual_details(alive: list[Entry]) -> list[Entry]:
    """Within a known family, settle close calls on the resize and the decoder's keys as its preset does."""
    if not all(each.trial.task.outputs_show_family for each in alive):
        return alive
    alive = [each for each in alive if "resize" not in each.candidate.changes.get("preprocess", {})] or alive
    return [each for each in alive if "decoder" not in each.candidate.changes] or alive
