"""What the fake TensorRT's parser and builder do. A plan is JSON: the ONNX model and how it was built."""

import base64
import json
import os

from tests.doubles.trt_calibration import calibrate
from tests.doubles.trt_faults import fails

TYPE_NAMES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}


def init_libnvinfer_plugins(logger, namespace):
    return True


class ILogger:
    def __init__(self):
        pass


class IProfiler:
    __init__ = ILogger.__init__


class IProgressMonitor:
    __init__ = ILogger.__init__


class IInt8EntropyCalibrator2:
    def __init__(self):
        self._algorithm = "EntropyCalibration2"


class IInt8MinMaxCalibrator:
    def __init__(self):
        self._algorithm = "MinMaxCalibration"


class ITimingCache:
    def serialize(self):
        return self._new("IHostMemory", data=self._data + b"timed;")


class Builder:
    """FAKE_TENSORRT_BOARD=nano has no INT8, and `xavier` two DLA cores, which run only convolutions."""

    platform_has_fast_int8 = property(lambda self: os.environ.get("FAKE_TENSORRT_BOARD") != "nano")
    num_DLA_cores = property(lambda self: 2 if os.environ.get("FAKE_TENSORRT_BOARD") == "xavier" else 0)

    def __init__(self, logger):
        if fails("Builder", logger):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger

    def create_network(self, flags=0):
        return self._new("INetworkDefinition", creation_flags=flags, layers=[], inputs=[])

    def create_builder_config(self):
        trt = self._trt
        defaults = {"DLA_core": -1, "profiling_verbosity": trt.ProfilingVerbosity.LAYER_NAMES_ONLY}
        defaults["logger"] = self._logger
        return self._new("IBuilderConfig", set={trt.BuilderFlag.TF32}, profiles=[], pools={}, **defaults)

    def create_optimization_profile(self):
        return self._new("IOptimizationProfile", shapes={})

    def build_serialized_network(self, network, config):
        in_int8 = sum(datatype == "Int8" for _, datatype in network._kernels)
        explicit = f"int8:{in_int8}" if in_int8 else "float"
        kind = "implicit" if getattr(config, "int8_calibrator", None) else explicit
        if fails("build_serialized_network", self._logger, kind):
            return None
        flags = sorted(flag.name for flag in config._set)
        profile = config._profiles[0]._shapes if config._profiles else {}
        calibrator = getattr(config, "int8_calibrator", None)
        scales = calibrate(calibrator, self._trt.__version__, network, profile) if calibrator else None
        if scales is not None:
            network._kernels = [
                (name, "Int8" if tensors <= set(scales) and name not in network._pinned() else datatype)
                for (name, datatype), tensors in zip(network._kernels, network._kernel_tensors, strict=True)
            ]
        if fault := self._fault(network, flags, profile, scales):
            self._logger.log(self._logger.ERROR, fault)
            return None
        self._tell_progress(network, config)
        for name, datatype in network._kernels:
            line = f"Name: {name}, LayerType: correlation, Inputs: [ {{ Name: x, Datatype: {datatype} }}]"
            if self._trt.__name__ == "tensorrt_rtx":
                self._logger.log(self._logger.VERBOSE, f"Layers:\n{line}")
        plan = {
            "built_by": [self._trt.__name__, self._trt.__version__],
            "model": base64.b64encode(network._model).decode(),
            "kind": kind,
            "flags": flags,
            "profile": profile,
            "other_profiles": [one._shapes for one in config._profiles[1:]],
            "types": network._types,
            "inputs": [tensor.name for tensor in network._inputs],
            "shapes": network._shapes,
            "scales": scales,
            "pinned": network._pinned(),
            "dla_core": config.DLA_core,
            "workspace": config._pools.get(self._trt.MemoryPoolType.WORKSPACE),
            "timings": config._timings._data.decode(),
            "kernels": network._kernels,
            "detailed": config.profiling_verbosity.name == "DETAILED",
        }
        return self._new("IHostMemory", data=json.dumps(plan).encode())

    def _tell_progress(self, network, config):
        if monitor := getattr(config, "progress_monitor", None):
            monitor.phase_start("Building engine", None, 2)
            assert monitor.step_complete("Building engine", 0) is True
            monitor.phase_finish("Building engine")
        kernels = dict(network._kernels)
        for layer in network._layers if config.DLA_core >= 0 else ():
            place = "[DlaLayer]" if layer.name in kernels else "[GpuLayer] POINTWISE:"
            self._logger.log(self._logger.INFO, f"{place} {layer.name}")

    def _fault(self, network, flags, profile, scales):
        has_qdq = any(layer.type.name == "DEQUANTIZE" for layer in network._layers)
        if hasattr(self._trt.BuilderFlag, "INT8") and (has_qdq or scales is not None) != ("INT8" in flags):
            return (
                "int8 is not configured in the builder" if has_qdq else "no calibrator or scales were given"
            )
        if "INT8" in flags and not self.platform_has_fast_int8:
            return "this platform has no INT8 kernels"
        for name, datatype in network._kernels:
            if datatype == "Int8" and name in os.environ.get("FAKE_TENSORRT_NO_KERNEL", "").split(","):
                return f"10: Could not find any implementation for node w + {name} + PWN(act)."
        if any(-1 in tensor.shape and tensor.name not in profile for tensor in network._inputs):
            return "Network has dynamic or shape inputs, but no optimization profile has been defined."
        return None


class IHostMemory:
    def __bytes__(self):
        return self._data


class INetworkDefinition:
    num_inputs = property(lambda self: len(self._inputs))

    def get_input(self, index):
        return self._inputs[index]

    def _pinned(self):
        precisions = {layer.name: getattr(layer, "precision", None) for layer in self._layers}
        return {name: precision.name for name, precision in precisions.items() if precision}

    def get_flag(self, flag):
        return bool(self._creation_flags >> int(flag) & 1)

    def __len__(self):
        return len(self._layers)

    def __getitem__(self, index):
        return self._layers[index]


class OnnxParser:
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def get_error(self, index):
        return self._errors[index]

    def parse(self, model, path=None):
        import onnx

        trt, network, graph = self._trt, self._network, onnx.load_from_string(model).graph
        if trt.__version__.startswith("8.") and not network._creation_flags & 1:
            self._errors.append("This version of the ONNX parser only supports an explicit batch dimension")
        self._errors += [
            f"No importer registered for op: {node.op_type}" for node in graph.node if node.domain
        ]
        network._model = model
        network._types = {value.name: self._type_of(value) for value in (*graph.input, *graph.output)}
        network._shapes = {
            value.name: tuple(size.dim_value or -1 for size in value.type.tensor_type.shape.dim)
            for value in (*graph.input, *graph.output)
        }
        network._inputs += [
            self._new("ITensor", name=v.name, shape=network._shapes[v.name]) for v in graph.input
        ]
        kinds = {"QuantizeLinear": trt.LayerType.QUANTIZE, "DequantizeLinear": trt.LayerType.DEQUANTIZE}
        for node in graph.node:
            kind = kinds.get(node.op_type, trt.LayerType.IDENTITY)
            network._layers.append(self._new("ILayer", name=node.name, type=kind, num_outputs=1))
        dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        halves = {one.name for one in graph.initializer if one.data_type == onnx.TensorProto.FLOAT16}
        layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
        floats = {node.name: "Half" if node.input[1] in halves else "Float" for node in layers}
        network._kernels = [
            (node.name, "Int8" if dequantized.issuperset(node.input[:2]) else floats[node.name])
            for node in layers
        ]
        network._kernel_tensors = [{node.input[0], node.output[0]} for node in layers]
        return not self._errors

    def _type_of(self, value):
        name = TYPE_NAMES[value.type.tensor_type.elem_type]
        return name if hasattr(self._trt.DataType, name) else "INT32"  # 8.x has no INT64.


class ILayer:
    def get_output(self, index):
        return self._new("ITensor", dtype=self._trt.DataType.FLOAT, is_network_output=False)

    def set_output_type(self, index, dtype):
        pass


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        self._shapes[input] = [list(min), list(opt), list(max)]


class IBuilderConfig:
    num_optimization_profiles = property(lambda self: len(self._profiles))

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_flag(self, flag):
        self._set.add(flag)

    def clear_flag(self, flag):
        self._set.discard(flag)

    def get_flag(self, flag):
        return flag in self._set

    def create_timing_cache(self, serialized_timing_cache):
        return self._new("ITimingCache", data=bytes(serialized_timing_cache))

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._data.replace(b"timed;", b""):
            self._logger.log(self._logger.ERROR, "The timing cache is refused")
            return False
        self._timings = cache
        return True

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[pool] = pool_size

    def set_calibration_profile(self, profile):
        return True

    def _unset(self, *which):
        return 0

    # Polygraphy reads these only to print them.
    get_memory_pool_limit = get_tactic_sources = get_preview_feature = get_quantization_flag = _unset
