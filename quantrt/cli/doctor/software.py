"""Check the GPU, its driver, TensorRT and the CUDA binding."""

import importlib.metadata
import platform

from quantrt import __version__
from quantrt.cli.doctor.containers import check_containers
from quantrt.cli.doctor.findings import DoctorReport
from quantrt.cli.doctor.jetson import check_jetson
from quantrt.errors import MachineError
from quantrt.runtime import cores
from quantrt.runtime.tensorrt.cuda import find_binding
from quantrt.runtime.tensorrt.engines import MODULES, TITLES, Flavour
from quantrt.runtime.tensorrt.machine import (
    Hardware,
    ask,
    find_hardware,
    free_host_bytes,
    is_installed,
    unsupported_gpu,
)

_LOW_MEMORY_BYTES = 2 << 30


def examine() -> DoctorReport:
    report, hardware = DoctorReport(), find_hardware()
    report.facts["quantrt"] = (
        f"{__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    report.facts["ONNX Runtime"] = (
        importlib.metadata.version("onnxruntime") if _has("onnxruntime") else "unknown"
    )
    is_jetson = hardware is not None and hardware.is_jetson
    if is_jetson:
        check_jetson(report)
    _check_onnxruntime(report, hardware)
    if hardware is None:
        report.facts["GPU"] = (
            "none found: models run on the CPU (a container needs --gpus all or --runtime nvidia)"
        )
    else:
        _check_driver(report, hardware)
    for flavour in MODULES:
        _check_tensorrt(report, flavour, hardware)
    if hardware is not None:
        _check_binding(report, hardware)
        if not is_installed("tensorrt") and (is_jetson or not is_installed("rtx")):
            report.fault("TensorRT is not installed for this Python.", hardware.fix)
    check_containers(report, is_jetson)
    _check_memory(report, is_jetson)
    return report


def _has(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def _check_onnxruntime(report: DoctorReport, hardware: Hardware | None) -> None:
    if not (offline := cores.offline_cores()) or not (failure := cores.import_failure()):
        return
    mode, fix = report.facts.get("Power mode", "unknown"), cores.FIX
    cause = offline if mode.startswith("unknown") else f"{offline} in the power mode {mode}"
    if hardware is not None:
        fix += (
            "\nUntil then, build bundles on another machine. Their engines build and serve here, "
            "unless they end in nodes that run on the CPU, such as NonMaxSuppression."
        )
    report.fault(f"ONNX Runtime cannot be used: {failure}, and {cause}.", fix, blocking=hardware is None)


def _check_driver(report: DoctorReport, hardware: Hardware) -> None:
    answer = ask()
    report.facts["GPU"] = str(answer.gpu or "cannot be reached")
    if answer.cuda:
        report.facts["CUDA driver"] = answer.cuda
    if answer.gpu_fault:
        fix = "Add this user to the 'video' and 'render' groups. A container needs --runtime nvidia."
        fix = (
            fix
            if hardware.is_jetson
            else "Check nvidia-smi, and reboot after a driver upgrade. A container needs --gpus all."
        )
        report.fault(f"{hardware}, but {answer.gpu_fault}.", fix)


def _check_tensorrt(report: DoctorReport, flavour: Flavour, hardware: Hardware | None) -> None:
    title = TITLES[flavour]
    if not is_installed(flavour):
        report.facts[title] = "not installed"
        return
    # TensorRT-RTX serves only where standard TensorRT is missing.
    serves = hardware is not None and (flavour == "tensorrt" or not is_installed("tensorrt"))
    answer = ask(MODULES[flavour], builder=serves)
    report.facts[title] = answer.version or "broken"
    if fault := (unsupported_gpu(flavour, answer) if serves else None) or answer.library_fault:
        fix = hardware.fix if hardware and serves else f"Install {title} again, or remove it."
        report.fault(f"{title} cannot be used: {fault}.", fix, blocking=serves)
    elif answer.version.startswith("10.3.") and hardware and hardware.is_jetson:
        report.fault(
            "TensorRT 10.3's own calibrator is reported to fail on some models.",
            "Leave out --calibrator: a bundle's scales are measured on the CPU.",
            blocking=False,
        )


def _check_binding(report: DoctorReport, hardware: Hardware) -> None:
    try:
        report.facts["CUDA binding"] = getattr(find_binding(), "binding", "")
    except MachineError as error:
        report.facts["CUDA binding"] = "none"
        report.fault(f"Engines cannot run: {error}.", hardware.fix)


def _check_memory(report: DoctorReport, is_jetson: bool) -> None:
    if (free := free_host_bytes()) is None:
        return
    report.facts["Free memory"] = f"{free / (1 << 30):.1f} GiB"
    if is_jetson and free < _LOW_MEMORY_BYTES:
        report.fault(
            "An engine build may be killed for lack of memory, which the GPU shares.",
            "Stop the desktop (sudo systemctl isolate multi-user.target), or add swap.",
            blocking=False,
        )
