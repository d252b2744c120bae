"""Check that ONNX Runtime can be imported on a machine with CPU cores offline.

Its Arm builds can abort the process there, as on an AGX Orin in its default 30 W power mode.
"""

from quantrt.runtime.children import run_module
from quantrt.runtime.tensorrt import machine

FIX = (
    "Bring every core online: on a Jetson, choose the MAXN power mode with 'sudo nvpmodel -m ID' "
    "('quantrt doctor' shows the ID), and reboot if asked."
)
_TIMEOUT_S = 120


def offline_cores() -> str | None:
    """Describe the online cores if some that are present are offline."""
    folder = machine.ROOT / "sys/devices/system/cpu"
    try:
        online, present = ((folder / name).read_text().strip() for name in ("online", "present"))
    except OSError:
        return None
    return f"only cores {online} of {present} are online" if online != present else None


def import_failure() -> str | None:
    """Import ONNX Runtime in a child process. If that fails, return how, as a clause."""
    done = run_module(__name__, [], timeout_s=_TIMEOUT_S)
    if done.status == 0:
        return None
    raised = done.stderr.strip().splitlines()[-1:] if (done.status or 0) > 0 else []
    return f"a process that imported it {done.ending}" + "".join(f" ({line})" for line in raised)


if __name__ == "__main__":
    import onnxruntime  # noqa: F401
