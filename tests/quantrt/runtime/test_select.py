"""Which backend a machine gets. Where there is a GPU, it is never the CPU unless that is asked for."""

import sys

import pytest

from quantrt import InputError, MachineError
from quantrt.runtime.select import open_backend
from tests.commands import quantrt
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import pretend_gpu, run_program
from tests.quantrt.runtime import programs

RELEASE = ("etc/nv_tegra_release", b"# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n")


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle")


def test_auto_is_the_cpu_without_a_gpu(root, bundle):
    (root / "dev/nvidiactl").touch()  # The driver makes this one with no GPU too.
    (root / "proc/device-tree/compatible").write_bytes(b"raspberrypi,5-model-b\0brcm,bcm2712\0")
    assert open_backend(bundle, "auto").name == "onnxruntime"


def test_tensorrt_without_a_gpu_is_an_error(root, bundle):
    with pytest.raises(MachineError, match="needs an NVIDIA GPU"):
        open_backend(bundle, "tensorrt")


def test_an_unknown_choice_is_bad_input(bundle):
    with pytest.raises(InputError, match="auto, tensorrt, onnxruntime"):
        open_backend(bundle, "cuda")


@pytest.mark.parametrize(
    ("sign", "content", "fix"),
    [
        (*RELEASE, "--system-site-packages"),
        ("proc/device-tree/compatible", b"nvidia,p3767-0005\0nvidia,tegra234\0", "--system-site-packages"),
        ("dev/nvhost-gpu", b"", "--system-site-packages"),
        ("dev/nvidia1", b"", "pip install '.[tensorrt]'"),
    ],
)
def test_a_gpu_without_tensorrt_is_an_error_with_the_fix_for_that_machine(root, bundle, sign, content, fix):
    (root / sign).write_bytes(content)
    with pytest.raises(MachineError, match="TensorRT is not installed") as caught:
        open_backend(bundle, "auto")

    assert fix in str(caught.value)
    assert "--backend onnxruntime" in str(caught.value)
    assert open_backend(bundle, "onnxruntime").name == "onnxruntime"


def test_a_jetson_does_not_serve_with_rtx(root, bundle, tmp_path, monkeypatch):
    (root / RELEASE[0]).write_bytes(RELEASE[1])
    (tmp_path / "tensorrt_rtx.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt_rtx")
    with pytest.raises(MachineError, match=r"is a Jetson.*TensorRT is not installed"):
        open_backend(bundle, "auto")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libnvinfer.so.10: file too short')", "file too short"),
        ("import os; os.kill(os.getpid(), 9)", "died of signal 9"),
        ("__version__ = '8.2.1'\nclass IExecutionContext: pass", "8.2.1 is too old"),
    ],
)
def test_a_broken_tensorrt_is_named(bundle, tmp_path, source, cause):
    env = pretend_gpu(tmp_path, "10.3")
    (module,) = tmp_path.glob("*/tensorrt.py")
    module.write_text(source)
    run_program(programs.load_fails, bundle.path, cause, env=env)


def test_serve_exits_3_on_a_gpu_without_a_cuda_binding(bundle, tmp_path):
    env = pretend_gpu(tmp_path, "10.3", missing=["pycuda", "cuda"])
    done = quantrt("serve", bundle.path, "--port", 0, status=3, env=env)

    assert "pycuda cannot be imported" in done.stderr
    assert "--backend onnxruntime" in done.stderr
    assert not list(tmp_path.rglob("*.plan")), "the fault should be found before a long build"


@pytest.mark.parametrize(("visible", "found"), [("0", "libcuda.so.1, is installed"), ("", "None")])
def test_the_driver_library_alone_counts_only_with_a_device(root, tmp_path, visible, found):
    env = pretend_gpu(tmp_path, None) | {"CUDA_VISIBLE_DEVICES": visible}
    assert found in run_program(programs.print_hardware, root, env=env).stdout


def test_looking_at_the_machine_does_not_start_cuda(tmp_path):
    run_program(programs.look_without_starting_cuda, env=pretend_gpu(tmp_path, "10.3"))
