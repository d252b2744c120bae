"""Parse the flags of `quantrt engine` into engine settings."""

import re
from collections.abc import Sequence
from pathlib import Path

from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, Bundle
from quantrt.bundle.manifest import Manifest
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.runtime.tensorrt.engines import digest_of
from quantrt.runtime.tensorrt.options import EngineSettings, ShapeRange

_SHAPE = r"[1-9]\d{0,8}(?:x[1-9]\d{0,8})*"


def parse_shapes(texts: Sequence[str], manifest: Manifest) -> dict[str, ShapeRange]:
    """Parse `NAME=SHAPE` or `NAME=MIN,OPT,MAX`. The name is optional for a model with one input."""
    ranges = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        sizes = sizes.lower().replace(" ", "")
        if not re.fullmatch(rf"{_SHAPE}(?:,{_SHAPE},{_SHAPE})?", sizes) or not (
            name or len(manifest.inputs) == 1
        ):
            raise InputError(
                f"Cannot read --shape '{text}'. Write NAME=SHAPE or NAME=MIN,OPT,MAX, "
                "as in images=1x3x320x320,1x3x640x640,4x3x960x960."
            )
        low, usual, high = ([tuple(map(int, one.split("x"))) for one in sizes.split(",")] * 3)[:3]
        ranges[name or manifest.inputs[0].name] = ShapeRange(min=low, opt=usual, max=high)
    return ranges


def with_digests(settings: EngineSettings, bundle: Bundle) -> EngineSettings:
    """Add the hashes of the files that the settings name, so that a changed file triggers a rebuild."""
    plugins = {str(Path(path).absolute()): _digest(Path(path), "plugin library") for path in settings.plugins}
    ranges = None
    if settings.quantization == "implicit":
        files = [bundle.path / name for name in (FLOAT_MODEL, CALIBRATION_CACHE)]
        if settings.calib:
            from engine_builder.data.samples import list_files

            files += list_files(Path(settings.calib))
        ranges = digest_of([sha256_of(file) for file in files if file.is_file()])
    return settings.model_copy(update={"plugins": plugins, "ranges_sha256": ranges})


def _digest(path: Path, what: str) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise InputError(f"Cannot read the {what} '{path}': {error.strerror}. Check the path.") from error
