import numpy as np
import pytest

from engine_builder.ir.float_model import Edge, FloatModel, Grid
from engine_builder.ir.fold import fold_constants, remove_identities
from engine_builder.normalize.passes.clamps import merge_clamps, remove_redundant_clamps, trim_saturations
from engine_builder.normalize.passes.layout import cancel_transposes, replace_tf_resize_mode
from tests.graphs import graph_of, ops, run

GRID = Grid(-1, 1, 0.1, "q")


def graph(text, opset=17, outputs="float[] y", **constants):
    return graph_of(f"g (float[1,3,4,5] x) => ({outputs}) {{ {text} }}", opset, **constants)


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
@pytest.mark.parametrize("factor", [0.5, 2.0, 3.0, 4.0])
def test_tensorflows_resize_mode(rounding, factor):
    mode = f'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}"'
    model = graph(f"y = Resize<{mode}>(x, roi, s)", 11, roi=np.zeros(0), s=[1, 1, factor, factor])
    before = run(model)
    assert replace_tf_resize_mode(model) == ["y"]
    np.testing.assert_array_equal(run(model), before)
    assert replace_tf_resize_mode(model) == []


@pytest.mark.parametrize(("back", "left"), [([0, 3, 1, 2], 0), ([0, 2, 3, 1], 2)])
def test_only_inverse_transposes_cancel(back, left):
    model = graph(
        f"t = Transpose<perm=[0,2,3,1]>(x)  r = LeakyRelu<alpha=0.2>(t)  y = Transpose<perm={back}>(r)"
    )
    before = run(model)
    cancel_transposes(FloatModel(model))
    assert ops(model).count("Transpose") == left
    np.testing.assert_array_equal(run(model), before)


@pytest.mark.parametrize("seed", range(40))
def test_clamp_rewrites_never_change_the_outputs(seed):
    rng, names, lines, limits = np.random.default_rng(seed), ["x"], [], {}
    for index in range(8):
        source, kind = names[-1] if rng.integers(4) else rng.choice(names), rng.integers(7)
        limits[f"low{index}"], limits[f"high{index}"] = -2 * rng.random(), 2 * rng.random()
        others = ["Relu({0})", "MaxPool<kernel_shape=[1,1]>({0})", "Neg({0})", "Add({0}, x)"]
        lines.append(
            f"t{index} = "
            + (others[kind] if kind < 4 else "Clip({0}, low{1}, high{1})").format(source, index)
        )
        names.append(f"t{index}")
    model = graph("  ".join(lines), outputs="float[] t7, float[] t3", **limits)
    float_model = FloatModel(
        model, saturations={node.name: GRID for node in model.nodes if node.op == "Clip"}
    )
    before = run(model)
    for rewrite in (
        remove_redundant_clamps,
        lambda m: trim_saturations(m, {}),
        lambda m: merge_clamps(m.graph),
    ):
        rewrite(float_model)
        np.testing.assert_array_equal(run(model), before)


@pytest.mark.parametrize(("scale", "left"), [(0.5 / 127, ["Neg"]), (2 / 127, ["Clip", "Neg"])])
def test_a_saturation_goes_only_if_the_q_after_it_is_as_tight(scale, left):
    model = FloatModel(graph("c = Clip(x, a, b)  y = Neg(c)", a=-1.0, b=1.0), saturations={"c": GRID})
    trim_saturations(model, {Edge("y", 0): scale})
    assert ops(model.graph) == left


def test_relu_and_clip_become_one_node():
    model = graph("r = Relu(x)  y = Clip(r, a, b)", a=-1.0, b=0.5)
    before = run(model)
    assert merge_clamps(model) == ["y"]
    assert ops(model) == ["Clip"]
    np.testing.assert_array_equal(run(model), before)


def test_constants_fold_and_outputs_keep_their_names():
    text = "k = Constant<value_float=2.0>()  m = Mul(k, k)  p = Mul(x, m) "
    text += "d = Dropout(p)  y = Identity(d)  z = Identity(y)"
    model = graph(text, outputs="float[] y, float[] z")
    before = run(model)
    assert fold_constants(model) == ["m"]
    assert remove_identities(model) == ["d", "y"]
    assert ops(model) == ["Mul", "Identity"]
    assert [output.name for output in model.outputs] == ["y", "z"]
    np.testing.assert_array_equal(run(model), before)
