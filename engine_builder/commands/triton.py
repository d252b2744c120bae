"""`quantrt triton`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import AllowFailedFlag, EngineDirFlag
from quantrt.console import say, say_json
from quantrt.options import Choice


class Format(Choice):
    ONNX = "onnx"
    PLAN = "plan"


def triton(
    bundle: Annotated[Path, Argument(help="Bundle folder written by 'quantrt build'.")],
    out: Annotated[Path, Option(help="Model repository. Other models in it are not changed.")],
    name: Annotated[str | None, Option(help="Model name (default: the bundle's name).")] = None,
    kind: Annotated[
        Format, Option("--format", help="plan builds an engine for this GPU and TensorRT version.")
    ] = Format.ONNX,
    max_batch: Annotated[
        int | None, Option(min=2, max=4096, help="Enable dynamic batching up to this batch size.")
    ] = None,
    engine_dir: EngineDirFlag = None,
    allow_failed: AllowFailedFlag = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Export a bundle as a Triton model repository."""
    from engine_builder.engine.triton.models import onnx_model, plan_model
    from engine_builder.engine.triton.repository import model_folder, write_model
    from quantrt.bundle import Bundle
    from quantrt.runtime.model import refuse_failed

    opened = Bundle.open(bundle)
    if not allow_failed:
        refuse_failed(opened)
    folder = model_folder(out, opened.name if name is None else name, opened)
    model = (
        onnx_model(opened, max_batch) if kind is Format.ONNX else plan_model(opened, max_batch, engine_dir)
    )
    write_model(folder, model, opened.manifest)
    if as_json:
        fields = {"name": folder.name, "path": str(folder), "backend": model.backend}
        say_json({**fields, "max_batch_size": model.max_batch, "notes": model.notes})
    else:
        say("\n".join([f"Wrote {folder}, for Triton's {model.backend} backend.", *model.notes]))
