"""Programs written against a release keep working. tests/quantrt/bundle covers its stored bundles."""

import functools
import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from quantrt._moved import MOVED
from tests import interface

RELEASES = {path.stem: path for path in (Path(__file__).parent / "fixtures" / "releases").glob("*.json")}


@pytest.fixture(params=sorted(RELEASES))
def release(request):
    return json.loads(RELEASES[request.param].read_text())


def accepts(old, new):
    """Whether every call that suited the parameters `old` suits `new`."""
    old, new = ({word.rstrip("=*"): word for word in text.split()} for text in (old, new))
    old_order, new_order = ([name for name, word in side.items() if "*" not in word] for side in (old, new))
    required = {name for name, word in new.items() if "=" not in word}
    return (
        old.keys() <= new.keys()
        and new_order[: len(old_order)] == old_order
        and required <= {name for name, word in old.items() if "=" not in word}
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b= c=*", True),
        ("a= b=", True),
        ("a b", False),
        ("b= a", False),
        ("a b=*", False),
        ("a b= c*", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, accepted):
    assert accepts("a b=", new) == accepted


def test_every_released_import_and_signature_works(release):
    broken = []
    for name, members in release["modules"].items():
        module = interface.import_if_installed(name)
        for member, old in members.items() if module else ():
            value = functools.reduce(
                lambda owner, part: getattr(owner, part, None), member.split("."), module
            )
            if value is None or not accepts(old, interface.signature(value)):
                broken.append(f"{name}.{member}({old})")
    assert broken == []


def test_every_released_flag_and_route_exists(release):
    assert set(release["flags"]) - set(interface.flags()) == set()
    assert set(release["routes"]) - set(interface.routes()) == set()


def test_every_entry_of_the_table_leads_somewhere():
    for new in MOVED.values():
        name, _, member = new.partition(":")
        module = interface.import_if_installed(name)
        assert name not in MOVED, f"{new} has moved again"
        assert not (module and member) or member in vars(module), new


def test_an_old_name_is_the_new_object():
    old = importlib.import_module("quantrt.manifest")
    assert old.Manifest is importlib.import_module("quantrt.bundle.manifest").Manifest
    assert pickle.loads(b"cquantrt.manifest\nManifest\n.") is old.Manifest
    with pytest.raises(ImportError):
        importlib.import_module("engine_builder.graph.absent")


@pytest.mark.parametrize(
    "program",
    [
        "import engine_builder.graph.load; engine_builder.graph.load.load_graph",
        "from engine_builder.graph import edit; edit.tidy",
        "from engine_builder.normalize import normalize, Normalized",
        "from service.served import ServedModel",
        "from quantrt.spec_file import *; read_spec",
    ],
)
def test_an_old_import_works_as_the_first_line_of_a_program(program):
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_no_package_has_more_than_14_modules_and_subpackages():
    root = Path(__file__).parents[1]
    for package in (
        path.parent for name in interface.PACKAGES for path in (root / name).rglob("__init__.py")
    ):
        members = {*package.glob("*.py"), *package.glob("*/__init__.py")} - {package / "__init__.py"}
        assert len(members) <= 14, package
