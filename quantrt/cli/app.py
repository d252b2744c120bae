"""Mounts every command."""

from typing import Annotated

import typer

from engine_builder.commands.build import build
from engine_builder.commands.cache import cache
from engine_builder.commands.ci import ci
from engine_builder.commands.engine import engine
from engine_builder.commands.eval import evaluate
from engine_builder.commands.export import export
from engine_builder.commands.inspect import inspect
from engine_builder.commands.triton import triton
from quantrt import __version__
from quantrt.cli.bench.command import bench
from quantrt.cli.demo.command import demo
from quantrt.cli.doctor.command import doctor
from quantrt.cli.predict import predict
from quantrt.console import say
from service.command import serve

app = typer.Typer(
    help="From an ONNX vision model to a served INT8 TensorRT engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, export, inspect, build, engine, predict, serve, bench, ci, triton, doctor):
    app.command()(command)
app.command("eval")(evaluate)
app.add_typer(cache, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"quantrt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass
