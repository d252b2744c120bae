"""Find a build's spec: from a flag, a file beside the model, the model's metadata, or a search on images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.data.samples import list_files, open_samples
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.load import read_model, to_graph
from engine_builder.ir.run import Runner
from engine_builder.normalize.steps import normalize
from engine_builder.specs.check import OVERRIDE
from engine_builder.specs.fit import fit_spec, output_specs
from engine_builder.specs.search import Ranking, SpecSearch
from engine_builder.specs.trials import ROUNDS, trial_images
from quantrt.console import count, note, working
from quantrt.errors import InputError
from quantrt.spec.file import SpecDraft, given_spec, preset_names, read_spec
from quantrt.spec.pipeline import Pipeline
from quantrt.spec.ultralytics import drafts_from_metadata, metadata_labels
from quantrt.tensors import FREE, Array
from quantrt.vision.tasks import task_of


@dataclass(frozen=True)
class FoundSpec(SpecDraft):
    """A spec that the search chose, with the text of its file."""

    text: str


def open_with_spec(
    model: Path, config: Path | None, preset: str | None, calib: Path | None, *, check: bool = True
) -> tuple[gs.Graph, SpecDraft | None]:
    """Load the model and find its spec, if it has one. With `check`, refuse one that the metadata denies."""
    draft = given_spec(model, config, preset)
    content = read_model(model)
    metadata = {entry.key: entry.value for entry in content.metadata_props}
    graph = to_graph(content)
    del content
    if draft is not None and check:
        _require_task_of_metadata(draft, graph, metadata)
    draft = _with_metadata(draft, graph, metadata)
    if draft is None and calib is not None and _holds_images(calib):
        found = _search(graph, calib)
        draft = found and _with_metadata(found, graph, metadata)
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


def _require_task_of_metadata(draft: SpecDraft, graph: gs.Graph, metadata: Mapping[str, str]) -> None:
    given, drafts = task_of(draft.spec.decoder), drafts_from_metadata(metadata)
    # Another package's decoder may read any model, and metadata that no longer fits is stale.
    if type(draft.spec.decoder) not in given.decoders:
        return
    if any(task_of(each.spec.decoder) is given for each in drafts.values()):
        return
    if names := _fitting(drafts, graph):
        named = metadata.get("task", "detect")
        raise InputError(
            f"The spec cannot be right for this model: its metadata names the task '{named}'.\n"
            f"Leave out the spec, or use --preset {names[0]}.\n{OVERRIDE}"
        )


def _holds_images(calib: Path) -> bool:
    return any(file.suffix.lower() not in (".npz", ".npy") for file in list_files(calib))


def _search(graph: gs.Graph, calib: Path) -> FoundSpec | None:
    """Search for the spec on the images of `calib`. Return None if no preset fits the model at all."""
    with working("Searching for the model's spec"):
        # The float model runs where the source may not, and shows the scales of integer outputs.
        model = normalize(graph.copy(), ChangeLog()).model
        search = SpecSearch(model.graph, output_specs(model), Runner(model.graph, fast=True))
        if not (fitting := search.fitting_presets):
            return None
        pipeline = fitting[0].trial.pipeline
        images = trial_images(open_samples(calib, [pipeline.image_input], pipeline, ROUNDS[-1]))
        ranking = search.rank(images)
    if ranking.winner is None:
        names = ", ".join(dict.fromkeys(each.candidate.preset for each in fitting))
        raise InputError(_undecided(ranking, calib, len(images), names))
    note("\n".join([f"Found the spec: {ranking.winner.describe()}.", ranking.reason(), *ranking.table()]))
    draft = ranking.winner.candidate.draft
    return FoundSpec(draft.spec, draft.usual_labels, draft.usual_size_hw, ranking.spec_file())


def _undecided(ranking: Ranking, calib: Path, images: int, presets: str) -> str:
    where = f"{count(images, 'image')} of '{calib}'"
    if ranking.best is None:
        return (
            f"Cannot tell how the model wants its images prepared: no usual spec finds enough in {where}. "
            f"These presets fit its shapes, which cannot tell them apart: {presets}.\n"
            "Give 16 or more images that show what the model detects, add --preset NAME or --config "
            "FILE.toml (see docs/specs.md), or pass arrays in an .npz file."
        )
    lines = [
        f"Cannot tell how the model wants its images prepared: no spec clearly wins on {where}.",
        f"Too close to call: {'; '.join(ranking.close_calls())}.",
        *ranking.table(),
        "Check the first of these against the model's training code, save it, and pass it with --config:",
    ]
    return "\n".join([*lines, "", ranking.spec_file().rstrip()])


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
