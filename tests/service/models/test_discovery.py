from pathlib import Path

import pytest

from quantrt.errors import InputError
from service.models.discovery import find_bundles


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*folders, manifest='{"format": "quantrt-bundle"}'):
    for folder in map(Path, folders):
        folder.mkdir(parents=True)
        (folder / "manifest.json").write_text(manifest)
        (folder / "model.onnx").touch()


def found(*paths):
    newest = [versions[-1] for versions in find_bundles(list(map(Path, paths))).values()]
    return [(each.name, each.version, each.path.as_posix()) for each in newest]


def test_a_folder_gives_each_models_highest_version_and_skips_what_is_hidden_or_foreign(capsys):
    make("m/plain", "m/a/2", "m/a/10", "m/a/.11.partial", "m/b/v1.9", "m/b/v1.10", "m/.old")
    Path("m/a/12").mkdir()
    Path("m/images").mkdir()
    Path("m/README.md").touch()
    assert found("m") == [("a", "10", "m/a/10"), ("b", "v1.10", "m/b/v1.10"), ("plain", None, "m/plain")]
    assert "m/images" in capsys.readouterr().err


def test_one_model_keeps_its_name_however_it_is_pointed_at(monkeypatch):
    make("m/a/2", "m/a/10", "m/plain")
    assert found("m/a") == [("a", "10", "m/a/10")]
    assert found("m/a/2") == [("a", "2", "m/a/2")]
    assert found("m/plain", "m/a/../plain") == [("plain", None, "m/plain")]
    monkeypatch.chdir("m/plain")
    assert found(".") == [("plain", None, ".")]


def test_a_damaged_newest_version_is_not_passed_over():
    make("m/a/1")
    make("m/a/2", manifest="{")
    assert found("m") == [("a", "2", "m/a/2")]


def test_an_engine_from_another_tool_is_a_model_but_a_stray_one_hides_no_bundle():
    make("m/a")
    Path("m/b/3").mkdir(parents=True)
    Path("m/b/3/model.plan").touch()
    Path("m/stray.engine").touch()
    assert found("m") == [("a", None, "m/a"), ("b", "3", "m/b/3")]
    assert found("m/stray.engine") == [("stray", None, "m/stray.engine")]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["x/a", "y"], "'x/a' and 'y/a/1' would both be served as 'a'"),
        (["x", "missing"], "does not exist"),
        (["x/a/model.onnx"], "it is a file.*quantrt build"),
        (["empty"], "no bundle in 'empty'"),
        (["odd"], "Rename the folder"),
    ],
)
def test_refusals(paths, cause):
    make("x/a", "y/a/1", "odd/two\nlines")
    Path("empty").mkdir()
    with pytest.raises(InputError, match=cause):
        found(*paths)
