"""Compare `quantrt inspect --target rtx` with real builds by TensorRT-RTX. Needs no GPU.

    python benchmarks/inspect_agreement.py FOLDER... [--cache FOLDER]

Every `.onnx` file under the folders is built in a child process; of a bundle, only `model.onnx`.
Exits with 1 if a verdict is contradicted.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from engine_builder.checks.findings import Verdict
from engine_builder.checks.targets import Target
from engine_builder.engine.builder.kernels import is_weighted, layers_by_rtx_log
from engine_builder.inspection.report import Report, inspect_model
from quantrt.bundle import FLOAT_MODEL
from quantrt.files import sha256_of

_TIMEOUT_S = 900
_CHILD = Path(__file__).with_name("inspect_agreement_child.py")


class Built(NamedTuple):
    built: bool
    int8_kernels: int
    float_kernels: int
    # It warned that it reads uint8 as int8, so its INT8 kernels compute something else.
    relabelled: bool
    error: str


def build_with_rtx(path: Path, cache: Path | None = None) -> Built:
    kept = cache / f"{sha256_of(path)}.json" if cache else None
    if kept and kept.is_file():
        return Built(*json.loads(kept.read_text()))
    command = [sys.executable, str(_CHILD), str(path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    kernels = [layer.precision == "int8" for layer in layers_by_rtx_log(done.stdout) if is_weighted(layer)]
    error = f"signal {-done.returncode}" if done.returncode < 0 else " ".join(done.stderr.split())[:200]
    relabelled = "Defaulting to INT8" in done.stdout
    result = Built(done.returncode == 0, kernels.count(True), kernels.count(False), relabelled, error)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result))
    return result


def contradiction(report: Report, rtx: Built) -> str | None:
    """Detect a verdict that the build contradicts: a false pass or a false alarm."""
    if report.verdict == Verdict.OK:
        if not rtx.built or rtx.relabelled:
            return f"called ok, but RTX {'relabels uint8' if rtx.built else f'fails: {rtx.error}'}"
        unannounced = rtx.float_kernels > len(report.coverage.float_layers)
        if report.dialects != ["float"] and unannounced and rtx.int8_kernels < report.coverage.int8_layers:
            return f"called ok, but RTX has {rtx.float_kernels} float kernels"
    elif rtx.built and rtx.int8_kernels and not rtx.float_kernels and not rtx.relabelled:
        return "called blocked, but RTX runs it in INT8" if report.verdict == Verdict.BLOCKED else None
    return None


def imprecision(report: Report, rtx: Built) -> str | None:
    """Detect a difference from the build that does not change the advice."""
    if (report.verdict == Verdict.BLOCKED) == rtx.built:
        return f"called {report.verdict}, and RTX {'builds it' if rtx.built else f'fails: {rtx.error}'}"
    if rtx.built and rtx.int8_kernels != report.coverage.int8_layers:
        return f"{report.coverage.int8_layers} INT8 layers foretold, {rtx.int8_kernels} INT8 kernels built"
    return None


def compare_folder(folder: Path, cache: Path | None) -> Counter[str]:
    totals = Counter[str]()
    for path in sorted(file for file in folder.rglob("*.onnx") if file.name != FLOAT_MODEL):
        report, rtx = inspect_model(path, Target.RTX, preview=False), build_with_rtx(path, cache)
        grave, slight = contradiction(report, rtx), imprecision(report, rtx)
        totals.update(
            ["files", str(report.verdict), "contradicted" if grave else "imprecise" if slight else "exact"]
        )
        if grave or slight:
            print(f"{'CONTRADICTED' if grave else 'imprecise'} {path}: {grave or slight}", flush=True)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--cache", type=Path, help="keep RTX's results here, by each file's hash")
    arguments = parser.parse_args()
    contradicted = 0
    for folder in arguments.folders:
        totals = compare_folder(folder, arguments.cache)
        if not totals:
            parser.error(f"'{folder}' holds no .onnx files")
        columns = ("files", "exact", "imprecise", "contradicted", *map(str, Verdict))
        print(f"{folder}: {', '.join(f'{totals[column]} {column}' for column in columns)}", flush=True)
        contradicted += totals["contradicted"]
    sys.exit(1 if contradicted else 0)


if __name__ == "__main__":
    main()
