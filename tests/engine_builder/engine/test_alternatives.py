"""Alternative plans are stored as differences, and restored exactly."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from engine_builder.engine.alternatives import alternative_path, read_alternative, unpacked, write_alternative
from engine_builder.ir.export import serialize
from engine_builder.ir.load import load_graph
from quantrt.bundle import FLOAT_MODEL, MODEL, Bundle
from quantrt.bundle.manifest import AlternativePlan
from quantrt.errors import InputError


@pytest.fixture
def bundle(tmp_path):
    return Bundle.open(shutil.copytree(Path(__file__).parents[2] / "fixtures/format1/bundle", tmp_path / "b"))


def store(bundle, graph):
    manifest, digest = bundle.manifest, write_alternative(graph, bundle.path, "faster")
    return AlternativePlan(
        label="faster", sha256=digest, coverage=manifest.coverage, accuracy=manifest.accuracy
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_change_of_weights_or_scales_is_restored_exactly(bundle, seed):
    graph, rng = load_graph(bundle.model_path), np.random.default_rng(seed)
    weights = [n for n in graph.nodes if n.op == "QuantizeLinear" and isinstance(n.inputs[0], gs.Constant)]
    for index, node in enumerate(weights):
        values, scales = node.inputs[:2]
        scales.values = scales.values * np.float32(rng.choice([1, 0.3, 1.1]))
        step = scales.values.reshape(-1, *[1] * (values.values.ndim - 1))
        near = (np.rint(values.values / step) + rng.integers(-1, 2, values.shape)).clip(-128, 127)
        codes = [near, rng.integers(-128, 128, values.shape), rng.normal(0, 50, values.shape)][
            (seed + index) % 3
        ]
        values.values = codes.astype(np.float32) * step + np.float32(0)

    assert read_alternative(bundle.path, store(bundle, graph)) == onnx.load_from_string(serialize(graph))


def test_shared_weights_are_not_stored_again_and_the_builder_gets_the_plan(bundle):
    plan = store(bundle, load_graph(bundle.path / FLOAT_MODEL))
    bundle.manifest.alternatives.append(plan)

    assert alternative_path(bundle.path, "faster").stat().st_size < (bundle.path / MODEL).stat().st_size / 8
    with unpacked(bundle) as own, unpacked(bundle.with_alternative("faster")) as other:
        assert own.path == bundle.path
        assert serialize(load_graph(other.model_path)) == serialize(load_graph(bundle.path / FLOAT_MODEL))


def test_a_damaged_plan_or_another_float_graph_is_refused(bundle):
    plan = store(bundle, load_graph(bundle.path / FLOAT_MODEL))
    shutil.copyfile(bundle.model_path, bundle.path / FLOAT_MODEL)
    with pytest.raises(InputError, match=r"float\.onnx' is missing or is not"):
        read_alternative(bundle.path, plan)
    alternative_path(bundle.path, "faster").write_bytes(b"x")
    with pytest.raises(InputError, match=r"faster\.diff\.gz' is missing or is not"):
        read_alternative(bundle.path, plan)
    with pytest.raises(ValueError, match="label"):
        AlternativePlan.model_validate(plan.model_dump() | {"label": "../up"})
