"""Usage: python dump_api.py MODULE > api/VERSION.json

Records the names, signatures and enum values of a real TensorRT binding. It needs no GPU.
"""

import importlib
import json
import re
import sys

CLASSES = """Builder IBuilderConfig INetworkDefinition IOptimizationProfile ITimingCache IHostMemory ITensor
ILayer OnnxParser ParserError Runtime ICudaEngine IExecutionContext EngineInspector IRuntimeConfig
IRuntimeCache IOutputAllocator IProfiler IProgressMonitor ILogger Logger IInt8Calibrator
IInt8EntropyCalibrator2 IInt8MinMaxCalibrator"""
ENUMS = """BuilderFlag NetworkDefinitionCreationFlag MemoryPoolType DataType DeviceType TensorIOMode
TensorLocation ProfilingVerbosity LayerInformationFormat LayerType TacticSource EngineCapability
PreviewFeature QuantizationFlag CalibrationAlgoType OnnxParserFlag CudaGraphStrategy
ExecutionContextAllocationStrategy ILogger.Severity"""
FUNCTIONS = "init_libnvinfer_plugins get_plugin_registry"


def is_recorded(class_name, member):
    if class_name == "INetworkDefinition" and member.startswith("add_"):
        return False  # Networks come from the ONNX parser.
    return not member.startswith("_") or member in ("__init__", "__len__", "__getitem__")


def parameters(signature):
    """'f(self: A, x: int = 0) -> B' gives 'x: int = 0'."""
    text = re.sub(r"\btensorrt\w*\.(tensorrt\w*\.)?| at 0x[0-9a-f]+", "", signature)
    # pybind11 names these two by where the running Python keeps them.
    text = re.sub(r"\b(?:collections\.abc|types)\.(Buffer|CapsuleType)\b", r"typing_extensions.\1", text)
    return re.sub(r"^self: [^,]*(, |$)", "", text[text.index("(") + 1 : text.rindex(") ->")])


def overloads(name, function):
    lines = (function.__doc__ or "").splitlines()
    lines = lines if "Overloaded function." in lines else lines[:1]
    return [parameters(line) for line in lines if re.match(rf"(\d+\. )?{name}\(.*\) ->", line)]


def describe(name, cls):
    bases = [base.__name__ for base in cls.__bases__ if base.__name__ != "pybind11_object"]
    methods, properties = {}, {}
    for member, value in sorted(vars(cls).items()):
        if not is_recorded(name, member):
            continue
        if isinstance(value, property):
            properties[member] = "r" * bool(value.fget) + "w" * bool(value.fset)
        elif callable(getattr(cls, member)) and not isinstance(value, type):
            methods[member] = overloads(member, getattr(cls, member))
    return {"bases": bases, "methods": methods, "properties": properties}


def dump(trt):
    def present(paths):
        for path in paths.split():
            found = trt
            for part in path.split("."):
                found = getattr(found, part, None)
            if found is not None:
                yield path, found

    return {
        "version": trt.__version__,
        "classes": {name: describe(name, cls) for name, cls in present(CLASSES)},
        "enums": {name: {k: int(v) for k, v in enum.__members__.items()} for name, enum in present(ENUMS)},
        "functions": {name: overloads(name, function) for name, function in present(FUNCTIONS)},
    }


def as_text(api):
    """One class or enum on each line, so that two versions can be compared with diff."""
    sections = [f'"version": {json.dumps(api["version"])}']
    for section in ("classes", "enums", "functions"):
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in api[section].items())
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(as_text(dump(importlib.import_module(sys.argv[1]))))
