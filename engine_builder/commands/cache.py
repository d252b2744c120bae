"""`quantrt cache`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from quantrt.cli.flags import JsonFlag
from quantrt.console import count, say, say_json, warn
from quantrt.errors import InputError
from quantrt.options import Calibrator, Choice

if TYPE_CHECKING:
    from engine_builder.quantize.caches.formats import Cache

cache = Typer(
    help="Read, compare and convert calibration caches.", no_args_is_help=True, rich_markup_mode=None
)

CacheArgument = Annotated[Path, Argument(help="A TensorRT or ONNX Runtime cache, or a bundle.")]
_ALGORITHMS = {Calibrator.ENTROPY: "EntropyCalibration2", Calibrator.MINMAX: "MinMaxCalibration"}


class CacheFormat(Choice):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


@cache.command()
def show(file: CacheArgument, as_json: JsonFlag = False) -> None:
    """List each tensor's scale and range."""
    table = _read(file)
    if as_json:
        tensors = {name: {"scale": scale, "range": 127 * scale} for name, scale in table.scales.items()}
        say_json(
            {"format": table.format, "header": table.header, "tensors": tensors, "unusable": table.unusable}
        )
        return
    say(f"{table.header or 'ONNX Runtime cache'}: {count(len(table.scales), 'tensor')}")
    say(f"{'scale':>12}{'range (+/-)':>14}  tensor")
    for name, scale in table.scales.items():
        say(f"{scale:>12.6g}{127 * scale:>14.6g}  {name}")


@cache.command()
def diff(first: CacheArgument, second: CacheArgument, as_json: JsonFlag = False) -> None:
    """List the scales that differ, largest change first, and the tensors found in only one cache."""
    old, new = _read(first).scales, _read(second).scales
    ratios = {name: new[name] / old[name] for name in old if name in new and new[name] != old[name]}
    changed = sorted(ratios, key=lambda name: min(ratios[name], 1 / ratios[name]))
    only = {
        "first": [name for name in old if name not in new],
        "second": [name for name in new if name not in old],
    }
    equal = len(old) - len(changed) - len(only["first"])
    if as_json:
        scales = {name: {"first": old[name], "second": new[name], "ratio": ratios[name]} for name in changed}
        say_json(
            {"equal": equal, "changed": scales, "only_first": only["first"], "only_second": only["second"]}
        )
        return
    for name in changed:
        say(f"{old[name]:>12.6g} -> {new[name]:<12.6g} x{ratios[name]:<8.4g} {name}")
    for side, names in only.items():
        for name in names:
            say(f"only in the {side}: {name}")
    say(f"{equal} equal, {len(changed)} changed, {sum(map(len, only.values()))} in only one of the two")


@cache.command()
def convert(
    file: CacheArgument,
    out: Annotated[Path, Option(help="The cache to write.")],
    to: Annotated[CacheFormat, Option(help="Output format.")] = CacheFormat.TENSORRT,
    tensorrt: Annotated[
        str | None, Option(metavar="VERSION", help="TensorRT version that will read the cache, e.g. 8.5.2.")
    ] = None,
    calibrator: Annotated[
        Calibrator, Option(help="Calibrator that will read the cache. trtexec and DLA use entropy.")
    ] = Calibrator.ENTROPY,
) -> None:
    """Convert a cache to another format or TensorRT version."""
    from engine_builder.quantize.caches.formats import format_onnxruntime, format_tensorrt, header_for
    from quantrt.files import write_whole

    table = _read(file)
    if (to == CacheFormat.TENSORRT) != bool(tensorrt):
        raise InputError(
            "TensorRT refuses a cache that does not name its own version. Pass either --tensorrt VERSION, "
            "as in 8.5.2, or --to onnxruntime."
        )
    if tensorrt:
        text = format_tensorrt(table.scales, header_for(tensorrt, _ALGORITHMS[calibrator]))
    else:
        text = format_onnxruntime(table.scales)
    write_whole(out, text.encode())
    say(f"Wrote {count(len(table.scales), 'tensor')} to {out}")


def _read(path: Path) -> "Cache":
    from engine_builder.quantize.caches.formats import read_cache

    table = read_cache(path)
    if table.unusable:
        warn(
            f"'{path}' has no positive, finite scale for {count(len(table.unusable), 'tensor')}, "
            f"first '{table.unusable[0]}'. They are left out."
        )
    return table
