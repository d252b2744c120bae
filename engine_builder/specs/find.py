"""Find a build's spec: from a flag, a file beside the model, or the model's metadata. Never guesses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.data.samples import list_files
from engine_builder.ir.load import read_model, to_graph
from engine_builder.ir.run import Runner
from engine_builder.specs.fit import fit_spec
from quantrt.console import note
from quantrt.errors import InputError
from quantrt.spec.file import SpecDraft, given_spec, preset_names, read_spec
from quantrt.spec.pipeline import Pipeline
from quantrt.spec.ultralytics import drafts_from_metadata, metadata_labels
from quantrt.tensors import FREE, Array


def open_with_spec(
    model: Path, config: Path | None, preset: str | None, calib: Path | None
) -> tuple[gs.Graph, SpecDraft | None]:
    """Load the model and find its spec, if it has one."""
    draft = given_spec(model, config, preset)
    content = read_model(model)
    metadata = {entry.key: entry.value for entry in content.metadata_props}
    graph = to_graph(content)
    draft = _with_metadata(draft, graph, metadata)
    if draft is None and calib is not None:
        _ask_for_a_spec(calib, graph)
    return graph, draft


@contextmanager
def suggest_presets_on_error(graph: gs.Graph) -> Iterator[None]:
    """Append the presets that fit `graph` to any InputError raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}\n{_suggestion(graph)}".strip()) from error


def _with_metadata(draft: SpecDraft | None, graph: gs.Graph, metadata: Mapping[str, str]) -> SpecDraft | None:
    """Use the metadata's spec if none was given. Otherwise its labels replace the preset's defaults."""
    if draft is not None:
        return replace(draft, usual_labels=metadata_labels(metadata) or draft.usual_labels)
    drafts = drafts_from_metadata(metadata)
    if len(names := _fitting(drafts, graph)) != 1:
        return None
    note(f"Using the preset '{names[0]}', with the labels and size in the model's metadata.")
    return drafts[names[0]]


def _suggestion(graph: gs.Graph) -> str:
    """Format a sentence naming the presets that fit the model's shapes, or "" if none does."""
    names = _fitting({name: read_spec(preset=name) for name in preset_names()}, graph)
    if len(names) > 1:
        return f"Its shapes fit several presets, and cannot tell them apart: {', '.join(names)}."
    return f"The preset {names[0]} fits its shapes." if names else ""


def _ask_for_a_spec(calib: Path, graph: gs.Graph) -> None:
    """Raise with the presets that fit. None is applied: shapes do not reveal colour order or scaling."""
    has_images = any(file.suffix.lower() not in (".npz", ".npy") for file in list_files(calib))
    if has_images and (suggestion := _suggestion(graph)):
        raise InputError(
            f"'{calib}' holds images, but nothing says how the model wants them prepared. {suggestion}\n"
            "Add --preset NAME or --config FILE.toml (see docs/specs.md), or pass arrays in an .npz file."
        )


def _fitting(drafts: Mapping[str, SpecDraft], graph: gs.Graph) -> list[str]:
    names, examples = [], dict[tuple[int, int], Sequence[Array]]()
    for name, draft in drafts.items():
        try:
            pipeline = fit_spec(draft, graph)
            size_hw = pipeline.spec.preprocess.size_hw
            if size_hw not in examples:
                examples[size_hw] = ()  # A size at which the model fails is tried once.
                examples[size_hw] = _example_outputs(graph, pipeline)
            if outputs := examples[size_hw]:
                classes = pipeline.decoder().count_classes(outputs, size_hw)
                if not draft.spec.labels or classes in (None, len(draft.spec.labels)):
                    names.append(name)
        except InputError:
            continue
    return names


def _example_outputs(graph: gs.Graph, pipeline: Pipeline) -> Sequence[Array]:
    """Return zeros in the declared output shapes, or run the model once if those are dynamic."""
    if all(spec.shape and FREE not in spec.shape[1:] for spec in pipeline.outputs):
        zeros = {s.name: np.zeros((max(s.shape[0], 1), *s.shape[1:]), s.dtype) for s in pipeline.outputs}
        return pipeline.real_outputs(zeros)
    feeds, _ = pipeline.prepare(np.zeros((8, 8, 3), np.uint8))
    return pipeline.real_outputs(Runner(graph)(feeds))
