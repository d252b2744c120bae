"""GPU load, memory and temperature: from sysfs on a Jetson, where NVML says little, and else from NVML."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pynvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_GAUGES = {
    "utilization_ratio": "The share of time that the GPU was busy.",
    "memory_used_bytes": "On a Jetson, of the memory that it shares with the CPU.",
    "memory_total_bytes": "On a Jetson, of the memory that it shares with the CPU.",
    "temperature_celsius": "The GPU's own sensor.",
}
# The node moved between L4T releases. Each holds the load in thousandths.
_LOAD_FILES = ("gpu.0", "platform/gpu.0", "platform/*.gpu", "platform/*.ga10b", "platform/bus@0/*.gpu")

_Readers = dict[str, Callable[[], float]]


class GpuCollector(Collector):
    """A reading that this machine does not offer is left out."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning in _GAUGES.items():
            family = GaugeMetricFamily(f"quantrt_gpu_{name}", meaning, labels=["gpu"])
            for index, readers in enumerate(self._gpus):
                with suppress(OSError, ValueError, LookupError, pynvml.NVMLError):
                    family.add_metric([str(index)], readers[name]())
            if family.samples:
                yield family

    @cached_property
    def _gpus(self) -> list[_Readers]:
        for pattern in _LOAD_FILES:
            if load := min(self._root.glob(f"sys/devices/{pattern}/load"), default=None):
                return [self._jetson(load)]
        try:
            pynvml.nvmlInit()
            return [_nvml(pynvml.nvmlDeviceGetHandleByIndex(n)) for n in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError:
            return []

    def _jetson(self, load: Path) -> _Readers:
        return {
            "utilization_ratio": lambda: int(load.read_bytes()) / 1000,
            "memory_used_bytes": lambda: self._memory("MemTotal") - self._memory("MemAvailable"),
            "memory_total_bytes": lambda: self._memory("MemTotal"),
            "temperature_celsius": self._temperature,
        }

    def _memory(self, key: str) -> int:
        return 1024 * int((self._root / "proc/meminfo").read_text().split(f"{key}:")[1].split()[0])

    def _temperature(self) -> float:
        for kind in self._root.glob("sys/class/thermal/thermal_zone*/type"):
            if kind.read_text().lower().startswith("gpu"):
                # While the GPU is powered down, the read fails or gives -256 degrees.
                celsius = int(kind.with_name("temp").read_bytes() or b"") / 1000
                if celsius > -200:
                    return celsius
        raise LookupError("no GPU sensor")


def _nvml(device: Any) -> _Readers:
    return {
        "utilization_ratio": lambda: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
        "memory_used_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(device).used,
        "memory_total_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(device).total,
        "temperature_celsius": lambda: pynvml.nvmlDeviceGetTemperature(device, pynvml.NVML_TEMPERATURE_GPU),
    }
