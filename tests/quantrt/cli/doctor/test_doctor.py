"""`quantrt doctor` on made-up file systems and on the doubles."""

import json

import pytest

from quantrt.cli.doctor.software import examine
from tests.commands import quantrt
from tests.doubles.machines import RTX_VERSION, pretend_gpu, require_binding, require_pycuda

ORIN = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n",
    "proc/device-tree/compatible": "nvidia,p3767-0005\0nvidia,tegra234\0",
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=9 NAME=MAXN >\n"
    "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
    "var/lib/nvpmodel/status": "pmode:0002",
}
MOUNTS = "etc/nvidia-container-runtime/host-files-for-container.d/drivers.csv"


def examine_with(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return examine()


def test_a_machine_without_a_gpu_has_no_fault(root):
    assert str(examine()).endswith("No faults found.")


def test_a_jetson_is_described_and_its_missing_tensorrt_has_a_fix(root):
    report = examine_with(root, ORIN)

    assert [report.facts[name] for name in ("L4T", "JetPack", "Power mode")] == [
        "36.4.3",
        "6.2",
        "MAXN_SUPER",
    ]
    assert report.facts["Board"] == "NVIDIA Jetson Orin Nano Developer Kit (tegra234)"
    assert "python3-libnvinfer" in next(one.fix for one in report.faults if "TensorRT is not" in one.problem)
    assert all(fault.blocking for fault in report.faults)


@pytest.mark.parametrize(
    ("files", "problem", "fix"),
    [
        ({"var/lib/nvpmodel/status": "pmode:0000"}, "15W limits", "nvpmodel -m 2"),
        (
            {"etc/nv_tegra_release": "# R32 (release), REVISION: 4.4, GCID: 1"},
            "JetPack 4.4",
            "--target jetpack4.4",
        ),
        ({"proc/device-tree/compatible": "nvidia,tegra210\0"}, "no INT8", "FP16"),
        (
            {".dockerenv": "", "usr/lib/aarch64-linux-gnu/libnvinfer.so.8": ""},
            "libnvinfer.so.8",
            "--runtime nvidia",
        ),
        (
            {MOUNTS: "lib, /usr/lib/nvidia/libnvdla_compiler.so\ndev, /dev/x"},
            "libnvdla_compiler.so",
            "apt install",
        ),
        ({"usr/bin/docker": "", "etc/docker/daemon.json": "{}"}, "lacks the nvidia runtime", "nvidia-ctk"),
        ({"usr/bin/docker": "", "etc/docker/daemon.json": "[1"}, "not valid", "restart Docker"),
        ({"proc/meminfo": "MemAvailable: 900000 kB"}, "lack of memory", "swap"),
    ],
)
def test_each_fault_comes_with_its_fix(root, files, problem, fix):
    (fault,) = (fault for fault in examine_with(root, ORIN | files).faults if problem in fault.problem)
    assert fix in fault.fix


def test_a_gpu_without_tensorrt_and_with_too_new_a_binding_exits_3(tmp_path):
    require_binding("cuda-python")
    env = pretend_gpu(tmp_path, None, missing=["pycuda"]) | {"CUDA_DOUBLE_DRIVER": "11040"}
    done = quantrt("doctor", status=3, env=env)

    assert "and the driver for 11: install 'cuda-bindings<12'" in done.stdout
    assert (
        "Test double (compute capability 8.7, 8 multiprocessors, 8 GiB)" in done.stdout
        and "pip install" in done.stdout
    )


@pytest.mark.parametrize(
    ("version", "machine", "problem", "extra"),
    [
        (
            "11.4",
            {"FAKE_TENSORRT_FAULT": "Builder:refuse", "CUDA_DOUBLE_DRIVER": "12080"},
            "a builder (the reason",
            "tensorrt",
        ),
        ("10.16", {"CUDA_DOUBLE_SM": "70"}, "10.5 and later need 7.5", "tensorrt-volta"),
        (RTX_VERSION, {"CUDA_DOUBLE_SM": "90"}, "needs standard TensorRT", "tensorrt-cu13"),
    ],
)
def test_a_tensorrt_that_imports_but_cannot_run_here_is_a_fault(tmp_path, version, machine, problem, extra):
    require_pycuda()
    done = quantrt("doctor", "--json", status=3, env=pretend_gpu(tmp_path, version) | machine)
    (fault,) = json.loads(done.stdout)["faults"]

    assert problem in fault["problem"] and fault["fix"].endswith(f"pip install '.[{extra}]'")


def test_the_self_test_builds_tunes_and_serves_both_samples(tmp_path):
    require_pycuda()
    facts = json.loads(quantrt("doctor", "--self-test", "--json", env=pretend_gpu(tmp_path, "11.4")).stdout)[
        "facts"
    ]

    assert (facts["TensorRT"][:4], facts["CUDA driver"]) == ("11.4", "99.0")
    for sample in ("Sample detector", "Sample segmenter"):
        assert "dB from ONNX Runtime" in facts[sample]
        assert "on TensorRT 11.4" in facts[f"{sample}, run"]
        assert facts[f"{sample}, batch"] == "8 images give what each gives alone"
        assert "none failed" in facts[f"{sample}, served"]
    assert sum("chosen" in line for name, line in facts.items() if name.startswith("Tune detector")) == 1
