import functools
import operator

import numpy as np
import pytest

from engine_builder.data.samples import open_samples
from engine_builder.ir.export import tensor_spec
from engine_builder.quantize.calibration import store
from engine_builder.quantize.calibration.methods import choose_range
from engine_builder.quantize.calibration.statistics import TensorStatistics, collect_statistics
from quantrt.errors import InputError
from quantrt.options import Method
from tests.graphs import graph_of, normal


def statistics_of(samples):
    return functools.reduce(operator.add, map(TensorStatistics.of, samples))


@pytest.fixture(scope="module")
def long_tailed():
    return np.random.default_rng(0).laplace(size=(32, 2, 8192)).astype(np.float32)


def test_min_max_and_percentile(long_tailed):
    statistics = statistics_of(long_tailed)
    assert choose_range(statistics, Method.MINMAX) == np.abs(long_tailed).max()
    assert choose_range(statistics, Method.PERCENTILE) == pytest.approx(
        np.percentile(np.abs(long_tailed), 99.99), rel=0.01
    )


def test_mse_is_as_good_as_a_search_on_the_values(long_tailed):
    def error(limit):
        return np.mean((np.rint(long_tailed * 127 / limit).clip(-127, 127) * limit / 127 - long_tailed) ** 2)

    chosen = choose_range(statistics_of(long_tailed), Method.MSE)
    assert error(chosen) < 1.02 * min(map(error, np.linspace(5, 14, 30))) < error(np.abs(long_tailed).max())


def test_entropy_clips_a_long_tail_and_not_a_flat_distribution(long_tailed):
    assert 5 < choose_range(statistics_of(long_tailed), Method.ENTROPY) < 0.95 * np.abs(long_tailed).max()
    flat = np.random.default_rng(0).uniform(-3, 3, (8, 1, 50000)).astype(np.float32)
    assert choose_range(statistics_of(flat), Method.ENTROPY) > 2.9


@pytest.mark.parametrize("method", list(Method))
def test_a_dead_tensor_has_no_range(method):
    assert choose_range(statistics_of(np.zeros((3, 2, 9), np.float32)), method) == 0


def test_order_does_not_matter_and_size_does_not_grow(long_tailed):
    once, backwards, often = (
        statistics_of(data) for data in (long_tailed, long_tailed[::-1], [*long_tailed] * 5)
    )
    np.testing.assert_array_equal(once.histogram().counts, backwards.histogram().counts)
    assert (len(often.peaks), len(often.counts_by_exponent)) == (
        len(once.peaks),
        len(once.counts_by_exponent),
    )


def test_a_tensor_that_overflows_is_named():
    graph = graph_of("g (float[1,4] x) => (float[1,4] y) { y = Exp(x) }")
    with pytest.raises(InputError, match="'y' becomes NaN or infinite"):
        collect_statistics(graph, {"y": 1}, [{"x": np.full((1, 4), 999, np.float32)}])


def test_the_store_is_keyed_by_the_weights_and_written_only_on_success(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def observe(factor, data):
        graph = graph_of("g (float[1,4,3] x) => (float[1,4,3] y) { y = Mul(x, k) }", k=factor)
        np.save(tmp_path / "d.npy", data)
        samples = open_samples(tmp_path / "d.npy", [tensor_spec(graph.inputs[0])], None)
        return store.cached_statistics(graph, {"y": 1}, samples)["y"]

    data = normal(6, 4, 3)
    with pytest.raises(InputError):
        observe(1.0, np.concatenate([data, data * np.nan]))
    assert not list(tmp_path.glob("cache/**/*.np*"))
    first = observe(1.0, data)
    (entry,) = tmp_path.glob("cache/**/*.npz")
    assert observe(2.0, data).peak == 2 * first.peak
    entry.write_bytes(entry.read_bytes()[:100])
    assert observe(1.0, data).peak == first.peak
    monkeypatch.delattr(store, "collect_statistics")
    again = observe(1.0, data)
    np.testing.assert_array_equal(again.histogram().counts, first.histogram().counts)
    np.testing.assert_array_equal(again.channel_sums, first.channel_sums)
