"""The cache key of a job's bundle. It depends on file contents, not on locations or timestamps."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import engine_builder
import quantrt
from engine_builder.ci.options import JobOptions
from engine_builder.data.samples import list_files
from engine_builder.pipeline.options import BuildOptions
from quantrt.bundle import ENGINES, Bundle
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.spec.file import given_spec

_PATHS = ("model", "out", "calib", "cache", "config")
# The protobuf encoding of the key that names the file of an external tensor.
_LOCATION_KEY = b"\x0a\x08location"
_OWN_SUFFIXES = (".py", ".toml", ".txt", ".css")
# They decide how an image is read and what the graph computes. Their distributions go by several names.
_LIBRARIES = ("numpy", "onnx", "opencv", "pillow", "polygraphy", "simplejpeg")


def bundle_key(options: JobOptions) -> str:
    """Hash everything that affects the bundle: its inputs, the target and the installed software."""
    if options.source.is_dir():
        inputs: object = [bundle_digests(Bundle.open(options.source).path), options.build.spec_check]
    else:
        inputs = _build_inputs(options.build)
    parts = [inputs, options.target, _software()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def bundle_digests(bundle: Path) -> dict[str, str]:
    """Hash each file of a bundle except its engines."""
    files = [file for file in sorted(bundle.rglob("*")) if file.is_file()]
    return _digests((file for file in files if not file.is_relative_to(bundle / ENGINES)), bundle)


def _build_inputs(build: BuildOptions) -> dict[str, object]:
    draft = given_spec(build.model, build.config, build.preset)
    return {
        "model": _model(build.model),
        # As parsed, so that a label file counts, and a comment or a line ending does not.
        "spec": draft and [draft.spec.model_dump_json(), draft.usual_labels, draft.usual_size_hw],
        "data": build.calib and _data(build.calib),
        "cache": build.cache and _content(build.cache),
        "flags": {name: value for name, value in asdict(build).items() if name not in _PATHS},
    }


def _model(path: Path) -> list[str]:
    """Hash the model and its external data. The file name is included because reports show it."""
    digests = [path.resolve().name, _content(path)]
    if _may_have_external_data(path):
        # Importing onnx can take a second, which a cache hit cannot spare.
        from engine_builder.ir.load import read_model

        graph, weights = read_model(path).graph, hashlib.sha256()
        for part in (*graph.initializer, *graph.node):
            weights.update(part.SerializeToString(deterministic=True))
        digests.append(weights.hexdigest())
    return digests


def _may_have_external_data(path: Path) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(_LOCATION_KEY) >= 0
    except (OSError, ValueError):  # Missing or empty: reading it as a model gives the right error.
        return True


def _data(path: Path) -> list[tuple[str, str]]:
    """Hash the data files in order, which decides the held-out split.

    Names inside a folder are included, since they distinguish masks from images.
    """
    in_folder = path.is_dir()
    return [
        (file.relative_to(path).as_posix() if in_folder else file.suffix, _content(file))
        for file in list_files(path)
    ]


def _content(file: Path) -> str:
    if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113
        raise InputError(f"'{file}' is not a regular file, so changes cannot be detected. Pass a file.")
    try:
        return sha256_of(file)
    except OSError:
        return "unreadable"  # The build skips or refuses it, by name.


def _software() -> list[object]:
    """Hash quantrt's own files, since two commits can share a version, and list library versions."""
    packages = [Path(package.__file__ or "").parent for package in (quantrt, engine_builder)]
    own = [
        _digests((file for file in sorted(folder.rglob("*")) if file.suffix in _OWN_SUFFIXES), folder)
        for folder in packages
    ]
    installed = {
        (fields["Name"], fields["Version"]) for fields in (d.metadata for d in metadata.distributions())
    }
    return [own, sorted(pair for pair in installed if str(pair[0]).lower().startswith(_LIBRARIES))]


def _digests(files: Iterable[Path], root: Path) -> dict[str, str]:
    return {file.relative_to(root).as_posix(): sha256_of(file) for file in files}
