"""Run specs on images and on moved copies of them, and weigh the evidence for each."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from engine_builder.data.samples import Samples
from engine_builder.specs.candidates import takes_bytes
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors
from quantrt.vision.tasks import Task, task_of
from quantrt.vision.tasks.findings import Findings, Move

Run = Callable[[Tensors], Tensors]

# Half of the images are only shifted, since text and left or right parts do not survive a flip.
_MOVES = (
    Move(True, (0.125, -0.0625)),
    Move(False, (-0.125, 0.125)),
    Move(True, (-0.0625, 0.125)),
    Move(False, (0.125, -0.125)),
)
_MAX_SIDE = 1280
# Findings under this weight, which one box of score 0.3 has, are as good as none.
_NOTHING = 0.1
_CONVINCING = 0.25
# The numbers of images after which trials are compared, and the losers dropped.
ROUNDS = (4, 8, 16, 32)


@dataclass(eq=False)
class Trial:
    """One spec's findings so far: a pair for each image and its moved copy."""

    pipeline: Pipeline
    pairs: list[tuple[Findings, Findings]] = field(default_factory=list)
    error: str | None = None
    _rows: list[tuple[float, float, float]] = field(default_factory=list)  # The pairs weighed so far.

    @cached_property
    def task(self) -> Task:
        return task_of(self.pipeline.spec.decoder)

    @cached_property
    def input_key(self) -> str:
        """Equal for trials that give the model the same inputs."""
        unused = {"mean", "std"} if takes_bytes(self.pipeline) else set()
        return self.pipeline.spec.model_dump_json(
            exclude={"decoder": True, "labels": True, "preprocess": unused}
        )

    def fault(self) -> str | None:
        """Return a clause that says why the spec cannot be right."""
        findings = [each for pair in self.pairs for each in pair]
        return self.error or (type(findings[0]).fault(findings) if findings else None)

    def weigh(self) -> "Evidence":
        rows = self._rows if self.task.follows_moves else []
        for index, (plain, moved) in list(enumerate(self.pairs))[len(rows) :]:
            shared, total = plain.compare(moved, _MOVES[index % len(_MOVES)])
            if self.task.follows_moves:
                # What stays in place when the image moves would have agreed without any skill.
                earned = shared - plain.compare(moved, Move())[0]
            else:
                # Likewise for what another image gives too.
                chance = plain.compare(self.pairs[index - 1][1], Move())[0]
                earned, shared, total = shared - chance, max(shared - chance, 0), max(total - chance, 0)
            earned *= not plain.everywhere
            # An over-driven input gives many sure findings, of which a few recur: so weigh by that share.
            rows.append((max(earned, 0) * shared / max(total, 1e-9), shared, total))
        return Evidence(*np.nan_to_num(np.array(rows, np.float64).reshape(-1, 3)).T)


@dataclass(frozen=True, eq=False)
class Evidence:
    """For each image: the credit that a spec earned, the findings that recurred, and all findings."""

    credit: Array
    shared: Array
    total: Array

    def first(self, images: int) -> "Evidence":
        return Evidence(self.credit[:images], self.shared[:images], self.total[:images])

    @property
    def strength(self) -> float:
        """The figure that ranks specs. The logarithm keeps one crowded image from deciding."""
        return float(np.log1p(self.credit).sum() / max(len(self.credit), 1))

    @property
    def images_with_findings(self) -> int:
        return int(np.count_nonzero(self.total > _NOTHING))

    @property
    def consistency(self) -> float:
        """The share of the findings that recur, on the flipped or the unflipped images, whichever is more."""
        halves = [(self.shared[start::2].sum(), self.total[start::2].sum()) for start in (0, 1)]
        least = max(0.2 * self.total.sum(), _NOTHING)
        return max((float(shared / total) for shared, total in halves if total > least), default=0.0)

    @property
    def convincing(self) -> bool:
        """Whether the spec works on these images. It may still not be the best."""
        return self.consistency >= _CONVINCING and int((self.credit > _NOTHING / 4).sum()) >= 3

    def lead_over(self, other: "Evidence") -> float:
        """Return the share of this spec's strength that `other` lacks."""
        return 1 - other.strength / self.strength if self.strength else 0.0

    def beats(self, other: "Evidence", margin: float) -> bool:
        """Whether the lead is at least `margin`, and too steady over the images to be chance."""
        images = min(len(self.credit), len(other.credit))
        own, theirs = self.first(images), other.first(images)
        # A paired t test, on leads relative to each image's findings, so that sparse images count too.
        leads = (own.credit - theirs.credit) / (np.maximum(own.credit, theirs.credit) + _NOTHING / 2)
        error = math.sqrt((leads.var() + 0.01 / images) / max(images - 1, 1))
        # The test is repeated as images are added, so its early rounds ask for more.
        least_t, least_lead = (
            (2.5, margin) if images >= 16 else (3.0, max(margin, 0.5 if images < 8 else 0.3))
        )
        return own.lead_over(theirs) >= least_lead and bool(leads.mean() >= least_t * error)


class TrialRunner:
    """Adds images to trials. The model runs once for all trials that pre-process alike."""

    def __init__(self, run: Run, images: Sequence[Array]) -> None:
        self._run, self.images = run, images

    def advance(self, trials: Iterable[Trial], count: int) -> None:
        """Bring each trial up to `count` images, or up to its first error."""
        groups: dict[str, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(trial.input_key, []).append(trial)
        for index, rgb in enumerate(self.images[:count]):
            views = rgb, _MOVES[index % len(_MOVES)].of_pixels(rgb, cv2.mean(rgb))
            for group in groups.values():
                if due := [trial for trial in group if len(trial.pairs) == index and not trial.error]:
                    self._add(due, views)

    def _add(self, trials: list[Trial], views: tuple[Array, Array]) -> None:
        prepared = [trials[0].pipeline.prepare(view) for view in views]
        runs = [(self._run(feeds), framing) for feeds, framing in prepared]
        for trial in trials:
            pipeline, task = trial.pipeline, trial.task
            try:
                with np.errstate(all="ignore"):  # A wrong spec overflows, which is a fault and no warning.
                    plain, moved = (
                        task.findings(pipeline.decoder(), pipeline.real_outputs(outputs), framing)
                        for outputs, framing in runs
                    )
            except InputError as error:
                trial.error = str(error)
                continue
            trial.pairs.append((plain, moved))
            for findings in (plain, moved):
                if (score := task.impossible_score(findings.result)) is not None:
                    trial.error = f"it gives a score of {score:.4g}, outside 0 to 1{findings.score_advice}"


def trial_images(samples: Samples | None, count: int = ROUNDS[-1]) -> list[Array]:
    """Read up to `count` images, in an order in which the first few already span the data."""
    images = []
    for sample in samples.spread(count).in_full() if samples and samples.pipeline else ():
        if sample.rgb is not None and sample.framing is not None:
            factor = max(_MAX_SIDE / max(sample.rgb.shape), *sample.framing.factor_xy)
            size_wh = [max(1, round(side * factor)) for side in sample.rgb.shape[1::-1]]
            images.append(cv2.resize(sample.rgb, size_wh) if factor < 1 else sample.rgb)
    return [images[index] for index in sorted(range(len(images)), key=lambda index: f"{index:08b}"[::-1])]


def synthetic_images() -> list[Array]:
    """Draw coloured blocks, for the checks that hold on any image."""
    blocks = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    return [blocks.repeat(30, axis=0).repeat(30, axis=1)]
