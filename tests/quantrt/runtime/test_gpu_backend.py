"""The TensorRT backend on real pycuda and cuda-python: over the doubles, and on a real GPU under `-m gpu`."""

import functools
import importlib.util
import json
from pathlib import Path

import pytest

from quantrt.runtime.tensorrt.machine import find_hardware
from tests.doubles.bundles import UNKNOWN_OPERATOR, WITH_NMS, make_bundle
from tests.doubles.machines import (
    BINDINGS,
    CLASSIC_VERSIONS,
    RTX_VERSION,
    pretend_gpu,
    require_binding,
    require_pycuda,
    run_program,
)
from tests.quantrt.runtime import programs

REAL = pytest.param("real", marks=pytest.mark.gpu)
# A real GPU and driver under the fake TensorRT, whose engine launches a CuPy kernel.
CUPY = pytest.param("cupy", marks=pytest.mark.gpu)
on_a_double_and_a_gpu = pytest.mark.parametrize("version", ["10.3", REAL])


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """One for each version, so that its engine is built once."""

    @functools.cache
    def environment(version):
        if version not in ("real", "cupy"):
            require_pycuda()
            return pretend_gpu(tmp_path_factory.mktemp("machine"), version)
        if find_hardware() is None:
            pytest.skip("needs an NVIDIA GPU")
        if not importlib.util.find_spec("tensorrt" if version == "real" else "cupy"):
            pytest.skip("needs TensorRT" if version == "real" else "needs CuPy")
        if version == "real":
            return {}
        env = pretend_gpu(tmp_path_factory.mktemp("machine"), "10.3") | {"FAKE_TENSORRT_CUPY": "1"}
        del env["LD_LIBRARY_PATH"]
        return env

    return environment


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("bundles") / "arithmetic", programs.ARITHMETIC, "fp32").path


def through(binding, env):
    require_binding(binding)
    return env | {"QUANTRT_CUDA": binding}


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("version", [*CLASSIC_VERSIONS, RTX_VERSION, REAL, CUPY])
def test_fifty_concurrent_requests_get_their_own_answers_and_leave_nothing_held(
    machine, bundle, version, binding
):
    done = run_program(programs.fifty_at_once, bundle, env=through(binding, machine(version)))

    titles = {"real": "TensorRT", "cupy": "TensorRT", RTX_VERSION: "TensorRT-RTX 1.7"}
    assert done.stdout.startswith(titles.get(version, f"TensorRT {version}"))
    assert f"through {binding}" in done.stdout
    assert sorted(path.name for path in bundle.iterdir()) == ["manifest.json", "model.onnx"]


@pytest.mark.parametrize("binding", BINDINGS)
def test_the_doubles_notice_a_missing_synchronize_or_push_and_a_sticky_error_is_final(
    machine, bundle, binding
):
    run_program(programs.sabotage, bundle, binding, env=through(binding, machine("10.3")))


def test_on_tensorrt_8_a_steady_shape_is_launched_as_a_graph(machine, bundle):
    run_program(programs.graphs, bundle, env=through("cuda-python", machine("8.5")))


@pytest.mark.parametrize("version", ["10.3", "11.4", REAL, CUPY])
def test_each_batch_size_that_recurs_keeps_its_graph(machine, bundle, version):
    run_program(programs.graphs_under_load, bundle, env=through("cuda-python", machine(version)))


@pytest.mark.parametrize("version", ["10.3", CUPY])
def test_graphs_are_captured_while_another_model_loads(machine, bundle, version):
    run_program(
        programs.capture_while_another_model_loads, bundle, env=through("cuda-python", machine(version))
    )


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("version", ["10.3", CUPY])
def test_mapped_buffers_work_until_an_illegal_address_ends_the_process(machine, bundle, version, binding):
    run_program(programs.mapped_then_sticky, bundle, env=through(binding, machine(version)))


def test_a_large_batch_runs_on_the_profile_that_was_tuned_for_it(machine, detector_bundle):
    run_program(programs.profiles_by_batch, detector_bundle, env=machine("10.3"))


def test_an_engine_too_large_for_the_board_is_built_again_for_a_smaller_batch(machine, segmenter_bundle):
    board = machine("10.3") | {"CUDA_DOUBLE_MIB": "1000", "FAKE_TENSORRT_IMAGE_MIB": "30"}
    record = json.loads(run_program(programs.serve_images, segmenter_bundle, env=board).stdout)

    assert record["profile"]["pixels"]["max"][0] == 2 and "8 images need 241 MiB" in record["notes"][-1]


def test_a_second_context_is_made_only_if_memory_is_to_spare(machine, bundle):
    card = machine("10.3") | {"CUDA_DOUBLE_DISCRETE": "1", "CUDA_DOUBLE_FREE_MIB": "7"}
    assert run_program(programs.print_concurrency, bundle, env=card).stdout == "1 1\n"


def test_tensorrt_rtx_captures_its_own_graphs_except_under_the_profiler(machine, bundle):
    run_program(programs.own_graphs, bundle, env=through("cuda-python", machine(RTX_VERSION)))


def test_a_tail_that_depends_on_the_data_runs_on_the_cpu(machine, tmp_path):
    run_program(programs.tail, make_bundle(tmp_path / "b", WITH_NMS, "fp32").path, env=machine("8.5"))


@on_a_double_and_a_gpu
@pytest.mark.parametrize(
    "program", [programs.bad_requests, programs.two_models_one_dropped, programs.use_after_fork]
)
def test_misuse_does_no_harm(machine, bundle, version, program):
    run_program(program, bundle, env=machine(version))


@on_a_double_and_a_gpu
def test_a_program_that_never_closes_exits_cleanly(machine, bundle, version):
    assert "clean at exit" in run_program(programs.exit_without_closing, bundle, env=machine(version)).stdout


@on_a_double_and_a_gpu
def test_pictures_give_what_they_give_on_the_cpu(machine, detector_bundle, segmenter_bundle, version):
    run_program(programs.same_as_the_cpu, detector_bundle, segmenter_bundle, env=machine(version))


def test_an_engine_is_built_once_and_again_after_an_upgrade(machine, bundle, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    assert (
        "Building an engine" in run_program(programs.bad_requests, bundle, env=machine("8.6") | cache).stderr
    )
    env = machine("10.3") | cache
    said = run_program(programs.bad_requests, bundle, env=env).stderr
    assert "The stored engine is for TensorRT 8.6.1, and this is TensorRT 10.3.0" in said
    assert len(list(Path(tmp_path, "quantrt/engines").glob("*.plan"))) == 2
    assert "Building an engine" not in run_program(programs.bad_requests, bundle, env=env).stderr


def test_a_load_that_fails_halfway_gives_the_reason_and_frees_everything(machine, bundle):
    methods = ["deserialize_cuda_engine", "create_execution_context", "set_input_shape", "set_tensor_address"]
    run_program(programs.refusals_while_loading, bundle, *methods, env=machine("10.3"))


def test_a_refused_call_fails_its_request_and_not_the_next(machine, bundle):
    methods = ["set_input_shape", "set_tensor_address", "execute_async_v3"]
    run_program(programs.refusals_while_running, bundle, *methods, env=machine("10.3"))


def test_tensorrt_8_refuses_an_int64_that_it_would_wrap(machine, bundle):
    run_program(programs.int64_beyond_int32, bundle, env=machine("8.5"))


def test_a_model_that_tensorrt_cannot_run_is_an_error_and_not_the_cpu(machine, tmp_path):
    bundle = make_bundle(tmp_path / "b", UNKNOWN_OPERATOR, "fp32").path
    run_program(programs.load_fails, bundle, "(?s)op: Frobnicate.*--plugin", env=machine("10.3"))


def test_an_engine_of_one_orin_is_not_loaded_on_another(machine, bundle):
    run_program(programs.bad_requests, bundle, env=machine("10.3"))
    agx = {"CUDA_DOUBLE_MULTIPROCESSORS": "16", "CUDA_DOUBLE_MIB": "62800"}
    said = " ".join(run_program(programs.bad_requests, bundle, env=machine("10.3") | agx).stderr.split())

    assert "8 multiprocessors, 8 GiB), and this is" in said and "16 multiprocessors, 62 GiB" in said
