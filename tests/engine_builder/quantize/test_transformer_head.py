"""A DETR's decoder returns to float as a whole, and leaves room for other layers to follow."""

import numpy as np
import pytest

from quantrt.options import Method
from tests.graphs import built, run, sqnr
from tests.networks import Network


def detr_like(head_spike):
    """Twelve Convs, of which one has an outlier in its input, then six MatMuls that may each have one."""
    net, x = Network(channels=8, side=64), "x"

    def with_outlier(x, side, size, layer):
        spike = np.zeros((side, side))
        spike[0] = size
        return net.op("Mul", layer(net.op("Add", x, net.constant(spike))), net.constant(1.0 * (spike == 0)))

    def rotation(size):
        return np.linalg.qr(net.rng.normal(size=(size, size)))[0]

    def conv(x):
        return net.op("Conv", x, net.constant(rotation(8)[..., None, None]))

    for index in range(12):
        x = with_outlier(x, 64, 60, conv) if index == 3 else conv(x)
    x = net.pool(net.pool(x, "AveragePool"), "AveragePool")
    for _ in range(5):
        x = with_outlier(x, 16, head_spike, lambda x: net.op("MatMul", x, net.constant(rotation(16))))
    return net.model(net.op("MatMul", x, x))


@pytest.mark.parametrize("head_spike", [100, 0])
def test_a_sensitive_head_does_not_hide_a_sensitive_conv(head_spike, tmp_path):
    source = detr_like(head_spike)

    result, manifest = built(source, tmp_path, method=Method.MINMAX)

    in_float = [name for name, reason in manifest.coverage.float_layers.items() if "sensitive" in reason]
    assert "Conv4" in in_float and (
        not head_spike or sum(name.startswith("MatMul") for name in in_float) == 6
    )
    assert sqnr(run(source), run(result)) > 20
