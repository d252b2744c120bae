"""uint8 tensors, antialiased Resize and dummy input sizes."""

import numpy as np
import pytest

from engine_builder.checks.portable import portable_form_problems
from engine_builder.normalize.passes.antialias import expand_antialiased_resizes
from engine_builder.normalize.passes.input_size import resize_input
from engine_builder.normalize.passes.unsigned import widen_uint8_tensors
from quantrt.errors import InputError
from tests.graphs import graph_of, normal, ops, run

CONSTANTS = {
    "zero": 0.0,
    "many": 400.0,
    "three": np.uint8(3),
    "big": np.uint8(200),
    "twice": np.float32([1, 1, 2, 2]),
}
MASK = "p = Greater(x, zero) m = Cast<to=2>(p)"


@pytest.mark.parametrize(
    ("kind", "body", "output"),
    [
        ("float", f"{MASK} f = Cast<to=1>(m) y = Mul(x, f)", "float"),
        (
            "float",
            f"{MASK} t = Transpose<perm=[0,1,3,2]>(m) c = Concat<axis=1>(m, t) y = Cast<to=7>(c)",
            "int64",
        ),
        ("float", f'{MASK} r = Resize(m, "", twice) y = MaxPool<kernel_shape=[2,2]>(r)', "uint8"),
        ("float", f"{MASK} a = Mul(m, big) b = Add(a, big) c = Sub(three, b) y = Cast<to=1>(c)", "float"),
        ("float", "s = Mul(x, many) i = Cast<to=7>(s) m = Cast<to=2>(i) y = Greater(m, big)", "bool"),
        ("uint8", "t = Transpose<perm=[0,3,1,2]>(x) y = Cast<to=1>(t)", "float"),
        ("uint8", "p = Less(x, big) w = Where(p, x, three) y = ArgMax(w)", "int64"),
    ],
)
def test_uint8_tensors_become_floats_with_the_same_values(kind, body, output):
    graph = graph_of(f"g ({kind}[2,3,4,4] x) => ({output}[a,b,c,d] y) {{ {body} }}", **CONSTANTS)
    before = run(graph)
    assert portable_form_problems(graph)

    assert widen_uint8_tensors(graph)

    np.testing.assert_array_equal(run(graph), before)
    assert not portable_form_problems(graph) and widen_uint8_tensors(graph) == []


def test_uint8_at_the_ends_of_a_graph_is_left_alone():
    graph = graph_of("g (uint8[4] x) => (uint8[4] y) { f = Cast<to=1>(x) r = Sqrt(f) y = Cast<to=2>(r) }")
    assert widen_uint8_tensors(graph) == [] and ops(graph) == ["Cast", "Sqrt", "Cast"]


@pytest.mark.parametrize("seed", range(24))
def test_an_antialiased_resize_becomes_matrix_products(seed):
    rng, channels_last = np.random.default_rng(seed), seed % 4 == 3
    sides, new_sides = rng.integers(6, 40, (2, 2)).tolist()
    shape, sizes = ([2, *each, 3] if channels_last else [2, 3, *each] for each in (sides, new_sides))
    mode = "linear" if channels_last else rng.choice(["linear", "cubic"])
    places = rng.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    axes = [1, 2] if channels_last else [2, 3]
    more, target = [("", '"", sizes'), ("", "scales"), (f", axes={axes}", '"", sides')][seed % 3]
    settings = f'antialias=1, mode="{mode}", coordinate_transformation_mode="{places}" {more}'
    resize = f'Resize<{settings}>(x, "", {target})'
    scales = np.divide(sizes, shape) + 0.01 * np.isin(range(4), axes)
    constants = {"sizes": np.int64(sizes), "sides": np.int64(new_sides), "scales": scales}
    graph = graph_of(f"g (float{shape} x) => (float[a,b,c,d] y) {{ y = {resize} }}", 18, **constants)
    before = run(graph)

    assert expand_antialiased_resizes(graph) == ["y"]

    np.testing.assert_allclose(run(graph), before, atol=1e-5)
    assert set(ops(graph)) == {"Einsum"} and expand_antialiased_resizes(graph) == []


@pytest.mark.parametrize(("shape", "antialias"), [("1,3,H,W", 1), ("1,3,8,8", 0)])
def test_a_resize_at_a_free_size_or_without_antialiasing_stays(shape, antialias):
    body = f'y = Resize<antialias={antialias}, mode="linear">(x, "", twice)'
    graph = graph_of(f"g (float[{shape}] x) => (float[a,b,c,d] y) {{ {body} }}", 18, **CONSTANTS)
    assert expand_antialiased_resizes(graph) == []


def convolutional(tail, shape="10,3,8,8"):
    constants = {"w": normal(2, 3, 3, 3), "flat": np.int64([10, 72]), "rows": np.int64([-1, 72])}
    text = f"g (float[{shape}] x) => (float[] y) {{ c = Conv(x, w) y = {tail} }}"
    return graph_of(text, sizes=np.int64([10, 2, 12, 12]), **constants, **CONSTANTS)


def test_a_convolutional_graph_takes_another_size():
    graph = convolutional('Resize(c, "", twice)')
    resize_input(graph, (1, 3, 20, 14))
    assert graph.outputs[0].shape == [1, 2, 36, 24]
    np.testing.assert_array_equal(run(graph), run(convolutional('Resize(c, "", twice)', "1,3,20,14")))


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("Reshape(c, flat)", "cannot be reshaped"),
        ("Reshape(c, rows)", "does not follow"),
        ("GlobalAveragePool(c)", "does not follow"),
        ('Resize(c, "", "", sizes)', "has a fixed size"),
    ],
)
def test_a_graph_with_its_size_built_in_keeps_it(tail, cause):
    graph = convolutional(tail)
    with pytest.raises(InputError, match=f"(?s){cause}.*Remove 'height'"):
        resize_input(graph, (1, 3, 20, 14))
    assert graph.inputs[0].shape == [10, 3, 8, 8]
