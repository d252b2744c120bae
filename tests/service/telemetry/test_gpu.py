from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from quantrt.runtime.tensorrt.machine import find_hardware
from service.telemetry.gpu import GpuCollector


def readings(root):
    families = GpuCollector(root).collect()
    return {
        one.name.removeprefix("quantrt_gpu_"): [sample.value for sample in one.samples] for one in families
    }


def test_a_jetson_is_read_from_sysfs_and_a_sleeping_sensor_is_left_out(tmp_path):
    for name, text in {
        "sys/devices/platform/bus@0/17000000.gpu/load": "457\n",
        "sys/class/thermal/thermal_zone0/type": "cpu-thermal\n",
        "sys/class/thermal/thermal_zone0/temp": "60000\n",
        "sys/class/thermal/thermal_zone1/type": "GPU-therm\n",
        "sys/class/thermal/thermal_zone1/temp": "41500\n",
        "proc/meminfo": "MemTotal: 8 kB\nMemFree: 1 kB\nMemAvailable: 6 kB\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    rest = {"utilization_ratio": [0.457], "memory_used_bytes": [2048], "memory_total_bytes": [8192]}
    assert readings(tmp_path) == rest | {"temperature_celsius": [41.5]}
    (tmp_path / "sys/class/thermal/thermal_zone1/temp").write_text("-256000\n")
    assert readings(tmp_path) == rest


def test_other_gpus_are_read_from_nvml_as_far_as_it_knows(tmp_path, monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name, double in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": lambda device: SimpleNamespace(gpu=50 * device),
        "nvmlDeviceGetMemoryInfo": unsupported,
        "nvmlDeviceGetTemperature": lambda device, _: 40 + device,
    }.items():
        monkeypatch.setattr(pynvml, name, double)
    assert readings(tmp_path) == {"utilization_ratio": [0, 0.5], "temperature_celsius": [40, 41]}
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert readings(tmp_path) == {}


@pytest.mark.gpu
def test_a_real_gpu_reports_its_load_and_memory():
    if find_hardware() is None:
        pytest.skip("needs an NVIDIA GPU")
    found = readings(Path("/"))
    assert 0 <= found["utilization_ratio"][0] <= 1
    assert 0 <= found["memory_used_bytes"][0] < found["memory_total_bytes"][0]
