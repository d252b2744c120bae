"""Local functions keep their default attributes when they are inlined."""

import numpy as np
import pytest

from engine_builder.ir.load import to_graph
from quantrt.errors import InputError
from tests.graphs import model_of, run

HEAD = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
FUNCTIONS = f"""
{HEAD} Leak <alpha: float = 0.5> (i) => (o) {{ o = LeakyRelu<alpha: float = @alpha>(i) }}
{HEAD} Bare <alpha> (i) => (o) {{ o = LeakyRelu<alpha: float = @alpha>(i) }}
{HEAD} Times <k: float = 3.0> (i) => (o) {{ c = Constant<value_float: float = @k>() o = Mul(i, c) }}
{HEAD} Passes <a> (i) => (o) {{ o = local.Leak<alpha: float = @a>(i) }}
{HEAD} Outer <a: float = 0.125> (i) => (o) {{ o = local.Passes<a: float = @a>(i) }}
{HEAD} Branch <a: float = 0.75> (i) => (o) {{
    yes = Constant<value = bool {{1}}>()
    o = If(yes) <
        then_branch = t () => (float[1] p) {{ p = local.Leak<alpha: float = @a>(i) }},
        else_branch = e () => (float[1] q) {{ q = Identity(i) }}>
}}
{HEAD} Endless (i) => (o) {{ o = local.Endless(i) }}
"""


def loaded(body):
    return to_graph(model_of(f"g (float[1] x) => (float[1] y) {{ {body} }} {FUNCTIONS}"))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = local.Leak(x)", -0.5),
        ("y = local.Leak<alpha = 0.25>(x)", -0.25),
        ("h = local.Leak<alpha = 0.25>(x) y = local.Leak(h)", -0.125),
        ("y = local.Bare(x)", -0.01),
        ("y = local.Times(x)", -3),
        ("y = local.Passes(x)", -0.5),
        ("y = local.Outer(x)", -0.125),
        ("y = local.Branch(x)", -0.75),
    ],
)
def test_a_call_takes_its_own_value_or_the_nearest_default(body, wanted):
    assert run(loaded(body), {"x": np.float32([-1])}) == pytest.approx([wanted])


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(InputError, match="call themselves"):
        loaded("y = local.Endless(x)")
