"""The specs that a search tries: every preset and decoder that fits, with the usual pre-processing."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from quantrt.spec.file import SpecDraft, Table, preset_names, read_spec
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.decoders import Decoder
from quantrt.vision.preprocess import Preprocess
from quantrt.vision.tasks import TASKS, decoder_class

# The mean and std of R, G and B.
SCALINGS = {
    "0 to 1": ((0.0, 0.0, 0.0), (255.0, 255.0, 255.0)),
    "0 to 255": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "-1 to 1": ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    "ImageNet mean and std": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "minus the ImageNet mean": ((123.68, 116.779, 103.939), (1.0, 1.0, 1.0)),
}
RESIZES = ("stretch", "letterbox", "letterbox_top_left")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A spec, and the preset that it varies. `base` is that preset as it is."""

    preset: str
    base: SpecDraft
    draft: SpecDraft

    @property
    def preprocess(self) -> Preprocess:
        return self.draft.spec.preprocess

    @property
    def decoder(self) -> Decoder:
        assert self.draft.spec.decoder is not None
        return self.draft.spec.decoder

    def varied(self, *, decoder: Decoder | None = None, **keys: Any) -> "Candidate":
        """Return this candidate with another decoder, or other [preprocess] keys."""
        changes = {"decoder": decoder or self.decoder, "preprocess": self.preprocess.model_copy(update=keys)}
        return replace(self, draft=replace(self.draft, spec=self.draft.spec.model_copy(update=changes)))

    @cached_property
    def changes(self) -> dict[str, Table]:
        """The keys of [preprocess] and [decoder] that differ from the preset's."""
        own, base = (draft.spec.model_dump(mode="json") for draft in (self.draft, self.base))
        other_type = (base["decoder"] or {}).get("type") != self.decoder.type
        tables = {
            title: {key: value for key, value in own[title].items() if (base[title] or {}).get(key) != value}
            for title in ("preprocess", "decoder")
        }
        if other_type:
            keys = self.decoder.model_dump(mode="json", exclude_defaults=True)
            tables["decoder"] = {"type": self.decoder.type, **keys}
        return {title: table for title, table in tables.items() if table}

    def describe(self) -> str:
        keys = ", ".join(
            f"{key} = {json.dumps(value)}" for key, value in self.changes.get("decoder", {}).items()
        )
        return f"{self.preset}{f' with {keys}' if keys else ''}"

    def as_table(self) -> Table:
        """Return the content of a spec file."""
        return {"preset": self.preset, **self.changes}


def scaling_of(settings: Preprocess) -> str:
    """Name the scaling. Nearly equal ones, such as 127 / 128 and 127.5 / 127.5, share a name."""
    step = -1 if settings.channel_order == "BGR" else 1
    own = (*settings.mean[::step], *settings.std[::step])
    for name, (mean, std) in SCALINGS.items():
        if all(abs(a - b) <= 0.01 * max(b, 1) for a, b in zip(own, (*mean, *std), strict=True)):
            return name
    mean_text, std_text = (
        ", ".join(f"{v:g}" for v in dict.fromkeys(each)) for each in (settings.mean, settings.std)
    )
    return f"mean {mean_text}, std {std_text}"


def describe_input(pipeline: Pipeline) -> str:
    """Describe the pre-processing in a few words."""
    settings = pipeline.spec.preprocess
    scaling = [] if takes_bytes(pipeline) else [scaling_of(settings)]
    return ", ".join([settings.channel_order, *scaling, settings.resize])


def takes_bytes(pipeline: Pipeline) -> bool:
    """Whether the model takes the pixels as they are, so that mean and std do not apply."""
    return pipeline.image_input.dtype in ("uint8", "int8")


def with_scalings(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with each other usual scaling."""
    step = -1 if candidate.preprocess.channel_order == "BGR" else 1
    for name, (mean, std) in SCALINGS.items():
        if name != scaling_of(candidate.preprocess):
            yield candidate.varied(mean=mean[::step], std=std[::step])


def with_other_colours(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with red and blue swapped, unless it is grey."""
    own = candidate.preprocess
    if order := {"RGB": "BGR", "BGR": "RGB"}.get(own.channel_order):
        yield candidate.varied(channel_order=order, mean=own.mean[::-1], std=own.std[::-1])


def with_resizes(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with each other usual resize."""
    return (candidate.varied(resize=name) for name in RESIZES if name != candidate.preprocess.resize)


def with_decoder_keys(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with one or two of its decoder's switches and choices changed."""
    decoder, choices = candidate.decoder, dict[str, Sequence[object]]()
    for key, field in type(decoder).model_fields.items():
        if field.annotation is bool:
            choices[key] = (False, True)
        elif get_origin(field.annotation) is Literal and key != "type":
            choices[key] = get_args(field.annotation)
    changes = [(key, value) for key in choices for value in choices[key] if value != getattr(decoder, key)]
    for pair in itertools.combinations_with_replacement(changes, 2):
        with suppress(ValidationError):
            yield candidate.varied(decoder=decoder.model_validate(decoder.model_dump() | dict(pair)))


def preset_candidates() -> list[Candidate]:
    """List each preset, and each decoder that has none, on the first preset of its task."""
    drafts = {name: read_spec(preset=name) for name in preset_names()}
    presets = [Candidate(name, draft, draft) for name, draft in drafts.items() if draft.spec.decoder]
    covered, others = {type(each.decoder) for each in presets}, []
    names = [kind.model_fields["type"].default for task in TASKS for kind in task.decoders]
    for name in dict.fromkeys([*names, *entry_points(group="quantrt.decoders").names]):
        try:
            decoder = decoder_class(name).model_validate({"type": name})
        except ValueError:  # It does not load, or needs keys such as anchors that cannot be guessed.
            continue
        host = next((each for each in presets if each.decoder.task == decoder.task), None)
        if host and type(decoder) not in covered:
            others.append(host.varied(decoder=decoder))
    return presets + others
