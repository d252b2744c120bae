"""Build, verify, tune and serve the two sample models through the CLI."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quantrt import demo
from quantrt.cli.doctor import batching
from quantrt.cli.doctor.findings import DoctorReport
from quantrt.cli.doctor.serving import serve_under_load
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
        working_samples = []
        for sample in ("detector", "segmenter"):
            with _step(report, f"the sample {sample}"):
                _test(report, sample, folder)
                working_samples.append(folder / sample)
        if working_samples and find_hardware() is not None:
            with _step(report, "'quantrt tune'"):
                _tune(report, working_samples[0], folder)
        if working_samples:
            with _step(report, "the server under load"):
                images = [path.read_bytes() for path in sorted((folder / "scenes").iterdir())]
                for sample, line in serve_under_load(working_samples, folder / "engines", images).items():
                    report.facts[f"Sample {sample}, served"] = line


@contextmanager
def _step(report: DoctorReport, subject: str) -> Iterator[None]:
    try:
        with working(f"Testing {subject}"):
            yield
    except MachineError as error:
        report.fault(
            f"The self-test failed on {subject}: {error}",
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
    batch = _run(batching.__name__, [str(bundle), str(folder / "engines")], "The batch")
    report.facts[f"Sample {sample}, batch"] = batch.strip()


def _tune(report: DoctorReport, bundle: Path, folder: Path) -> None:
    tuning = _quantrt(
        "tune", bundle, f"--engine-dir={folder / 'engines'}", f"--data={folder / 'scenes'}", "--runs=20"
    )
    for trial in tuning["candidates"]:
        timed = f", {trial['p50_ms']:.2f} ms for {tuning['batch']}" if trial["p50_ms"] else ""
        chosen = ", chosen" if trial["name"] == tuning["winner"] else ""
        detail = f" ({trial['detail'].splitlines()[0]})" if trial["detail"] else ""
        report.facts[f"Tune {bundle.name}, {trial['name']}"] = trial["status"] + timed + chosen + detail


def _quantrt(*arguments: object) -> dict[str, Any]:
    return dict(json.loads(_run("quantrt", [*map(str, arguments), "--json"], f"'quantrt {arguments[0]}'")))


def _run(module: str, arguments: list[str], title: str) -> str:
    done = run_module(module, arguments, timeout_s=_TIMEOUT_S)
    if done.status != 0:
        raise MachineError(done.error or f"{title} {done.ending}.")
    return done.stdout
