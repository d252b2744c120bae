"""What `test_gpu_backend` runs in a child process, on the doubles or on a real GPU."""

import ctypes
import gc
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantrt
from quantrt import InputError, MachineError

# Small whole numbers through Add and Mul are exact on every device. `x` passes through another layout.
ARITHMETIC = """g (float[N,3,5] x, int64[N,2] k) => (float[N,5,3] y, int64[N,2] twice, int64[N,3] best) {
    squared = Mul(x, x)   y = Transpose<perm=[0,2,1]>(squared)
    twice = Add(k, k)   best = ArgMax<axis=2, keepdims=0>(x) }"""


def request(seed, batch=None):
    rng, batch = np.random.default_rng(seed), batch or 1 + seed % 4
    x = rng.permutation(batch * 15).reshape(5, 3, batch).astype(np.float32).T + seed
    return {"x": x, "k": rng.integers(-1000, 1000, (batch, 2))}


def check_answer(feeds, outputs):
    x, k = feeds["x"], feeds["k"]
    expected = {"y": (x * x).transpose(0, 2, 1), "twice": 2 * k, "best": x.argmax(axis=2)}
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)


def assert_nothing_is_held():
    assert "tensorrt" not in [thread.name for thread in threading.enumerate()]
    driver = ctypes.CDLL("libcuda.so.1")
    if hasattr(driver, "double_live_allocations"):
        held = driver.double_live_allocations(), driver.double_live_handles(), driver.double_pushed_contexts()
        assert held == (0, 0, 0), held


def counter(name):
    """None on a real GPU."""
    hook = getattr(ctypes.CDLL("libcuda.so.1"), f"double_{name}", None)
    return hook and hook()


def fifty_at_once(bundle):
    """On the double: first as a Jetson, which copies nothing, then as a card."""
    fifty(bundle)
    if counter("copies") is not None:
        assert counter("copies") == 0
        os.environ["CUDA_DOUBLE_DISCRETE"] = "1"
        fifty(bundle)
        assert counter("copies") == 50 * 5


def fifty(bundle):
    requests, start = [request(seed) for seed in range(50)], threading.Barrier(50)

    def send(feeds):
        start.wait()
        return model.run(feeds)

    with quantrt.load(bundle) as model, ThreadPoolExecutor(50) as pool:
        assert model.backend.name == "tensorrt"
        print(model.backend.description)
        assert counter("pushed_contexts") in (None, model.concurrency)
        answers = list(pool.map(send, requests))
    # Checked after the close, when a view of a pinned buffer would be stale.
    for feeds, outputs in zip(requests, answers, strict=True):
        check_answer(feeds, outputs)
    assert_nothing_is_held()


def sabotage(bundle, binding):
    from quantrt.runtime.tensorrt.cuda import find_binding

    stream_class = find_binding()
    module = sys.modules[stream_class.__module__]
    with quantrt.load(bundle) as model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream_class, "synchronize", lambda self: None)
        patch.setattr(stream_class, "elapsed_ms", lambda self: 0.0)
        with pytest.raises(AssertionError):
            check_answer(request(1), model.run(request(1)))
    with pytest.MonkeyPatch.context() as patch:
        if binding == "pycuda":
            patch.setattr(module, "_primary_context", lambda: types.SimpleNamespace(push=lambda: None))
        else:
            patch.setattr(module.driver, "cuCtxPushCurrent", lambda context: (0,))
        with pytest.raises(MachineError, match="context"):
            quantrt.load(bundle)
    with quantrt.load(bundle) as model, quantrt.load(bundle) as other:
        assert model.healthy
        os.environ["FAKE_TENSORRT_FAULT"] = "kernel:crash"
        with pytest.raises(MachineError, match=r"(?s)illegal memory access.*Restart"):
            model.run(request(1))
        assert not model.healthy and not other.healthy
        with pytest.raises(MachineError, match="Restart"):
            other.run(request(1))
    assert_nothing_is_held()


def graphs(bundle):
    with quantrt.load(bundle) as model:
        for seed, batch in enumerate([1, 1, 1, 1, 2, 2, 2, 1]):
            outputs, gpu_ms = model.backend.run_timed(request(seed, batch))
            check_answer(request(seed, batch), outputs)
            assert gpu_ms == 1  # The double's clock.
        assert counter("graph_launches") == 3
        os.environ["FAKE_TENSORRT_FAULT"] = "capture:refuse"
        for seed in range(4):
            check_answer(request(seed, 3), model.run(request(seed, 3)))
        assert counter("graph_launches") == 3
    assert_nothing_is_held()


def graphs_under_load(bundle):
    """The batch size changes at every request. Each size runs twice, and is then launched as its graph."""
    with quantrt.load(bundle) as model:
        for seed in range(20):
            check_answer(request(seed), model.run(request(seed)))
        assert counter("graph_launches") in (None, 12), counter("graph_launches")
        # Five buffers for each of two streams, and one block that all of a stream's contexts share.
        assert counter("live_allocations") in (None, 12)
    with quantrt.load(bundle) as model:
        os.environ["FAKE_TENSORRT_FAULT"] = "create_execution_context:refuse"
        for seed in range(12):
            check_answer(request(seed), model.run(request(seed)))
    assert_nothing_is_held()


def capture_while_another_model_loads(bundle):
    def reload():
        for _ in range(3):
            quantrt.load(bundle).close()

    quantrt.load(bundle).close()  # Builds the engine.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(reload)
        while True:
            with quantrt.load(bundle) as model:
                for seed in range(16):
                    check_answer(request(seed), model.run(request(seed)))
                captured = model.backend._contexts.call(
                    lambda one: [c.graph for c in one._dedicated.values()]
                )
                assert len(captured) == 4 and all(captured)
            if loading.done():
                break
    loading.result()
    assert_nothing_is_held()


def mapped_then_sticky(bundle):
    """Mapped buffers work on a card too, through the bus."""
    from quantrt.runtime.tensorrt.cuda import find_binding

    stream_class = find_binding()
    allocate = stream_class.allocate
    stream_class.allocate = lambda self, nbytes, *, mapped: allocate(self, nbytes, mapped=True)
    model = quantrt.load(bundle)
    check_answer(request(1), model.run(request(1)))
    os.environ["FAKE_TENSORRT_FAULT"] = "kernel:crash"
    with pytest.raises(MachineError, match="Restart"):
        model.run(request(2))
    assert not model.healthy
    os._exit(0)  # After a real sticky error, pycuda warns of each buffer that it cannot free.


def profiles_by_batch(bundle):
    from tests.doubles.trt_runtime import LAUNCHES

    with quantrt.load(bundle) as model:
        feeds = model.prepare(np.zeros((32, 32, 3), np.uint8))[0]
        for batch in (1, 2, 6, 1, 2, 6):
            model.infer([feeds] * batch)
    assert [profile for profile, _ in LAUNCHES] == [0, 0, 0, 0, 0, 1]


def print_concurrency(bundle):
    with quantrt.load(bundle) as model:
        check_answer(request(1), model.run(request(1)))
        print(model.concurrency, counter("pushed_contexts"))


def own_graphs(bundle):
    with quantrt.load(bundle) as model:
        for seed in range(5):
            check_answer(request(seed, 1), model.run(request(seed, 1)))
        assert counter("graph_launches") == 0
        contexts = model.backend._contexts
        strategy = contexts.call(lambda one: one._general.handle.get_runtime_config().cuda_graph_strategy)
        assert strategy.name == "WHOLE_GRAPH_CAPTURE"
        model.backend.layer_times_ms(request(0, 1), 1)
        assert contexts.call(lambda one: one._general.handle.get_runtime_config()) is None
        check_answer(request(6, 1), model.run(request(6, 1)))
    assert_nothing_is_held()


def tail(bundle):
    sizes = set()
    with quantrt.load(bundle) as gpu, quantrt.load(bundle, backend="onnxruntime") as cpu:
        for rng in map(np.random.default_rng, range(8)):
            feeds = {"x": rng.random((1, 6, 4), np.float32), "p": rng.random((1, 1, 6), np.float32)}
            found, wanted = gpu.run(feeds), cpu.run(feeds)
            np.testing.assert_equal(found, wanted)
            sizes.add(len(found["kept"]))
    assert len(sizes) > 1


def bad_requests(bundle):
    model = quantrt.load(bundle, backend="tensorrt")
    with pytest.raises(InputError, match=r"from \[1, .* to \[4, .* but was given \[5, .*--max-batch"):
        model.run(request(0, batch=5))
    with pytest.raises(InputError, match="but was given float64"):
        model.run(request(0) | {"x": np.zeros((1, 3, 5))})
    check_answer(request(1), model.run(request(1)))
    model.close()
    model.close()
    with pytest.raises(InputError, match="has been closed"):
        model.run(request(0))
    assert_nothing_is_held()


def two_models_one_dropped(bundle):
    first, second = quantrt.load(bundle), quantrt.load(bundle)
    check_answer(request(1), first.run(request(1)))
    del first
    gc.collect()
    check_answer(request(2), second.run(request(2)))
    second.close()
    assert_nothing_is_held()


def exit_without_closing(bundle):
    import atexit

    atexit.register(lambda: (assert_nothing_is_held(), print("clean at exit")))
    exit_without_closing.model = model = quantrt.load(bundle)
    check_answer(request(3), model.run(request(3)))


def use_after_fork(bundle):
    with quantrt.load(bundle) as model:
        if (pid := os.fork()) == 0:
            try:
                model.run(request(0))
            except MachineError as error:
                model.close()
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        check_answer(request(1), model.run(request(1)))


def same_as_the_cpu(detector, segmenter):
    from quantrt.demo.scenes import make_scene

    pictures = [make_scene(np.random.default_rng(seed)).rgb for seed in (7, 8, 9)]
    for bundle in (detector, segmenter):
        with quantrt.load(bundle) as gpu, quantrt.load(bundle, backend="onnxruntime") as cpu:
            feeds, framings = zip(*map(gpu.prepare, pictures), strict=True)
            assert gpu.max_batch == 8
            assert [array.dtype for array in feeds[0].values()] == [np.uint8]
            for picture, outputs, framing in zip(pictures, gpu.infer(feeds), framings, strict=True):
                assert_alike(gpu.finish(outputs, framing), cpu.predict(picture).result)
            assert counter("pushed_contexts") in (None, gpu.concurrency), (
                "the tensor engine is not wanted yet"
            )
            if bundle == segmenter:
                tensors = cpu.prepare(pictures[0])[0]
                shapes = [{n: a.shape for n, a in one.run(tensors).items()} for one in (gpu, cpu)]
                assert shapes[0] == shapes[1]
        assert_nothing_is_held()


def assert_alike(found, wanted):
    if hasattr(wanted, "class_ids"):
        assert len(wanted) and sorted(found.class_ids) == sorted(wanted.class_ids)
    else:
        (found,), (wanted,) = vars(found).values(), vars(wanted).values()
        assert wanted.any() and np.mean(found == wanted) > 0.98


def refusals_while_loading(bundle, *methods):
    quantrt.load(bundle).close()  # Builds the engine, with no fault.
    for method in methods:
        os.environ["FAKE_TENSORRT_FAULT"] = f"{method}:refuse"
        with pytest.raises(MachineError, match="the reason that TensorRT logged") as caught:
            quantrt.load(bundle)
        assert "later error" not in str(caught.value)
        assert_nothing_is_held()


def refusals_while_running(bundle, *methods):
    with quantrt.load(bundle) as model:
        for seed, method in enumerate(methods):
            os.environ["FAKE_TENSORRT_FAULT"] = f"{method}:refuse"
            with pytest.raises(MachineError, match="the reason that TensorRT logged"):
                model.run(request(seed))
            del os.environ["FAKE_TENSORRT_FAULT"]
            check_answer(request(seed + 4), model.run(request(seed + 4)))
    assert_nothing_is_held()


def int64_beyond_int32(bundle):
    with quantrt.load(bundle) as model, pytest.raises(InputError, match="takes 'k' as int32"):
        model.run(request(0) | {"k": np.array([[1, 2**40]])})


def load_fails(bundle, words):
    with pytest.raises(MachineError, match=words) as caught:
        quantrt.load(bundle)
    assert "--backend onnxruntime" in str(caught.value)
    assert_nothing_is_held()


def look_without_starting_cuda():
    from quantrt.runtime.tensorrt.machine import find_builder, find_hardware

    assert find_hardware() is not None
    assert find_builder("tensorrt").gpu.compute_capability == "8.7"
    assert not ctypes.CDLL("libcuda.so.1").double_initialized()


def print_hardware(root):
    from pathlib import Path

    from quantrt.runtime.tensorrt import machine

    machine.ROOT = Path(root)
    print(machine.find_hardware())


def describe(path):
    with quantrt.load(path) as model:
        spec = model.pipeline.spec
        print(model.task, spec.labels, spec.preprocess.size_hw, model.max_batch)
    assert_nothing_is_held()


def serve_images(bundle):
    import service.command
    import service.server  # noqa: F401
    from quantrt.demo.scenes import make_scene

    with quantrt.load(bundle) as model:
        assert model.predict(make_scene(np.random.default_rng(7)).rgb).backend == "tensorrt"
        print(model.image_backend.record.model_dump_json())
