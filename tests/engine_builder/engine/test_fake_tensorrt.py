"""The fake must refuse what the real version would, or the tests that run on it prove nothing."""

import types

import pytest

from tests.doubles import trt_builder, trt_surface


def fake(version):
    trt = types.ModuleType("tensorrt")
    trt_surface.install(trt, version, trt_builder)
    return trt


@pytest.mark.parametrize(("version", "old"), [("8.5", True), ("11.4", False)])
def test_members_follow_the_version(version, old):
    trt = fake(version)
    assert hasattr(trt.BuilderFlag, "INT8") == old
    assert hasattr(trt.ICudaEngine, "num_bindings") == old
    assert hasattr(trt.DataType, "INT64") != old


def test_wrong_calls_and_attributes_are_refused():
    trt = fake("10.3")
    builder = trt.Builder(trt.ILogger())
    config = builder.create_builder_config()
    for call in (
        lambda: trt.Builder("log"),
        lambda: builder.create_network(flag=0),
        lambda: config.set_flag(1),
    ):
        with pytest.raises(TypeError, match="incompatible arguments"):
            call()
    for name in ("max_workspace_size", "num_optimization_profiles"):
        with pytest.raises(AttributeError):
            setattr(config, name, 1)
