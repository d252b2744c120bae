"""Running `quantrt ci` on the `project` fixture, and reading what it leaves."""

import json
import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

from typer.testing import CliRunner

from quantrt.cli.app import app
from tests.doubles.machines import require

ROOT = Path(__file__).parents[3]
MODEL = "my model.onnx"
DATA = ("--config", "my spec.toml", "--calib", "my pictures", "--effort", "fast")
TOO_STRICT = "top_score_error=0"


def ci(*arguments, status=0):
    """In this process, which spares each case a second of imports."""
    done = CliRunner().invoke(
        app,
        ["ci", "--engine", "none", "--cache-dir", "cache", "--json", *map(str, arguments)],
        catch_exceptions=False,
    )
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def detail(result, name):
    return next(check["detail"] for check in result["checks"] if check["name"] == name)


def junit_cases(path):
    """name -> the tag that tells its outcome."""
    return {case.get("name"): case[0].tag for case in ElementTree.parse(path).iter("testcase")}


def tool(name):
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    require(found, f"needs {name}: run .ci/install")
    return found
