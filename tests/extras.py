"""Tests of an optional extra skip without it, except in CI."""

import importlib
import os
import shutil

import pytest


def needs_module(name):
    return importlib.import_module(name) if os.environ.get("CI") == "true" else pytest.importorskip(name)


def needs_program(name):
    if not (program := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}")
    return program
