"""Check a Jetson's board, JetPack release and power mode."""

import re

from quantrt.cli.doctor.findings import DoctorReport, system_text

# The first L4T release of each JetPack, newest first, and the --target for those too old for quantrt.
_JETPACKS = (
    ((39, 2), "7.2", None),
    ((38, 4), "7.1", None),
    ((38, 0), "7.0", None),
    ((36, 4, 3), "6.2", None),
    ((36, 4), "6.1", None),
    ((36, 0), "6.0", None),
    ((35, 2), "5.1", "jetpack5"),
    ((34, 0), "5.0", "jetpack4.6"),
    ((32, 6), "4.6", "jetpack4.6"),
    ((32, 5), "4.5", "jetpack4.4"),
    ((32, 4), "4.4", "jetpack4.4"),
)
_WITHOUT_INT8 = ("tegra210", "tegra186")


def check_jetson(report: DoctorReport) -> None:
    chip = re.search(r"tegra\d+", system_text("/proc/device-tree/compatible"))
    board = system_text("/proc/device-tree/model").strip("\0\n ") or "a Jetson whose device tree is hidden"
    report.facts["Board"] = f"{board} ({chip.group()})" if chip else board
    if chip and chip.group() in _WITHOUT_INT8:
        report.fault("This board has no INT8 arithmetic.", "Its engines are built in FP16.", blocking=False)
    _check_release(report)
    _check_power_mode(report)


def _check_release(report: DoctorReport) -> None:
    found = re.match(r"# R(\d+) .*?REVISION: (\d+(?:\.\d+)*)", system_text("/etc/nv_tegra_release"))
    if found is None:
        report.facts["L4T"] = "unknown: /etc/nv_tegra_release is missing, as it often is in a container"
        return
    release = (int(found[1]), *map(int, found[2].split(".")))
    jetpack, target = next((rest for first, *rest in _JETPACKS if release >= first), ("older than 4.4", None))
    report.facts |= {"L4T": ".".join(map(str, release)), "JetPack": str(jetpack)}
    if target:
        report.fault(
            f"JetPack {jetpack} has its TensorRT for an older Python than quantrt needs.",
            f"On any other machine, run 'quantrt build ... --target {target}'. Copy the bundle here, "
            f"and run targets/{target}/build-engine.sh --fastest.",
            blocking=False,
        )


def _check_power_mode(report: DoctorReport) -> None:
    status = re.search(r"pmode:(\d+)", system_text("/var/lib/nvpmodel/status"))
    listed = re.findall(r"^< *POWER_MODEL +ID=(\d+) +NAME=([\w.-]+)", system_text("/etc/nvpmodel.conf"), re.M)
    modes = {int(number): name for number, name in listed}
    if status is None:
        report.facts["Power mode"] = "unknown: run 'sudo nvpmodel -q' on the host"
        return
    name = report.facts["Power mode"] = modes.get(int(status[1]), f"number {int(status[1])}")
    fastest = next((number for number, own in modes.items() if own.startswith("MAXN")), None)
    if fastest is not None and not name.startswith("MAXN"):
        report.fault(
            f"The power mode {name} limits the clocks.",
            f"If the supply and the cooling allow it: sudo nvpmodel -m {fastest} && sudo jetson_clocks",
            blocking=False,
        )
