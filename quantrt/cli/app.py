"""Register the commands. Running one imports only its own package."""

from collections.abc import Iterable
from typing import Annotated

import typer

from quantrt import __version__, _import_own
from quantrt.console import say

# Name -> a function, or a Typer group.
COMMANDS = {
    "demo": "quantrt.cli.demo.command:demo",
    "export": "engine_builder.commands.export:export",
    "inspect": "engine_builder.commands.inspect:inspect",
    "build": "engine_builder.commands.build:build",
    "engine": "engine_builder.commands.engine:engine",
    "tune": "engine_builder.commands.tune:tune",
    "predict": "quantrt.cli.predict:predict",
    "serve": "service.command:serve",
    "bench": "quantrt.cli.bench.command:bench",
    "ci": "engine_builder.commands.ci:ci",
    "triton": "engine_builder.commands.triton:triton",
    "doctor": "quantrt.cli.doctor.command:doctor",
    "eval": "engine_builder.commands.eval:evaluate",
    "cache": "engine_builder.commands.cache:cache",
}


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Convert an ONNX vision model to an INT8 TensorRT engine, and serve it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in names:
        module, _, member = COMMANDS[name].partition(":")
        command = getattr(_import_own(module), member)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def __getattr__(name: str) -> typer.Typer:
    """Create `app` lazily, since it imports every command."""
    if name != "app":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return globals().setdefault(name, make_app())  # type: ignore[no-any-return]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"quantrt {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass
