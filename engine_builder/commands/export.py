"""`quantrt export`."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from quantrt.cli.flags import JsonFlag
from quantrt.console import say, say_json, warn
from quantrt.errors import InputError

if TYPE_CHECKING:
    from engine_builder.export import Exported

_SOURCES = (
    "torchvision:NAME, timm:NAME, hf:OWNER/NAME, a Transformers folder, MODULE:CALLABLE, TorchScript or .pt2."
)


def export(
    source: Annotated[str, Argument(help=_SOURCES)],
    out: Annotated[Path, Option(help="Output ONNX file. The spec is written next to it.")],
    weights: Annotated[
        str | None, Option(help="Checkpoint file, or a torchvision weights name such as DEFAULT.")
    ] = None,
    size: Annotated[
        str | None,
        Option(metavar="HEIGHTxWIDTH", help="Input image size (default: the model's own)."),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="1x32", help="Full input shape. Repeat for each input.")
    ] = None,
    num_classes: Annotated[
        int | None, Option(min=1, help="Passed to torchvision's builder or to CALLABLE.")
    ] = None,
    preset: Annotated[str | None, Option(help="Spec preset for a custom model.")] = None,
    labels: Annotated[str | None, Option(help="Label file, or a built-in set such as coco80.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing, different spec.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a PyTorch or Hugging Face model to ONNX with its spec, and verify it against PyTorch."""
    from engine_builder.export import export_model

    sides = None if size is None else parse_shape(size, "--size", "480x640", most=2)
    exported = export_model(
        source,
        out,
        weights=weights,
        size_hw=(sides[0], sides[-1]) if sides else None,
        shapes=[parse_shape(text, "--shape", "1x3x224x224", most=8) for text in shape or ()],
        num_classes=num_classes,
        preset=preset,
        labels=labels,
        force=force,
    )
    for text in exported.notes:
        warn(text)
    if as_json:
        from pydantic import TypeAdapter

        say_json(TypeAdapter(type(exported)).dump_python(exported, mode="json"))
    else:
        say(_summary(exported))


def parse_shape(text: str, flag: str, example: str, most: int) -> tuple[int, ...]:
    """Parse a shape such as 1x3x224x224 with at most `most` dimensions."""
    parts = re.split(r"\s*[x,\u00d7]\s*|\s+", text.lower().strip("[]() "))
    if len(parts) > most or not all(re.fullmatch(r"[1-9][0-9]{0,4}", part) for part in parts):
        raise InputError(f"{flag} is '{text}'. Give whole numbers from 1 to 99999, as in {flag} {example}.")
    return tuple(map(int, parts))


def _summary(exported: "Exported") -> str:
    model, bundle = (shlex.quote(str(path)) for path in (exported.model, exported.model.with_suffix("")))
    data = "IMAGES" if exported.spec else "INPUTS.npz"
    return "\n".join(
        [
            f"Wrote {exported.model}" + (f" and {exported.spec}" if exported.spec else ", with no spec"),
            f"  inputs   {', '.join(map(str, exported.inputs))}",
            f"  outputs  {', '.join(map(str, exported.outputs))}",
            f"  checked  {exported.sqnr_db:g} dB against PyTorch "
            f"({'quantized' if exported.quantized else 'float'}, {exported.exporter} exporter)",
            f"Next: quantrt build {model} --calib {data} --out {bundle}",
        ]
    )
