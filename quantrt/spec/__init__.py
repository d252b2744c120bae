"""The model spec: labels, preprocessing and output decoding."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, SerializeAsAny, field_validator, model_validator

from quantrt.console import printable
from quantrt.spec.inputs import SizeInput
from quantrt.vision.decoders import Decoder
from quantrt.vision.preprocess import Preprocess
from quantrt.vision.tasks import decoder_class


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # Empty: classes are named by their numbers.
    labels: list[str] = []
    preprocess: Preprocess = Preprocess()
    # The model's inputs besides the image, by name.
    inputs: dict[str, SizeInput] = {}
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

    @field_validator("labels")
    @classmethod
    def _labels_are_one_line(cls, labels: Sequence[str]) -> Sequence[str]:
        for label in labels:
            if not label or printable(label) != label or "\n" in label:
                raise ValueError(f"the label {label!r} must be one line of text")
        return labels
