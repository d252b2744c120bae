"""Build TensorRT engines from bundles. TensorRT itself is imported only in a child process."""

from engine_builder.engine.build import build_engine
from engine_builder.engine.choose import choose_builder
from engine_builder.engine.summary import describe_engine
from quantrt.runtime.tensorrt.engines import Builder, EngineRecord

__all__ = ["Builder", "EngineRecord", "build_engine", "choose_builder", "describe_engine"]
