"""The model spec: labels, preprocessing and output decoding."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from quantrt.console import printable
from quantrt.spec.inputs import SizeInput
from quantrt.vision.decoders import Decoder
from quantrt.vision.preprocess import Preprocess
from quantrt.vision.tasks import decoder_class, task_of
from quantrt.vision.tiles import Tiling


class Spec(Tiling):
    """The keys of a spec file. Those of `Tiling` apply to predicting and serving, not to the gate."""

    # Empty: classes are named by their numbers.
    labels: list[str] = Field(default_factory=list)
    preprocess: Preprocess = Preprocess()
    # The model's inputs besides the image, by name.
    inputs: dict[str, SizeInput] = Field(default_factory=dict)
    # None: images calibrate the model, and its outputs stay raw tensors.
    decoder: SerializeAsAny[Decoder] | None = None

    @property
    def task(self) -> str | None:
        return self.decoder.task if self.decoder else None

    @field_validator("decoder", mode="before")
    @classmethod
    def _choose_decoder(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return decoder_class(value.get("type")).model_validate(value)
        return value

    @model_validator(mode="after")
    def _a_label_map_needs_the_whole_image(self) -> "Spec":
        if self.preprocess.crops and self.task == "segmentation":
            raise ValueError("a crop leaves no labels outside it, so set resize to 'stretch' or 'letterbox'")
        return self

    @model_validator(mode="after")
    def _the_task_takes_the_tiling(self) -> "Spec":
        if self.decoder is not None:
            self.check_tiling(self)
        return self

    def check_tiling(self, tiling: Tiling) -> None:
        """Raise ValueError if the task's results cannot be put together from such parts of an image."""
        result = task_of(self.decoder).result_type if tiling.is_set else None
        if result and not (result.takes_tiles if tiling.tile else result.takes_roi):
            raise ValueError(f"a {self.task} model takes no {'tile' if tiling.tile else 'roi'}")

    @field_validator("labels")
    @classmethod
    def _labels_are_one_line(cls, labels: Sequence[str]) -> Sequence[str]:
        for label in labels:
            if not label or printable(label) != label or "\n" in label:
                raise ValueError(f"the label {label!r} must be one line of text")
        return labels
