"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from quantrt.options import BackendChoice, Switch

BackendFlag = Annotated[
    BackendChoice,
    typer.Option(
        help="auto uses TensorRT if there is an NVIDIA GPU, otherwise the CPU.", envvar="QUANTRT_BACKEND"
    ),
]
ThreadsFlag = Annotated[
    int | None, typer.Option(min=1, max=1024, help="ONNX Runtime threads (default: one per core).")
]
EngineDirFlag = Annotated[
    Path | None,
    typer.Option(
        help="Folder for built engines (default: the user's cache folder).",
        envvar="QUANTRT_ENGINE_DIR",
    ),
]
AllowFailedFlag = Annotated[
    bool, typer.Option("--allow-failed", help="Use a bundle that failed its accuracy gate.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MarkdownFlag = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as Markdown.")]
ThresholdFlag = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Override an accuracy gate threshold.")
]
SpecCheckFlag = Annotated[
    Switch,
    typer.Option(help="Refuse a spec whose results cannot be right. Off leaves the verdict unverified."),
]
MinSqnrFlag = Annotated[
    float | None, typer.Option(metavar="DB", help="Minimum output signal-to-noise ratio (SQNR).")
]
