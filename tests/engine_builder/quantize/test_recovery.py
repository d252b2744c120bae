"""Each step on a network with the fault that it is meant for."""

from dataclasses import replace

import numpy as np
import pytest

from engine_builder.data.samples import open_samples
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.operators import input_channel_axis
from engine_builder.quantize.calibration.statistics import collect_statistics
from engine_builder.quantize.cost import predict_cost
from engine_builder.quantize.placement import place
from engine_builder.quantize.plan import Plan, make_plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.recovery.bias import bias_offsets
from engine_builder.quantize.recovery.equalize import equalize, find_equalizations
from engine_builder.quantize.recovery.fallback import choose_float_layers, measure_sensitivity
from engine_builder.quantize.recovery.rounding import learn_rounding
from engine_builder.quantize.recovery.search import SearchSettings, solve
from engine_builder.quantize.recovery.tradeoff import Step, cut_curve
from quantrt.options import Effort, Method
from tests import networks
from tests.graphs import built, change_names, feeds_for, int8_layers, lifted, model_of, normal, ops, run, sqnr
from tests.networks import Network


def planned(source, samples):
    model = lifted(source)
    placement, nodes = place(model, can_measure=True), {node.name: node for node in model.graph.nodes}
    axes = {
        nodes[e.node].inputs[e.slot].name: input_channel_axis(nodes[e.node]) for e in placement.activations
    }
    statistics = collect_statistics(model.graph, axes, samples)
    return model, make_plan(model, placement, statistics, Method.MINMAX), statistics


def lopsided(activation, group):
    """One channel is 300 times as wide as the others, and the next layer's weights undo that."""
    net = Network()
    output = net.conv(net.conv("x", 8, activation=activation), 8, group=group, activation=None)
    first, second = (values for values in net.constants.values() if np.ndim(values) == 4)
    first[0] *= 300
    second[: 8 // group, 0] /= 300
    return net.model(output)


@pytest.mark.parametrize(
    ("activation", "group", "muls"), [("Relu", 1, 0), ("LeakyRelu", 8, 0), ("SiLU", 8, 2), ("SiLU", 2, 2)]
)
def test_equalization_recovers_a_wide_channel_and_folds_where_it_can(activation, group, muls, tmp_path):
    source = lopsided(activation, group)
    plain, _ = built(source, tmp_path, recovery=False)
    result, manifest = built(source, tmp_path)
    assert sqnr(run(source), run(plain)) < 15 and sqnr(run(source), run(result)) > 30
    assert (ops(result).count("Mul"), len(int8_layers(result))) == (muls, 2)
    assert "equalize_channels" in change_names(manifest)


@pytest.mark.parametrize("seed", range(20))
def test_equalization_is_exact(seed):
    source = networks.make(lambda net: net.classify(networks.random_network(net)), seed)
    model, plan, statistics = planned(source, [feeds_for(source, index) for index in range(4)])
    found = find_equalizations(model, plan, statistics)
    equalize(model, found)
    assert len(found) >= 3
    assert sqnr(run(source), run(model.graph)) > 100


@pytest.mark.parametrize("product", ["y = Gemm<alpha=2.0>(x, w)", "y = Gemm<transB=1>(x, w, b)"])
def test_bias_correction_removes_the_mean_error(product):
    source = model_of(
        f"g (float[64,32] x) => (float[64,32] y) {{ {product} }}", w=normal(32, 32), b=normal(32)
    )
    samples = [{"x": 5 + normal(64, 32, seed=seed, spread=0.1)} for seed in range(4)]
    model, plan, _ = planned(source, samples)
    corrected = Plan(plan.activations, plan.weights, bias_offsets=bias_offsets(model, plan, samples[1:]))
    before, after = (
        sqnr(run(source, samples[0]), run(portable_graph(model, p), samples[0])) for p in (plan, corrected)
    )
    assert after > before + 6


@pytest.mark.parametrize("group", [1, 2, 8])
def test_learned_rounding_beats_the_nearest_on_smooth_inputs(group):
    net = Network(channels=8)
    source = net.model(net.conv("x", 8, group=group, activation=None))
    samples = [{"x": normal(1, 8, 16, 16, seed=seed).cumsum(2).cumsum(3)} for seed in range(33)]
    model, plan, _ = planned(source, samples)
    learned = learn_rounding(model, plan, samples[1:])
    graphs = (portable_graph(model, Plan(weights=weights)) for weights in (plan.weights, learned))
    before, after = (sqnr(run(source, samples[0]), run(graph, samples[0])) for graph in graphs)
    assert after > before + 2


def chain_with_a_planted_outlier(side=16):
    """Conv4's input has one place 500 times as large as the rest, which no channel factor can mend."""
    net, spike = Network(channels=8, side=side), np.zeros((1, 1, side, side))
    spike[..., 0, 0] = 500
    x = "x"
    for index in range(12):
        if index == 3:
            x = net.conv(net.op("Add", x, net.constant(spike)), 8, 1, activation=None)
            x = net.op("Mul", x, net.constant(1.0 * (spike == 0)))
        else:
            x = net.conv(x, 8, 1, activation=None)
    for name, values in net.constants.items():
        if np.shape(values) == (8, 8, 1, 1):
            net.constants[name] = np.linalg.qr(values[..., 0, 0])[0][..., None, None]
    return net.model(x)


@pytest.mark.parametrize("effort", list(Effort))
def test_only_the_sensitive_layer_returns_to_float(effort, tmp_path):
    source = chain_with_a_planted_outlier()
    result, manifest = built(source, tmp_path, effort=effort, method=Method.MINMAX)
    assert list(manifest.coverage.float_layers) == ["Conv4"]
    assert sqnr(run(source), run(result)) > 25


def test_the_method_is_chosen_by_measurement(tmp_path):
    source = chain_with_a_planted_outlier(side=128)
    _, manifest = built(source, tmp_path, recovery=False)
    assert manifest.calibration.method == "percentile"
    assert (
        manifest.output_sqnr_db
        > built(source, tmp_path, recovery=False, method=Method.MSE)[1].output_sqnr_db + 6
    )


def twenty_layers():
    net, x = Network(), "x"
    for _ in range(20):
        x = net.conv(x, 3, activation=None)
    return lifted(net.model(x)).graph, {f"Conv{index}": 1 for index in range(20)}


def test_float_layers_stay_within_a_tenth_of_the_work_and_prefer_a_run():
    graph, work = twenty_layers()
    harms = {"Conv5": 10, "Conv6": 3, "Conv12": 3.5, "Conv15": 3.2}
    assert choose_float_layers(graph, harms, work, set(), excess=1) == ["Conv5", "Conv6"]
    assert choose_float_layers(graph, harms, work, set(), excess=0.3) == ["Conv5"]
    assert choose_float_layers(graph, harms, work | {"Conv5": 99}, set(), excess=0.1) == ["Conv12"]


def test_with_few_trials_the_worst_node_is_still_found():
    true, tried = {f"n{index}": 9.0 if index == 137 else 0.01 for index in range(200)}, []
    harms = measure_sensitivity(
        list(true), lambda nodes: tried.append(nodes) or sum(map(true.get, nodes)), trials=40
    )
    assert (max(harms, key=harms.get), harms["n137"]) == ("n137", pytest.approx(9))
    assert len(tried) < 60


@pytest.mark.parametrize(("rate", "taken"), [(0, 4), (0.5, 3), (2, 1), (1000, 1)])
def test_the_curve_is_cut_where_a_step_stops_paying(rate, taken):
    # The first is decisive. The second pays only because it makes the third free.
    curve = [
        Step(gain=gain, cost=cost) for gain, cost in ((0.9, 0.5), (0.005, 0.02), (0.01, 0), (0.001, 0.01))
    ]
    assert len(cut_curve(curve, 1.0, 0.0, rate)) == taken


def test_the_curve_is_cut_at_the_aim():
    assert len(cut_curve([Step(gain=0.1, cost=0.01)] * 9, 1.0, 0.75, 1)) == 3


def test_reconstruction_makes_up_for_a_clipped_input():
    net = Network(channels=8)
    source = net.model(last := net.conv("x", 8, 1, activation=None))
    samples = [feeds_for(source, seed) for seed in range(9)]
    model, plan, _ = planned(source, samples)
    narrow = {edge: replace(entry, scale=entry.scale / 6) for edge, entry in plan.activations.items()}
    plan = Plan(narrow, plan.weights)
    learned = Plan(narrow, learn_rounding(model, plan, samples[1:]))
    before, after = (sqnr(run(source), run(portable_graph(model, each))) for each in (plan, learned))
    assert last in learned.nodes and after > before + 1


def test_alternatives_trade_accuracy_against_bytes(tmp_path):
    """Six layers each hide one wide channel, each less than the one before, behind a SiLU."""
    net, x = Network(channels=32, side=8), "x"
    for _ in range(16):
        x = net.conv(x, 32, 1, activation="SiLU")
    weights = [values for values in net.constants.values() if np.ndim(values) == 4]
    for index, width in enumerate((60, 30, 15, 10, 8, 6)):
        weights[2 * index][0] *= width
        weights[2 * index + 1][:, 0] /= width
    source = net.model(x)
    np.savez(tmp_path / "data.npz", x=np.stack([feeds_for(source, seed)["x"] for seed in range(12)]))
    model, work = lifted(source), {node.name: 1 for node in source.graph.node if node.op_type == "Conv"}
    samples = open_samples(tmp_path / "data.npz", [tensor_spec(model.graph.inputs[0])], None)
    solution = solve(model, model.graph, samples, None, work, SearchSettings())
    points = {label: rest for label, *rest in [*solution.alternatives, ("", solution.model, solution.plan)]}
    graphs = [portable_graph(*points[label]) for label in ("faster", "", "more-accurate") if label in points]
    assert len(graphs) > 1
    decibels = [sqnr(run(source), run(graph)) for graph in graphs]
    costs = [predict_cost(graph).bytes for graph in graphs]
    assert decibels == sorted(set(decibels)) and costs == sorted(set(costs))


def test_the_curve_is_cut_before_the_limit_on_bytes():
    assert len(cut_curve([Step(gain=0.1, added_bytes=0.01)] * 5, 1.0, 0.0, 1, spare_bytes=0.025)) == 2


@pytest.mark.parametrize(
    ("gain", "cost", "decisive"), [(0.3, 0.01, True), (0.3, 0.1, False), (0.9, 0.5, True), (0.2, 0, False)]
)
def test_a_large_gain_is_decisive_if_it_is_cheap_or_rescues_the_model(gain, cost, decisive):
    assert Step(gain=gain, cost=cost).is_decisive(distortion=1.0, aim=0.1) == decisive
