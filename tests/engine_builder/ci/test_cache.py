"""The job's cache follows content, and never improves a verdict."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import quantrt
from engine_builder.ci.store import MAX_ENTRIES
from tests.engine_builder.ci.jobs import DATA, MODEL, ROOT, TOO_STRICT, ci, statuses

pytestmark = pytest.mark.usefixtures("project")


def rewrite(path, change):
    Path(path).write_bytes(change(Path(path).read_bytes()))


def test_another_checkout_of_the_same_content_is_a_hit_that_builds_nothing(project, monkeypatch):
    first = ci(MODEL, *DATA)
    monkeypatch.chdir(shutil.copytree(project, project.with_name("again"), copy_function=shutil.copyfile))
    shutil.rmtree("quantrt-ci")
    for text in ("my spec.toml", "labels.txt"):
        rewrite(text, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    monkeypatch.setattr("engine_builder.pipeline.build.build_bundle", None)
    second = ci(MODEL, *DATA)

    assert (first["cache_hit"], second["cache_hit"], statuses(second)) == (False, True, statuses(first))
    for file in (project / "quantrt-ci/bundle").iterdir():
        assert Path("quantrt-ci/bundle", file.name).read_bytes() == file.read_bytes()


def test_a_hit_does_not_import_onnx_which_can_take_a_second():
    ci(MODEL, *DATA)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "quantrt",
        "ci",
        MODEL,
        *DATA,
        "--cache-dir",
        "cache",
    ]
    done = subprocess.run([*command, "--engine", "none"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert "From the cache" in done.stdout and "numpy" in imported and "onnx" not in imported


def test_any_change_of_content_flags_or_quantrt_is_a_miss(monkeypatch, tmp_path):
    onnx.save(onnx.load(MODEL), MODEL, save_as_external_data=True, location="weights")
    package = shutil.copytree(ROOT / "quantrt/spec/presets", tmp_path / "package")
    monkeypatch.setattr(quantrt, "__file__", str(package / "__init__.py"))
    changes = [
        lambda: None,
        lambda: rewrite("weights", lambda data: bytes(4) + data[4:]),
        lambda: Path("my pictures/31.png").unlink(),
        lambda: rewrite("my pictures/00.png", lambda data: data + b"\0"),
        lambda: rewrite("labels.txt", bytes.upper),
        lambda: rewrite("my spec.toml", lambda data: data + b"[preprocess]\nstd = 60\n"),
        lambda: (package / "__init__.py").write_text('__version__ = "next"'),
    ]
    for change in changes:
        change()
        assert not ci(MODEL, *DATA, "--allow-unverified")["cache_hit"]
    assert ci(MODEL, *DATA, "--allow-unverified")["cache_hit"]
    for flags in (["--min-sqnr", 3], ["--target", "trt10"]):
        assert not ci(MODEL, *DATA, "--allow-unverified", *flags)["cache_hit"]
    assert len(list(Path("cache").iterdir())) == MAX_ENTRIES


def test_a_cached_failure_fails_again_even_if_its_verdict_is_edited():
    failing = (MODEL, *DATA, "--threshold", TOO_STRICT)

    assert [ci(*failing, status=1)["cache_hit"] for _ in range(2)] == [False, True]
    (manifest,) = Path("cache").glob("*/bundle/manifest.json")
    rewrite(manifest, lambda data: data.replace(b'"verdict": "fail"', b'"verdict": "pass"'))
    assert not ci(*failing, status=1)["cache_hit"]


@pytest.mark.parametrize("lost", ["record.json", "bundle/probe.npz"])
def test_a_damaged_entry_is_built_again(lost):
    ci(MODEL, *DATA)
    next(Path("cache").glob(f"*/{lost}")).unlink()

    assert [ci(MODEL, *DATA)["cache_hit"] for _ in range(2)] == [False, True]
