"""Cache activation statistics on disk, keyed by the graph, the data and its pre-processing."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

import quantrt
from engine_builder.data.samples import Samples
from engine_builder.ir.export import graph_digest
from engine_builder.quantize.calibration.statistics import Statistics, TensorStatistics, collect_statistics
from quantrt.console import count, note, track
from quantrt.errors import InputError
from quantrt.files import cache_folder, write_whole
from quantrt.runtime.cpu import load_onnxruntime

MAX_ENTRIES = 64


def cached_statistics(graph: gs.Graph, channel_axes: Mapping[str, int], samples: Samples) -> Statistics:
    """Load the statistics from the user's cache folder, or collect and store them."""
    parts = [
        quantrt.__version__,
        load_onnxruntime().__version__,
        graph_digest(graph),
        samples.key,
        dict(channel_axes),
    ]
    path = cache_folder() / "statistics" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()}.npz"
    step = f"Calibrating {count(len(channel_axes), 'tensor')}"
    # A damaged entry is measured again, and a read-only home folder only costs time.
    with suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
        statistics = _read(path, list(channel_axes))
        note(f"{step}: reusing an earlier run's statistics.")
        return statistics
    statistics = collect_statistics(graph, channel_axes, track(samples, step, len(samples)))
    with suppress(OSError, InputError):
        _write(path, statistics)
        for stale in sorted(path.parent.glob("*.npz"), key=lambda entry: -entry.stat().st_mtime)[
            MAX_ENTRIES:
        ]:
            stale.unlink()
    return statistics


def _write(path: Path, statistics: Statistics) -> None:
    arrays: dict[str, Any] = {}
    for index, own in enumerate(statistics.values()):
        arrays[f"{index}/channels"] = np.vstack([own.channel_peaks, own.channel_sums])
        arrays[f"{index}/samples"] = own.samples
        arrays[f"{index}/counts"] = [np.r_[exponent, row] for exponent, row in own.counts_by_exponent.items()]
        arrays[f"{index}/peaks"] = [[bucket, *entry] for bucket, entry in own.peaks.items()]
    data = io.BytesIO()
    np.savez(data, **arrays)
    write_whole(path, data.getvalue())


def _read(path: Path, names: list[str]) -> Statistics:
    with path.open("rb") as file, np.load(file) as arrays:
        return {
            name: TensorStatistics(
                channel_peaks=arrays[f"{index}/channels"][0],
                channel_sums=arrays[f"{index}/channels"][1:],
                samples=int(arrays[f"{index}/samples"]),
                counts_by_exponent={int(row[0]): row[1:] for row in arrays[f"{index}/counts"]},
                peaks={int(row[0]): (int(row[1]), float(row[2])) for row in arrays[f"{index}/peaks"]},
            )
            for index, name in enumerate(names)
        }
