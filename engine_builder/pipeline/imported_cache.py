"""Import a calibration cache as a float model's ranges, so that it can be quantized without data."""

import re
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import all_nodes
from engine_builder.ir.float_model import FloatModel, Grid
from engine_builder.ir.operators import LAYERS
from engine_builder.pipeline.options import BuildOptions
from engine_builder.quantize.caches.formats import read_cache
from engine_builder.quantize.caches.scales import follow_scales
from engine_builder.quantize.placement import place
from engine_builder.quantize.plan import edge_tensors
from quantrt.bundle import FLOAT_MODEL, Bundle, is_bundle
from quantrt.bundle.manifest import ImportedCache
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import Precision

# TensorRT also lists the tensors of layers that its parser adds.
_PARSER_TENSORS = ("(Unnamed Layer", "ONNXTRT_")
# Paddle2ONNX also lists the copies of a tensor behind the Q/DQ pairs that it removed.
_PADDLE_COPY = re.compile(r"\.quantized(\.dequantized)?(\.\d+)*$")


@dataclass(frozen=True)
class CacheFile:
    path: Path
    scales: dict[str, float]


def open_cache(options: BuildOptions, source: gs.Graph) -> CacheFile | None:
    """Read `--cache`, if given. Rejects a quantized model, and a cache made for another model."""
    if (path := options.cache) is None:
        return None
    if options.precision != Precision.INT8 or options.keep_placement:
        flag = "--keep-placement" if options.keep_placement else f"--precision {options.precision}"
        raise InputError(f"With {flag}, the scales of --cache would go unused. Remove one of the two flags.")
    if any("quant" in node.op.lower() or node.op.startswith("QLinear") for node in all_nodes(source)):
        raise InputError(
            "This model is already quantized, and its own scales would override the cache's. "
            "Leave out --cache, or pass the float model that the cache was made for."
        )
    names = set(source.tensors())
    scales = _under_own_names(read_cache(path).scales, names)
    _check_not_rescaled(path if path.is_dir() else path.parent, options.model)
    listed = [name for name in scales if not name.startswith(_PARSER_TENSORS)]
    unknown = [name for name in listed if name not in names]
    if 2 * len(unknown) >= len(listed):
        example = f", such as '{unknown[0]}'" if unknown else ""
        raise InputError(
            f"'{path}' is another model's cache: this one lacks {len(unknown)} of its "
            f"{count(len(listed), 'tensor')}{example}. Pass the ONNX file that it came from, or --calib."
        )
    return CacheFile(path, scales)


def _under_own_names(scales: dict[str, float], names: set[str]) -> dict[str, float]:
    """Give Paddle's copies the names of their tensors. A tensor's own entry takes precedence."""
    renamed = {name if name in names else _PADDLE_COPY.sub("", name): scale for name, scale in scales.items()}
    return {name: scales.get(name, scale) for name, scale in renamed.items()}


def _check_not_rescaled(folder: Path, model: Path) -> None:
    """Reject an equalized bundle's cache for any other model: names match, but ranges do not."""
    changes = Bundle.open(folder).manifest.changes if is_bundle(folder) else []
    own = folder / FLOAT_MODEL
    if any(change.name == "equalize_channels" for change in changes) and sha256_of(model) != sha256_of(own):
        raise InputError(
            f"That bundle's channels were rescaled, so its cache fits only '{own}'. Build from that."
        )


def import_ranges(model: FloatModel, cache: CacheFile, *, can_measure: bool) -> ImportedCache:
    """Assign the cache's ranges to the edges it covers. Mutates `model`.

    Unless `can_measure`, the cache must cover every layer input.
    """
    scales, tensors = follow_scales(model.graph, cache.scales), edge_tensors(model.graph)
    for edge, tensor in tensors.items():
        if isinstance(tensor, gs.Variable) and (scale := scales.get(tensor.name)):
            # Marked inherited: the source had no Q/DQ pair here, so none can be reported as dropped.
            model.grids[edge] = Grid(-127 * scale, 127 * scale, scale, tensor.name, inherited=True)
    placement = place(model, can_measure=True)
    layers = {node.name for node in model.graph.nodes if node.op in LAYERS}
    wanted = dict.fromkeys(tensors[edge].name for edge in placement.activations if edge.node in layers)
    missing = [name for name in wanted if name not in scales]
    if missing and not can_measure:
        raise InputError(
            f"'{cache.path}' covers {len(wanted) - len(missing)} of the {len(wanted)} tensors that layers "
            f"read, and has no scale for '{missing[0]}'.\n"
            "Add --calib with typical inputs to measure the rest, or pass a cache made from this file."
        )
    return ImportedCache(
        path=str(cache.path), tensors=len(cache.scales), layer_inputs=len(wanted), missing=missing
    )
