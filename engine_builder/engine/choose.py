"""Select the TensorRT that builds the engine."""

from quantrt.console import warn
from quantrt.errors import MachineError
from quantrt.options import EngineChoice
from quantrt.runtime.tensorrt.engines import Builder
from quantrt.runtime.tensorrt.machine import find_builder, find_hardware, is_installed

FINISH_ON_DEVICE = "Copy the bundle to the Jetson or GPU machine that will serve it, and run there:"


def choose_builder(choice: EngineChoice) -> Builder | None:
    """Return the builder for `choice`, or None if no engine is wanted or `auto` finds no builder."""
    if choice == EngineChoice.TENSORRT:
        return _tensorrt()
    if choice == EngineChoice.RTX:
        return _rtx()
    return _best_available() if choice == EngineChoice.AUTO else None


def _best_available() -> Builder | None:
    if find_hardware() is not None:
        try:
            return _tensorrt()
        except MachineError as error:
            warn(str(error))
    if is_installed("rtx"):
        try:
            return _rtx()
        except MachineError as error:
            warn(str(error))
    return None


def _tensorrt() -> Builder:
    hardware = find_hardware()
    if hardware is None:
        raise MachineError(
            "TensorRT builds an engine only on the GPU that will run it, and no NVIDIA GPU was found.\n"
            f"Leave out --engine tensorrt. {FINISH_ON_DEVICE} quantrt engine BUNDLE"
        )
    try:
        return find_builder("tensorrt")
    except MachineError as cause:
        raise MachineError(f"{hardware}, but {cause}.\n{hardware.fix}") from cause


def _rtx() -> Builder:
    try:
        return find_builder("rtx")
    except MachineError as cause:
        raise MachineError(
            f"Cannot build an RTX engine: {cause}.\n"
            "On x86-64 Linux, run in quantrt's source folder: pip install '.[rtx]'"
        ) from cause
