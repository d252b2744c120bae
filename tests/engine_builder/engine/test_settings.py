"""The flags of `quantrt engine`: what is refused before a build, and what is kept after one."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

from engine_builder.engine.settings import parse_shapes, with_digests
from quantrt import InputError
from quantrt.runtime.tensorrt.machine import free_host_bytes
from quantrt.runtime.tensorrt.options import EngineOptions, EngineSettings
from tests.commands import quantrt
from tests.doubles.bundles import FLOAT_CONV, make_bundle
from tests.doubles.machines import pretend_gpu

FREE_SIDES = """g (float[N,16,H,W] x) => (float[N,64,A,B] y) { y = SpaceToDepth<blocksize=2>(x) }"""
PLUGIN = '#include <stdio.h>\n__attribute__((constructor)) void loaded(void) { fclose(fopen(MARK, "w")); }'


@pytest.mark.parametrize(
    ("shape", "settings", "words"),
    [
        ("x=1x16x8", {}, "does not fit the input"),
        ("x=1x3x8x8", {}, "does not fit the input"),
        ("x=2x16x8x8,1x16x8x8,4x16x8x8", {}, "must grow from MIN to OPT to MAX"),
        ("x=1x16x8x8,4x16x8x8", {}, "Cannot read --shape"),
        ("x=0x16x8x8", {}, "Cannot read --shape"),
        ("y=1x16x8x8", {}, "--shape names 'y'"),
        ("1x16x8x8,1x16x8x8,2x16x8x8", {"dla_core": 0}, "DLA takes fixed sizes"),
        ("1x16x8x8", {"calibrator": "entropy"}, "needs data"),
        ("1x16x8x8", {"calib": "data"}, "leave --calib unused"),
        ("1x16x8x8", {"implicit": True}, "scales are never invented"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_tensorrt(tmp_path, shape, settings, words):
    manifest = make_bundle(tmp_path / "b", FREE_SIDES, "fp16").manifest
    with pytest.raises(InputError, match=words):
        EngineOptions.of(manifest, EngineSettings(shapes=parse_shapes([shape], manifest), **settings))


def test_a_size_that_the_model_cannot_run_is_found_before_the_build(build_on, tmp_path):
    bundle = make_bundle(tmp_path / "b", FREE_SIDES, "fp16")
    shapes = parse_shapes(["x=1x16x2x2, 1X16x8x8, 2x16x9x9"], bundle.manifest)
    with pytest.raises(InputError, match=r"does not run at \[2, 16, 9, 9\]"):
        build_on("10.3", bundle, shapes=shapes)


def test_changed_calibration_data_changes_the_key(tmp_path):
    bundle, digests = make_bundle(tmp_path / "b"), set()
    for content in (b"one", b"two"):
        (tmp_path / "rows.npy").write_bytes(content)
        digests.add(
            with_digests(
                EngineSettings(implicit=True, calib=str(tmp_path / "rows.npy")), bundle
            ).ranges_sha256
        )
    assert len(digests) == 2


def test_settings_and_plugins_are_kept_until_they_are_forgotten(tmp_path):
    bundle, env = make_bundle(tmp_path / "b", FLOAT_CONV, "fp32").path, pretend_gpu(tmp_path, "10.3")
    plugin, mark = tmp_path / "libplugin.so", tmp_path / "loaded"
    command = ["cc", "-shared", "-fPIC", f'-DMARK="{mark}"', "-xc", "-", "-o", plugin]
    subprocess.run(command, input=PLUGIN.encode(), check=True)

    def engine(*flags):
        return json.loads(quantrt("engine", bundle, "--json", *flags, env=env).stdout)

    first = engine("--max-batch", 3, "--plugin", plugin)
    assert (first["profile"]["x"]["max"], mark.exists()) == ([3, 16, 8, 8], True)
    assert engine() == first | {"reused": True}
    assert engine("--defaults")["profile"]["x"]["max"] == [1, 16, 8, 8]
    assert not list(tmp_path.rglob("*.settings"))


def test_a_second_build_waits_for_the_first_and_takes_its_engine(tmp_path):
    bundle, env = make_bundle(tmp_path / "b", FLOAT_CONV, "fp32").path, pretend_gpu(tmp_path, "10.3")
    key = json.loads(quantrt("engine", bundle, "--engine-dir", tmp_path / "first", "--json", env=env).stdout)[
        "key"
    ]
    (folder := tmp_path / "shared").mkdir()
    with (folder / f"{key}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [sys.executable, "-m", "quantrt", "engine", bundle, "--engine-dir", folder]
        second = subprocess.Popen(command, env=os.environ | env, stdout=-1, stderr=-1, text=True)
        assert "Another process is building" in second.stderr.readline()
        for path in (tmp_path / "first").iterdir():
            path.rename(folder / path.name)
    assert second.communicate(timeout=120)[0].startswith("Reused")


def test_free_memory_is_within_a_container_s_limit(root):
    (root / "proc/meminfo").write_text("MemTotal: 8000 kB\nMemAvailable:    4000 kB\n")
    assert free_host_bytes() == 4000 * 1024
    (group := root / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in {"max": "1000", "current": "700", "stat": "anon 5\ninactive_file 200"}.items():
        (group / f"memory.{name}").write_text(text + "\n")
    assert free_host_bytes() == 500
