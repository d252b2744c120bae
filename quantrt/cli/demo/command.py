"""`quantrt demo`."""

from pathlib import Path
from typing import Annotated

import typer

from quantrt.cli.flags import BackendFlag
from quantrt.options import BackendChoice


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Keep the server running until Ctrl-C.")] = False,
    out: Annotated[Path, typer.Option(help="Output folder for bundles and images.")] = Path("quantrt-demo"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="Server port; 0 picks a free one.")] = 0,
    backend: BackendFlag = BackendChoice.AUTO,
) -> None:
    """Build two sample models, serve them, and send each an image. Needs no network."""
    from quantrt.cli.demo.tour import run_tour

    run_tour(out, port, backend, keep=keep)
