"""The result of `quantrt eval`, which is also its JSON output."""

from pydantic import BaseModel

from quantrt.bundle.manifest import Accuracy


class Estimate(BaseModel):
    """A score in percent, with a 95% confidence interval if there were enough images."""

    value: float
    interval: tuple[float, float] | None = None

    def show(self, *, signed: bool = False) -> str:
        value, *ends = (f"{each + 0.0:{'+' * signed}.2f}" for each in (self.value, *(self.interval or ())))
        return f"{value} ({' to '.join(ends)})" if ends else value


class Score(BaseModel):
    name: str
    source: Estimate
    bundle: Estimate
    difference: Estimate

    def cells(self) -> list[str]:
        return [self.name, self.source.show(), self.bundle.show(), self.difference.show(signed=True)]


class ClassScore(BaseModel):
    """The main score of one class, in percent."""

    label: str
    source: float
    bundle: float

    def cells(self) -> list[str]:
        return [self.label, f"{self.source:.2f}", f"{self.bundle:.2f}", f"{self.bundle - self.source:+.2f}"]


class LabelledScores(BaseModel):
    """Scores against ground truth. `pictures` is the number of images scored."""

    format: str
    path: str
    pictures: int
    scores: list[Score]
    classes: list[ClassScore] = []  # From the one that loses most.
    source_is_blind: bool = False  # The source does no better than a guess.

    def caption(self) -> str:
        intervals = ", with 95% intervals" if self.scores[0].source.interval else ""
        images = f"{self.pictures} image{'s' * (self.pictures != 1)}"
        return f"Scores on {images}{intervals}, by the {self.format} at {self.path}"


class Evaluation(BaseModel):
    bundle: str
    source: str
    backend: str
    accuracy: Accuracy
    labels: LabelledScores | None = None
    skipped: list[str] = []
    notes: list[str] = []
