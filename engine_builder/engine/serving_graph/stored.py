"""What a bundle stores for engine builds: probe inputs, and the facts of its serving graphs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from engine_builder.engine.serving_graph.batch import with_free_batch
from engine_builder.engine.serving_graph.derive import derive, noise_like
from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.engine.serving_graph.half import measure_ranges
from engine_builder.ir.load import load_graph
from quantrt.bundle import FLOAT_MODEL, MODEL, PROBE, SERVING_FACTS, Bundle
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.engines import digest_of
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors


class _Entry(BaseModel):
    facts: GraphFacts
    # For each probe, the key of each output's array: in this archive, or else in `probe.npz`.
    outputs: list[dict[str, str]]


def read_probes(bundle: Bundle, options: EngineOptions) -> tuple[list[Tensors], Literal["data", "noise"]]:
    """Return the bundle's probe inputs if they fit the engine's profile, otherwise seeded noise."""
    manifest, profile, samples = bundle.manifest, options.profile, dict[str, Tensors]()
    image_spec = manifest.spec if options.form == Form.IMAGES else None
    with _archive(bundle.path / PROBE) as archive:
        for key in archive:
            sample, side, name = key.split("/", 2)
            if side == "input":
                samples.setdefault(sample, {})[name] = archive[key]
    stored = [
        feeds
        for feeds in samples.values()
        if all(spec.name in feeds and spec.fits(feeds[spec.name].shape) for spec in manifest.inputs)
        and (image_spec or all(shapes.holds(feeds[name].shape) for name, shapes in profile.items()))
    ]
    if stored:
        return stored, manifest.measured_on or "noise"
    if image_spec is not None:
        noise = np.random.default_rng(0).integers(0, 256, (*image_spec.preprocess.size_hw, 3), np.uint8)
        return [Pipeline(image_spec, manifest.inputs[0], manifest.outputs).prepare(noise)[0]], "noise"
    blank = {spec.name: np.zeros(profile[spec.name].opt, spec.dtype) for spec in manifest.inputs}
    return [noise_like(blank, 0)], "noise"


def read_facts(model: Path, options: EngineOptions, probes: list[Tensors]) -> GraphFacts:
    """Return the facts stored beside `model` for exactly this graph, form and probes, or empty ones."""
    key = _key(model, options, probes)
    with _archive(model.with_name(PROBE)) as probe, _archive(model.with_name(SERVING_FACTS)) as own:
        if key not in own:
            return GraphFacts()
        entry = _Entry.model_validate_json(own[key].tobytes())
        if all(place in own or place in probe for places in entry.outputs for place in places.values()):
            entry.facts.outputs = [
                {name: (own if place in own else probe)[place] for name, place in places.items()}
                for places in entry.outputs
            ]
        return entry.facts


def write_facts(bundle: Bundle) -> None:
    """Measure and store the facts of the engines that a device builds by default.

    Those are the image engine, the tensor engine, and the float graph's engine for FP16 or implicit INT8.
    """
    arrays: dict[str, Any] = {}
    with _archive(bundle.path / PROBE) as probe:
        places = {_digest(probe[key]): key for key in probe}
    engines = [(MODEL, None), (MODEL, Form.TENSORS)]
    for name, form in engines + [(FLOAT_MODEL, None)] * (bundle.manifest.precision == Precision.INT8):
        # Such a model is still a valid bundle, and `quantrt engine` reports the same error.
        with suppress(InputError):
            model, options = bundle.path / name, EngineOptions.of(bundle.manifest, form=form)
            probes = read_probes(bundle, options)[0]
            if (key := _key(model, options, probes)) in arrays:
                continue
            entry = _Entry(facts=_measure(model, bundle, options, probes), outputs=[])
            for outputs in entry.facts.outputs or ():
                entry.outputs.append({})
                for output, values in outputs.items():
                    digest = _digest(values)
                    entry.outputs[-1][output] = places.get(digest, digest)
                    arrays |= {} if digest in places else {digest: values}
            arrays[key] = np.frombuffer(entry.model_dump_json().encode(), np.uint8)
    np.savez(bundle.path / SERVING_FACTS, **arrays)


def _measure(model: Path, bundle: Bundle, options: EngineOptions, probes: list[Tensors]) -> GraphFacts:
    facts = GraphFacts()
    serving = derive(load_graph(model), bundle.manifest, options, probes, facts)
    if serving.probes:
        first = serving.probes[0]
        if facts.batches is None and serving.tail is None:  # For a later --max-batch.
            with_free_batch(serving.graph, first, noise_like(first, 1), facts)
        if options.precision != Precision.FP32:
            measure_ranges(serving.graph, serving.probes, facts)
        facts.outputs_on(serving.graph, serving.probes)
    return facts


def _key(model: Path, options: EngineOptions, probes: list[Tensors]) -> str:
    inputs = [{name: _digest(array) for name, array in feeds.items()} for feeds in probes]
    return "facts/" + digest_of(options.recipe, options.form, options.spec_sha256, sha256_of(model), inputs)


def _digest(array: Array) -> str:
    return digest_of(array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())


@contextmanager
def _archive(path: Path) -> Iterator[Any]:
    if not path.is_file():
        yield {}
        return
    try:
        with np.load(path) as archive:
            yield archive
    except InputError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each raise their own.
        raise InputError(f"'{path}' is damaged ({error}). Copy the whole bundle again.") from error
