"""Build, run and verify the two sample models through the CLI."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quantrt import demo
from quantrt.cli.doctor.findings import DoctorReport
from quantrt.console import working
from quantrt.demo.scenes import make_scene
from quantrt.errors import MachineError
from quantrt.runtime.children import run_module
from quantrt.runtime.tensorrt.engines import EngineRecord
from quantrt.runtime.tensorrt.machine import find_hardware, is_installed

_SAMPLES = Path(demo.__file__).parent / "samples"
_SCENES, _TIMEOUT_S = 32, 30 * 60


def self_test(report: DoctorReport) -> None:
    with tempfile.TemporaryDirectory(prefix="quantrt-self-test-") as name:
        folder, rng = Path(name), np.random.default_rng(0)
        (folder / "scenes").mkdir()
        for index in range(_SCENES):
            Image.fromarray(make_scene(rng).rgb).save(folder / "scenes" / f"{index:02}.png")
        for sample in ("detector", "segmenter"):
            try:
                with working(f"Testing the sample {sample}"):
                    _test(report, sample, folder)
            except MachineError as error:
                report.fault(
                    f"The self-test failed on the sample {sample}: {error}",
                    "Fix the faults above. If there are none, paste this report into a bug report.",
                )


def _test(report: DoctorReport, sample: str, folder: Path) -> None:
    bundle, engines = folder / sample, f"--engine-dir={folder / 'engines'}"
    source = [
        _SAMPLES / f"{sample}.onnx",
        f"--config={_SAMPLES / sample}.toml",
        f"--calib={folder / 'scenes'}",
    ]
    _quantrt("build", *source, f"--out={bundle}", "--engine=none")
    if find_hardware() is not None or is_installed("rtx"):
        record = EngineRecord.model_validate(_quantrt("engine", bundle, engines))
        found = record.comparison
        compared = f"{found.sqnr_db:.0f} dB from ONNX Runtime" if found else "not run, for lack of a GPU"
        kernels = f"{record.int8_kernels} of {record.kernels} kernels in INT8"
        report.facts[f"Sample {sample}"] = f"{record} built it, {kernels}; {compared}"
    timed = _quantrt(
        "bench", bundle, engines, f"--image={folder / 'scenes' / '00.png'}", "--runs=20", "--no-compare"
    )
    first = timed["results"][0]
    ran = f"{first['stages']['inference']['p50_ms']:.2f} ms on {first['backend']}"
    report.facts[f"Sample {sample}, run"] = ran


def _quantrt(*arguments: object) -> dict[str, Any]:
    done = run_module("quantrt", [*map(str, arguments), "--json"], timeout_s=_TIMEOUT_S)
    if done.status != 0:
        reason = done.error
        raise MachineError(reason or f"'quantrt {arguments[0]}' {done.ending}.")
    return dict(json.loads(done.stdout))
