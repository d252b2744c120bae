"""The `export` extra for tests. Without it they skip, except in CI."""

import importlib
import importlib.util
import os

import pytest

# PyTorch warns of the deprecation of each of its quantizers, on every call.
quiet = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning", "ignore::FutureWarning")


def needs(name):
    if importlib.util.find_spec(name) is None and os.environ.get("CI") != "true":
        pytest.skip(f"needs {name}: pip install '.[export]' torchao", allow_module_level=True)
    return importlib.import_module(name)
