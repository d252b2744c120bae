"""Check NVIDIA's container runtime, which mounts a Jetson's libraries over empty placeholders."""

import json

from quantrt.cli.doctor.findings import DoctorReport, system_path, system_text

_LIBRARY_FOLDERS = ("usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/tegra", "usr/lib/*-linux-gnu/nvidia")
_MOUNT_LISTS = "etc/nvidia-container-runtime/host-files-for-container.d"
_NEEDED = ("libcuda", "libnvinfer", "libnvonnxparser", "libnvdla", "libcudnn", "libcudla", "libnvos")
_ON_THE_HOST = "On the host: sudo apt install nvidia-jetpack"


def check_containers(report: DoctorReport, is_jetson: bool) -> None:
    inside = any(system_path(sign).exists() for sign in ("/.dockerenv", "/run/.containerenv"))
    inside = inside or system_path("/var/run/secrets/kubernetes.io").exists()
    report.facts["Container"] = "this runs inside one" if inside else _docker_runtime(report, is_jetson)
    root = system_path("/")
    libraries = [path for folder in _LIBRARY_FOLDERS for path in root.glob(f"{folder}/lib*.so*")]
    empty = sorted(
        p.name for p in libraries if p.name.startswith(_NEEDED) and p.is_file() and not p.stat().st_size
    )
    if empty:
        report.fault(
            f"These libraries are empty placeholders, which load as 'file too short': {', '.join(empty)}.",
            "Start the container with --runtime nvidia, from an image for the host's L4T release. "
            "Nothing is mounted during 'docker build'.\n"
            f"If they stay empty, the host lacks them. {_ON_THE_HOST}",
        )
    if is_jetson and not inside and (missing := _missing_mounts()):
        report.fault(
            f"The container runtime would mount libraries that this host lacks: {', '.join(missing)}.",
            f"{_ON_THE_HOST} nvidia-l4t-dla-compiler",
            blocking=False,
        )


def _docker_runtime(report: DoctorReport, is_jetson: bool) -> str:
    if not any(system_path(f"{folder}/docker").exists() for folder in ("/usr/bin", "/usr/local/bin")):
        return "Docker is not installed"
    try:
        settings = dict(json.loads(system_text("/etc/docker/daemon.json") or "{}"))
        has_runtime = "nvidia" in settings.get("runtimes", {})
    except (ValueError, TypeError):
        report.fault(
            "/etc/docker/daemon.json is not valid.", "Repair it, and restart Docker.", blocking=False
        )
        return "Docker's settings cannot be read"
    if has_runtime:
        return "Docker has the nvidia runtime" + ", as default" * (
            settings.get("default-runtime") == "nvidia"
        )
    if is_jetson:
        report.fault(
            "Docker lacks the nvidia runtime, so containers get no GPU.",
            "sudo apt install nvidia-container-toolkit && sudo nvidia-ctk runtime configure --runtime=docker "
            "&& sudo systemctl restart docker",
            blocking=False,
        )
    return "Docker has no nvidia runtime"


def _missing_mounts() -> list[str]:
    lists = sorted(system_path(_MOUNT_LISTS).glob("*.csv"))
    lines = [line for one in lists for line in system_text(f"{_MOUNT_LISTS}/{one.name}").splitlines()]
    paths = [
        system_path(path.strip())
        for kind, _, path in (line.partition(",") for line in lines)
        if kind.strip() == "lib"
    ]
    return sorted({path.name for path in paths if path.name.startswith(_NEEDED) and not path.exists()})
