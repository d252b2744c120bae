#!/usr/bin/env python3
"""Check a TensorRT engine against this folder's probe, and time it.

It needs only what an old JetPack has: Python 3.6, NumPy, TensorRT 7.1 or later, and pycuda. `Engine` is also
an example of running the engine from your own program.

Exit status: 0 if the outputs are right, 1 if not, 2 for bad input, 3 if this machine cannot run the engine.
"""

# ruff: noqa: UP006, UP035, UP045

import argparse
import json
import sys
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

HERE = Path(__file__).resolve().parent
# `trt.nptype` fails on TensorRT 8.5 with NumPy 1.24 and later.
DTYPES = {"FLOAT": "float32", "HALF": "float16"}
WARM_UP_RUNS = 10


class Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def libraries() -> Tuple[Any, Any, Any]:
    try:
        import numpy
        import pycuda.driver
        import tensorrt
    except ImportError as error:
        fix = "sudo apt install python3-libnvinfer python3-numpy python3-pip python3-dev\n"
        fix += "PATH=/usr/local/cuda/bin:$PATH pip3 install --user 'pycuda<2021.1'"
        raise Failure(3, f"{error}. Install what is missing:\n{fix}") from error
    return numpy, pycuda.driver, tensorrt


class Engine:
    """A loaded engine with fixed shapes. Use it in a `with` block, on one thread."""

    def __init__(self, path: Any) -> None:
        self.np, self.cuda, self.trt = libraries()
        self.path = Path(path)
        self.gpu_ms = 0.0
        self.inputs: List[str] = []
        self.host: Dict[str, Any] = {}
        self.device: Dict[str, Any] = {}

    def __enter__(self) -> "Engine":
        self.cuda.init()
        self.cuda_context = self.cuda.Device(0).make_context()
        try:
            self._load()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _load(self) -> None:
        self.logger = self.trt.Logger(self.trt.Logger.WARNING)
        self.trt.init_libnvinfer_plugins(self.logger, "")
        self.runtime = self.trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(self.path.read_bytes())
        self.context = None if self.engine is None else self.engine.create_execution_context()
        if self.context is None:
            raise Failure(3, f"TensorRT cannot load '{self.path}'. Run build-engine.sh on this board.")
        self.stream, self.events = self.cuda.Stream(), [self.cuda.Event(), self.cuda.Event()]
        for name, is_input, shape, kind in self._tensors():
            if any(size < 0 for size in shape):
                raise Failure(2, f"'{name}' has a dynamic shape. Use an engine from build-engine.sh.")
            self.host[name] = self.cuda.pagelocked_empty(
                tuple(shape), DTYPES.get(kind.name, kind.name.lower())
            )
            self.device[name] = self.cuda.mem_alloc(self.host[name].nbytes)
            self.inputs += [name] if is_input else []

    def _tensors(self) -> List[Tuple[str, bool, Any, Any]]:
        e = self.engine
        if hasattr(e, "num_bindings"):  # Up to TensorRT 8.6.
            return [
                (e.get_binding_name(i), e.binding_is_input(i), e.get_binding_shape(i), e.get_binding_dtype(i))
                for i in range(e.num_bindings)
            ]
        names, mode = map(e.get_tensor_name, range(e.num_io_tensors)), self.trt.TensorIOMode.INPUT
        return [
            (n, e.get_tensor_mode(n) == mode, e.get_tensor_shape(n), e.get_tensor_dtype(n)) for n in names
        ]

    def run(self, feeds: Dict[str, Any]) -> Dict[str, Any]:
        """Return the outputs by name. `gpu_ms` is then the time of the engine alone, without the copies."""
        wanted = {name: self.host[name].shape for name in self.inputs}
        if wanted != {name: array.shape for name, array in feeds.items()}:
            raise Failure(2, f"The engine takes {wanted}. Use the engine that was built in this folder.")
        outputs = [name for name in self.host if name not in self.inputs]
        for name in self.inputs:
            self.host[name][...] = feeds[name]
            self.cuda.memcpy_htod_async(self.device[name], self.host[name], self.stream)
        self.events[0].record(self.stream)
        queued = self._enqueue()
        self.events[1].record(self.stream)
        for name in outputs:
            self.cuda.memcpy_dtoh_async(self.host[name], self.device[name], self.stream)
        self.stream.synchronize()
        if not queued:
            raise Failure(3, "TensorRT cannot run the engine: its message above says why.")
        self.gpu_ms = self.events[1].time_since(self.events[0])
        return {name: self.np.array(self.host[name]) for name in outputs}

    def _enqueue(self) -> Any:
        context: Any = self.context
        if hasattr(self.engine, "num_bindings"):
            return context.execute_async_v2([int(one) for one in self.device.values()], self.stream.handle)
        bound = all(context.set_tensor_address(name, int(one)) for name, one in self.device.items())
        return bound and context.execute_async_v3(self.stream.handle)

    def __exit__(self, *exception: Any) -> None:
        # All of these must be freed while the CUDA context is current, and pycuda aborts without the pop.
        self.host, self.device, self.events = {}, {}, []
        self.context = self.engine = self.runtime = self.stream = None
        self.cuda_context.pop()


def agreement(wanted: Any, found: Any, sort_axis: Optional[int] = None) -> Tuple[float, float]:
    """Return the signal-to-noise ratio in dB, and the share of equal values."""
    import numpy as np

    if wanted.shape != found.shape:
        return -150.0, 0.0
    if sort_axis is not None:  # Rounding reorders the rows after a TopK.
        wanted, found = np.sort(wanted, sort_axis), np.sort(found, sort_axis)
    finite = np.isfinite(wanted)
    wanted, found = wanted[finite].astype(np.float64), found[finite].astype(np.float64)
    if np.array_equal(wanted, found):
        return 150.0, 1.0
    signal, noise = wanted.var() or np.mean(wanted**2), np.mean((wanted - found) ** 2)
    ratio = 10 * np.log10(signal / noise) if signal and np.isfinite(noise) else -150.0
    return float(ratio), float(np.mean(wanted == found))


def read_probe() -> Tuple[Dict[str, Any], Dict[str, Any], Dict[str, Any]]:
    """Return the content of spec.json, the probe's inputs, and the float model's outputs for them."""
    np = libraries()[0]
    try:
        spec = json.loads((HERE / "spec.json").read_text(encoding="utf-8"))
        with np.load(str(HERE / "probe.npz")) as probe:
            feeds, wanted = (
                {one["name"]: probe[f"0/{side}/{one['name']}"] for one in spec[f"{side}s"]}
                for side in ("input", "output")
            )
    except Exception as error:  # NumPy, zipfile and json each raise their own.
        raise Failure(2, f"The probe cannot be read ({error}). Copy the whole folder again.") from error
    return spec, feeds, wanted


def check(path: Path, precision: Optional[str], runs: int) -> int:
    spec, feeds, wanted = read_probe()
    if not path.is_file():
        raise Failure(2, f"There is no engine at '{path}'. Run build-engine.sh first.")
    with Engine(path) as engine:
        found = engine.run(feeds)
        times = []
        for _ in range(WARM_UP_RUNS + runs):
            engine.run(feeds)
            times.append(engine.gpu_ms)
    if set(found) != set(wanted):
        raise Failure(2, f"The engine gives {sorted(found)}. Use the engine that was built in this folder.")
    status = 0
    for name, limits in spec["limits"].items():
        least_db, least_share = limits[precision or spec["precision"]]
        db, share = agreement(wanted[name], found[name], limits["sort_axis"])
        is_right = db >= least_db or (wanted[name].dtype.kind != "f" and share >= least_share)
        verdict = "right" if is_right else "WRONG"
        print(f"Output {name!a}: {verdict}, {db:.0f} dB from the float model's (needs {least_db:.0f})")
        status = status if is_right else 1
    for name in sorted(set(wanted) - set(spec["limits"])):
        print(f"Output {name!a}: not checked, as its size depends on the data")
    print(f"GPU time: {sorted(times[WARM_UP_RUNS:])[runs // 2]:.3f} ms, the median of {runs} runs")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description="Check an engine against the probe, and time it.")
    parser.add_argument("engine", nargs="?", type=Path, default=HERE / "model.engine")
    parser.add_argument("--precision", choices=["int8", "fp16", "fp32"], help="default: the bundle's")
    parser.add_argument("--runs", type=int, default=100, help="timed runs (default: 100)")
    parser.add_argument("--ready", action="store_true", help="only check that the libraries and probe load")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    try:
        if arguments.ready:
            read_probe()
            return 0
        return check(arguments.engine, arguments.precision, arguments.runs)
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        return failure.status
    except Exception as error:  # pycuda's and TensorRT's. Status 1 would claim that the outputs are wrong.
        print(f"error: The engine cannot run: {error}. Check the GPU's free memory.", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
