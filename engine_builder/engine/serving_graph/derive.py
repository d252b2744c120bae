"""Derive the serving graph from a bundle's graph."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.engine.serving_graph.batch import with_free_batch
from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.engine.serving_graph.labels import append_argmax
from engine_builder.engine.serving_graph.memory import batch_that_fits, peak_elements
from engine_builder.engine.serving_graph.pixels import as_pixels, fix_size_inputs, prepend_preprocessing
from engine_builder.engine.serving_graph.tail import split_tail
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.operators import WEIGHTED
from engine_builder.ir.run import RunError, Runner
from quantrt.bundle.manifest import Manifest
from quantrt.console import count
from quantrt.errors import InputError, MachineError
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.options import IMAGE_MAX_BATCH, EngineOptions, ShapeRange
from quantrt.spec import Spec
from quantrt.tensors import FREE, Shape, Tensors, TensorSpec, show_shape
from quantrt.vision.decoders.semantic import Semantic


@dataclass
class ServingGraph:
    graph: gs.Graph
    profile: dict[str, ShapeRange]
    outputs: list[TensorSpec]  # After the tail.
    probes: list[Tensors]  # Empty if ONNX Runtime cannot run the graph.
    tail: gs.Graph | None = None
    takes_pixels: bool = False
    batches: bool = False
    notes: list[str] = field(default_factory=list)
    facts: GraphFacts = field(default_factory=GraphFacts)


def derive(
    graph: gs.Graph,
    manifest: Manifest,
    options: EngineOptions,
    probes: list[Tensors],
    facts: GraphFacts | None = None,
    memory_gib: int | None = None,
) -> ServingGraph:
    """Apply the serving rewrites.

    Mutates `graph`. `probes` are model inputs with shapes within the profile. `facts` answers what it can,
    and gains what had to be measured. The device's `memory_gib` limits the default batch size.
    """
    serving = ServingGraph(
        graph, dict(options.profile), list(manifest.outputs), list(probes), facts=facts or GraphFacts()
    )
    spec = manifest.spec if options.form == Form.IMAGES else None
    if spec is not None:
        _use_image_input(serving, spec)
    if not _runs(serving, options if spec is None else None):
        serving.probes = []
        return serving
    if spec is not None and spec.decoder is not None and spec.decoder.takes_label_map:
        _use_label_output(serving, cast(Semantic, spec.decoder), spec.preprocess.size_hw, manifest.outputs[0])
    serving.tail = split_tail(graph, serving.probes[0], serving.facts)
    if serving.tail is not None and (layers := [n for n in serving.tail.nodes if n.op in WEIGHTED]):
        serving.notes.append(
            f"{count(len(layers), 'layer')} will run on the CPU, after a node whose size depends on the data."
        )
    _choose_batch(serving, options, memory_gib)
    return serving


def noise_like(feeds: Tensors, seed: int, shapes: dict[str, Shape] | None = None) -> Tensors:
    """Return seeded noise like `feeds`. Integers wider than 8 bits may be indices, so they are set to one."""
    rng, noise = np.random.default_rng(seed), {}
    for name, array in feeds.items():
        shape = (shapes or {}).get(name, array.shape)
        if array.dtype.kind == "f":
            noise[name] = np.asarray(rng.random(shape) * (np.abs(array).max(initial=0) or 1), array.dtype)
        elif array.dtype.kind in "iu" and array.dtype.itemsize == 1:
            noise[name] = np.asarray(rng.integers(0, 256, shape)).astype(array.dtype)
        else:
            noise[name] = np.ones(shape, array.dtype)
    return noise


def _use_image_input(serving: ServingGraph, spec: Spec) -> None:
    fix_size_inputs(serving.graph, spec)
    (old,) = serving.graph.inputs
    name, rows = old.name, max(tensor_spec(old).shape[0], 1)
    images = [feeds[name][:rows] for feeds in serving.probes]
    serving.takes_pixels = prepend_preprocessing(serving.graph, spec.preprocess)
    if serving.takes_pixels:
        name, images = serving.graph.inputs[0].name, [as_pixels(one, spec.preprocess) for one in images]
    shape = images[0].shape
    serving.probes = [{name: image} for image in images]
    serving.graph.inputs[0].shape = list(shape)
    serving.profile = {name: ShapeRange(min=shape, opt=shape, max=shape)}


def _runs(serving: ServingGraph, options: EngineOptions | None) -> bool:
    """Return whether ONNX Runtime runs the graph.

    Also checks --shape, which TensorRT would reject much later.
    """
    if reason := serving.facts.why_not_runnable(serving.graph, serving.probes[0]):
        serving.notes.append(f"The graph is built as it is, and the engine is not compared: {reason}")
        return False
    for end in ("min", "max") if options and options.settings.shapes else ():
        shapes = {name: getattr(one, end) for name, one in serving.profile.items()}
        try:
            Runner(serving.graph)(noise_like(serving.probes[0], 0, shapes))
        except MachineError:
            serving.notes.append("--shape was not tried on the CPU: ONNX Runtime does not load here.")
            break
        except RunError as error:
            raise InputError(
                f"The model does not run at {', '.join(map(show_shape, shapes.values()))}. Change --shape: "
                f"most networks need sides that are multiples of 32.\n{str(error).splitlines()[0]}"
            ) from error
    return True


def _use_label_output(
    serving: ServingGraph, decoder: Semantic, size_hw: tuple[int, int], first: TensorSpec
) -> None:
    graph, feeds = serving.graph, serving.probes[0]
    is_label_map = first.dtype == "uint8" and first.scale is None
    if not is_label_map and append_argmax(graph, decoder, size_hw, feeds, serving.facts):
        name = graph.outputs[0].name
        graph.outputs[0].shape = list(serving.facts.specs(graph, [name], feeds)[name].shape)
        serving.outputs = [tensor_spec(graph.outputs[0])]


def _choose_batch(serving: ServingGraph, options: EngineOptions, memory_gib: int | None) -> None:
    settings, takes_images = options.settings, options.form == Form.IMAGES
    own = min((shapes.max[0] for shapes in options.profile.values() if shapes.max), default=1)
    is_free = all(tensor_spec(tensor).shape[:1] == (FREE,) for tensor in serving.graph.inputs)
    most = own if is_free else settings.max_batch or (max(own, IMAGE_MAX_BATCH) if takes_images else 1)
    if settings.dla_core is not None:
        return
    may_batch = serving.tail is None and serving.facts.batches is not False
    if takes_images and may_batch and memory_gib and not settings.max_batch:
        most = _limit_batch(serving, options, memory_gib, most)
    if most == 1:
        return
    first = serving.probes[0]
    freed = (
        None if serving.tail else with_free_batch(serving.graph, first, noise_like(first, 1), serving.facts)
    )
    if freed is None:
        if settings.max_batch:
            serving.notes.append("Requests cannot be batched: the model's rows are not independent.")
        return
    serving.graph, serving.batches = freed, True
    if not is_free:
        serving.outputs = [
            one.model_copy(update={"shape": (FREE, *one.shape[1:])}) for one in serving.outputs
        ]
        serving.profile = {
            name: ShapeRange(min=(1, *one.min[1:]), opt=(1, *one.opt[1:]), max=(most, *one.max[1:]))
            for name, one in serving.profile.items()
        }
        for samples in (serving.probes, serving.facts.outputs or []):
            samples[:] = [{name: array[:most] for name, array in one.items()} for one in samples]


def _limit_batch(serving: ServingGraph, options: EngineOptions, memory_gib: int, most: int) -> int:
    ((name, images),) = serving.probes[0].items()
    value_bytes = 4 if options.precision == Precision.FP32 else 2
    image_bytes = value_bytes * peak_elements(serving.graph, {name: images.shape}) // len(images)
    if (fitting := max(batch_that_fits(image_bytes, memory_gib, most), len(images))) < most:
        serving.notes.append(
            f"The batch size is limited to {fitting}: an image needs about {image_bytes >> 20} MiB, "
            f"and this device has {memory_gib} GiB. --max-batch overrides that."
        )
    return fitting
