"""What the fake TensorRT's runtime does: ONNX Runtime on the bound addresses of the CUDA double.

So a wrong, small or freed buffer gives a wrong answer or a refusal, as it would on a GPU.
"""

import base64
import ctypes
import functools
import json
import math
import os
import threading
import types
import weakref

import numpy as np

from tests.doubles import trt_cupy
from tests.doubles.trt_faults import fails, scripted

_ILLEGAL_ADDRESS = 700
ACTIVATION_BYTES = 1 << 20
# The profile and the input shapes of each launch in this process.
LAUNCHES = []
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16"}
_ONNX_NAMES = {"tensor(float)": "float32"}


@functools.cache
def cuda_double():
    return ctypes.CDLL("libcuda.so.1")


def _session(model):
    """FAKE_TENSORRT_ROUNDS=1 rounds each Conv's result to FP16, as a correct FP16 engine does."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if os.environ.get("FAKE_TENSORRT_ROUNDS"):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = _rounded(model)
    return onnxruntime.InferenceSession(model, options)


def _rounded(data):
    import onnx

    model, nodes = onnx.load_from_string(data), []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "Conv":
            name, node.output[0] = node.output[0], f"{node.output[0]}/exact"
            nodes.append(onnx.helper.make_node("Cast", [f"{name}/exact"], [f"{name}/rounded"], to=10))
            nodes.append(onnx.helper.make_node("Cast", [f"{name}/rounded"], [name], to=1))
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model.SerializeToString()


def _activation_bytes(plan):
    """FAKE_TENSORRT_IMAGE_MIB is what each image of the largest batch adds."""
    image_mib = int(os.environ.get("FAKE_TENSORRT_IMAGE_MIB", 0))
    return ACTIVATION_BYTES + (image_mib and plan["profile"]["pixels"][2][0] * image_mib << 20)


def _profiles(plan):
    return [plan["profile"], *plan.get("other_profiles", ())]


class Logger:
    def __init__(self, min_severity):
        pass


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        if fails("deserialize_cuda_engine", self._logger):
            return None
        data = bytes(serialized_engine)
        plan = json.loads(data) if data.startswith(b"{") else {}
        if plan.get("built_by") != [self._trt.__name__, self._trt.__version__]:
            self._logger.log(self._logger.ERROR, "The engine plan file is not compatible with this version")
            return None
        return self._new("ICudaEngine", plan=plan, logger=self._logger, contexts=[], dla_core=self.DLA_core)


class EngineInspector:
    def get_engine_information(self, format):
        phrases = {
            "Int8": "Thirty-two wide channel vectorized row major Int8 format",
            "Float": "Row major FP32",
            "Half": "Channel major FP16 format where channel % 8 == 0",
        }
        kernels = [("CaskConvolution", *kernel) for kernel in self._plan["kernels"]]
        layers = [
            {"Name": name, "LayerType": kind, "Inputs": [{"Format/Datatype": phrases[datatype]}]}
            for kind, name, datatype in [*kernels, ("Reformat", "copy", "Int8")]
        ]
        return json.dumps({"Layers": layers if self._plan["detailed"] else [one["Name"] for one in layers]})


class ICudaEngine:
    num_io_tensors = property(lambda self: len(self._plan["types"]))
    num_optimization_profiles = property(lambda self: len(_profiles(self._plan)))
    device_memory_size = device_memory_size_v2 = property(lambda self: _activation_bytes(self._plan))

    # The interface of TensorRT 7 and 8.
    num_bindings = num_io_tensors

    def get_binding_name(self, index):
        return self.get_tensor_name(index)

    def binding_is_input(self, index):
        return self.get_tensor_name(index) in self._plan["inputs"]

    def get_binding_shape(self, index):
        return self.get_tensor_shape(self.get_tensor_name(index))

    def get_binding_dtype(self, index):
        return self.get_tensor_dtype(self.get_tensor_name(index))

    def get_tensor_name(self, index):
        return sorted(self._plan["types"])[index]  # Not the model's order, which nothing promises.

    def get_tensor_dtype(self, name):
        return self._trt.DataType[self._plan["types"][name]]

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode["INPUT" if name in self._plan["inputs"] else "OUTPUT"]

    def get_tensor_shape(self, name):
        return tuple(self._plan["shapes"][name])

    def get_tensor_profile_shape(self, name, profile_index):
        return [tuple(shape) for shape in _profiles(self._plan)[profile_index][name]]

    def get_tensor_format(self, name):
        return types.SimpleNamespace(name="LINEAR")

    def get_tensor_location(self, name):
        return self._trt.TensorLocation.DEVICE

    def create_engine_inspector(self):
        return self._new("EngineInspector", plan=self._plan)

    def create_runtime_config(self):
        return self._new("IRuntimeConfig")

    def create_execution_context(self, given=None):
        is_user_managed = getattr(given, "name", None) == "USER_MANAGED"
        runtime_config = None if is_user_managed else given
        if fails("create_execution_context", self._logger):
            return None
        dynamic = any(-1 in self._plan["shapes"][name] for name in self._plan["inputs"])
        if dynamic and self._contexts and self._trt.__version__.startswith("8."):
            raise RuntimeError("Profile 0 has been chosen by another IExecutionContext")
        if self._plan["dla_core"] not in (-1, self._dla_core):
            raise RuntimeError("The runtime's DLA core was not set")
        self._contexts.append(None)
        if len(self._contexts) == 1:
            self._session, self._known_shapes = _session(base64.b64decode(self._plan["model"])), {}
        state = {
            "plan": self._plan,
            "logger": self._logger,
            "session": self._session,
            "profile": 0,
            "memory": 0 if is_user_managed else None,
            "shapes": {} if dynamic else {n: tuple(self._plan["shapes"][n]) for n in self._plan["inputs"]},
            "addresses": {},
            "kernels": [],
            "warm": False,
            "known_shapes": self._known_shapes,
            "config": runtime_config and weakref.ref(runtime_config),  # As in the binding, it is not kept.
        }
        return self._new("IExecutionContext", thread=threading.current_thread(), **state)


class IExecutionContext:
    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = profile_index, {}
        return profile_index < len(_profiles(self._plan))

    def set_device_memory(self, memory, size):
        self._memory = memory if size >= ACTIVATION_BYTES else 0

    def set_input_shape(self, name, shape):
        low, _, high = _profiles(self._plan)[self._profile][name]
        if fails("set_input_shape", self._logger):
            return False
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            return self._refuse(f"The shape of {name} is outside the profile")
        self._shapes[name], self._warm = tuple(shape), False
        return True

    def get_tensor_shape(self, name):
        """A size that differs between all zeros and all ones depends on the data, and is -1."""
        key = tuple(self._shapes.items())
        if key not in self._known_shapes:
            self._known_shapes[key] = [self._run({n: np.full(s, fill) for n, s in key}) for fill in (0, 1)]
        zeros, ones = (outputs[name].shape for outputs in self._known_shapes[key])
        return tuple(first if first == second else -1 for first, second in zip(zeros, ones, strict=True))

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return not fails("set_tensor_address", self._logger)

    def execute_async_v2(self, bindings, stream_handle):
        self._addresses = dict(zip(sorted(self._plan["types"]), bindings, strict=True))
        return self.execute_async_v3(stream_handle)

    def execute_async_v3(self, stream_handle):
        if fails("execute_async_v3", self._logger):
            return False
        if self._memory == 0:
            return self._refuse("The context has no activation memory")
        if os.environ.get("FAKE_TENSORRT_CUPY"):
            return trt_cupy.launch(stream_handle, self._shapes, self._addresses)
        if threading.current_thread() is not self._thread or not cuda_double().double_context_depth():
            return self._refuse("Called from another thread, or with no CUDA context")
        if not stream_handle:
            return self._refuse("Called on the default stream")
        stream = ctypes.c_void_p(stream_handle)
        if cuda_double().double_is_capturing(stream) and (not self._warm or fails("capture", self._logger)):
            return self._refuse("operation not permitted when stream is capturing")
        if self._config and self._config() is None:
            return self._refuse("The runtime configuration has been freed")
        self._warm = True
        # Shapes and addresses are fixed now, as in a launch; the data are read when the stream gets there.
        work = functools.partial(self._compute, dict(self._shapes), dict(self._addresses))
        self._kernels.append(ctypes.CFUNCTYPE(ctypes.c_int)(work))
        for index, (name, _) in enumerate(
            self._plan["kernels"] if self.profiler and not self._config else ()
        ):
            self.profiler.report_layer_time(name, 1.0)
            self.profiler.report_layer_time(
                f"Reformatting CopyNode for Input Tensor 0 to {name}", index + 1.0
            )
        return cuda_double().double_launch(stream, self._kernels[-1]) == 0

    def get_runtime_config(self):
        return self._config and self._config()

    def _compute(self, shapes, addresses):
        fault, script = os.environ.get("FAKE_TENSORRT_FAULT"), scripted(self._plan.get("kind"))
        if "ms" in script:
            cuda_double().double_pass_time(script["ms"] - 1)  # Reaching the next event takes one.
        LAUNCHES.append((self._profile, shapes))
        if shapes != self._shapes or addresses != self._addresses:  # A graph holds its context's old state.
            return _ILLEGAL_ADDRESS
        if self._memory and not cuda_double().double_holds(
            ctypes.c_void_p(self._memory), ctypes.c_size_t(ACTIVATION_BYTES)
        ):
            return _ILLEGAL_ADDRESS
        if (slow := os.environ.get("FAKE_TENSORRT_SLOW_OP")) and self._has_operator(slow):
            cuda_double().double_delay(4)
        if fault == "kernel:wrong-in-batches" and self._profile:
            fault = "kernel:wrong"
        try:
            feeds = {name: self._device_array(name, shape, addresses) for name, shape in shapes.items()}
            for name, array in self._run(feeds).items():
                array = array * script.get("gain", 1) if array.dtype.kind == "f" else array
                if fault == "kernel:shuffled" and array.shape[-1] == 4:  # Boxes part from their scores.
                    array = np.roll(array, 1, axis=-2)
                self._device_array(name, array.shape, addresses)[...] = (
                    0 if fault == "kernel:wrong" else array
                )
        except RuntimeError:
            return _ILLEGAL_ADDRESS
        return _ILLEGAL_ADDRESS if fault == "kernel:crash" else 0

    def _has_operator(self, op):
        import onnx

        return any(
            node.op_type == op
            for node in onnx.load_from_string(base64.b64decode(self._plan["model"])).graph.node
        )

    def _run(self, feeds):
        types = {one.name: _ONNX_NAMES.get(one.type, one.type[7:-1]) for one in self._session.get_inputs()}
        names = [output.name for output in self._session.get_outputs()]
        outputs = self._session.run(names, {name: array.astype(types[name]) for name, array in feeds.items()})
        return dict(zip(names, outputs, strict=True))

    def _device_array(self, name, shape, addresses):
        kind = self._plan["types"][name]
        dtype, address = np.dtype(_NUMPY_NAMES.get(kind, kind.lower())), addresses[name]
        nbytes = math.prod(shape) * dtype.itemsize
        if address % 256 or not cuda_double().double_holds(ctypes.c_void_p(address), ctypes.c_size_t(nbytes)):
            raise RuntimeError(f"an illegal memory access was encountered at '{name}'")
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)

    def _refuse(self, reason):
        self._logger.log(self._logger.ERROR, reason)
        return False
