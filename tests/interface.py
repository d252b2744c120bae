"""Describes the public interface. `python -m tests.interface > FILE` records it at a release."""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import typer.main

PACKAGES = ("quantrt", "engine_builder", "service")
BUNDLE = Path(__file__).parent / "fixtures/format1/bundle"
_OPTIONAL = re.compile(r"torch|transformers|safetensors|cuda", re.IGNORECASE)


def import_if_installed(name):
    """Return the module, or None if it needs an extra or a GPU driver that is missing."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:
        if not _OPTIONAL.search(str(error)) or any(f"'{package}." in str(error) for package in PACKAGES):
            raise
        return None


def signature(function):
    """Return the parameters as in "a b=* c=": `=` marks an optional one, and `*` a keyword-only one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    return " ".join(
        each.name
        + "=" * (each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        + "*" * (each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD))
        for each in parameters
    )


def public_names(module):
    for name, value in vars(module).items():
        if name[0] == "_" or not callable(value) or getattr(value, "__module__", None) != module.__name__:
            continue
        yield name, signature(value)
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            if not re.match("_|model_", member) and (
                inspect.isroutine(method) or isinstance(method, property)
            ):
                yield f"{name}.{member}", signature(getattr(value, member))


def flags():
    from quantrt.cli.app import app

    pending, found = [("quantrt", typer.main.get_command(app))], []
    for path, command in pending:
        found += [f"{path} {flag}" for each in command.params for flag in each.opts + each.secondary_opts]
        pending += [(f"{path} {name}", child) for name, child in getattr(command, "commands", {}).items()]
    return sorted(found)


def routes():
    command = [sys.executable, "-m", "quantrt", "serve", BUNDLE, "--port", "0", "--backend", "onnxruntime"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[2] for line in server.stdout if line.startswith("Listening on "))
            with urlopen(f"{url}/openapi.json", timeout=60) as response:
                paths = json.load(response)["paths"]
        finally:
            server.terminate()
    return sorted(
        f"{method.upper()} {path} {name}".strip()
        for path, methods in paths.items()
        for method, entry in methods.items()
        for name in ["", *(each["name"] for each in entry.get("parameters", ()))]
    )


def record():
    names = [
        each.name
        for package in PACKAGES
        for each in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        if not each.name.endswith("__main__")
    ]
    modules = {name: import_if_installed(name) for name in (*PACKAGES, *names)}
    api = {name: dict(public_names(module)) if module else {} for name, module in modules.items()}
    return {"modules": api, "flags": flags(), "routes": routes()}


if __name__ == "__main__":
    print(json.dumps(record(), indent=0))
