"""The networks of the recorded engines, with their Q/DQ placements and zeros for weights."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor


class Builder:
    """`paired` holds the places that get a pair: "layers", "skips" and "pool"."""

    def __init__(self, shape, paired=()):
        self.input, self.paired = gs.Variable("x", np.float32, shape), paired
        self.graph = gs.Graph(inputs=[self.input], opset=17)
        self.editor, self.channels = Editor(self.graph), {"x": shape[1]}

    def op(self, kind, *inputs, channels=None, name=None, **attrs):
        operands = [x if isinstance(x, gs.Tensor) else self.editor.constant("c", x) for x in inputs]
        result = self.editor.add(kind, name or kind, operands, **attrs)
        self.channels[result.name] = channels or self.channels.get(operands[0].name)
        return result

    def pair(self, x, place="layers", scale=0.1):
        if place not in self.paired:
            return x
        coding = np.float32(scale), np.int8(0)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *coding), *coding)

    def conv(self, x, channels, size=1, stride=1, activation="Relu", group=1, name=None, scale=0.1):
        weights = np.zeros((channels, self.channels[x.name] // group, size, size), np.float32)
        attrs = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        operands = self.pair(x, scale=scale), self.pair(weights)
        y = self.op("Conv", *operands, channels=channels, name=name, **attrs)
        if activation == "SiLU":
            return self.op("Mul", y, self.op("Sigmoid", y))
        return self.op(activation, y) if activation else y

    def concat(self, *parts):
        return self.op("Concat", *parts, axis=1, channels=sum(self.channels[part.name] for part in parts))

    def classify(self, x):
        flat = self.op("Flatten", self.pair(self.op("GlobalAveragePool", self.pair(x, "pool"))))
        return self.op("Gemm", flat, self.pair(np.zeros((self.channels[x.name], 1000), "f")))

    def finish(self, *outputs):
        for output in outputs:
            output.dtype = np.float32
        self.graph.outputs = list(outputs)
        return self.graph


def resnet(net, bottleneck=False):
    """The recorded ResNet-50 is from Keras: its input is NHWC, it pads apart, and it ends in a Softmax."""
    x, pads = net.input, [1] * 4
    if bottleneck:
        x.shape = (x.shape[0], *x.shape[2:], 3)
        x = net.op("Transpose", x, perm=[0, 3, 1, 2])
    x = net.conv(x, 64, 7, 2)
    if bottleneck:
        x, pads = net.op("Pad", x, [0, 0, 1, 1] * 2), [0] * 4
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=pads)
    for stage, blocks in enumerate((3, 4, 6, 3) if bottleneck else (2, 2, 2, 2)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if bottleneck:
                y = net.conv(net.conv(net.conv(x, width), width, 3, stride), 4 * width, activation=None)
            else:
                y = net.conv(net.conv(x, width, 3, stride), width, 3, activation=None)
            if net.channels[x.name] != net.channels[y.name]:
                x = net.conv(x, net.channels[y.name], 1, stride, None)
            x = net.op("Relu", net.op("Add", y, net.pair(x, "skips")))
    return net.finish(net.op("Softmax", net.classify(x)) if bottleneck else net.classify(x))


def mobilenet_v2(net):
    x = net.conv(net.input, 32, 3, 2, "Clip")
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, stride in stages:
        for block in range(blocks):
            y = x if width == 16 else net.conv(x, 6 * net.channels[x.name], activation="Clip")
            wide = net.channels[y.name]
            y = net.conv(net.conv(y, wide, 3, 1 if block else stride, "Clip", wide), width, activation=None)
            x = net.op("Add", y, net.pair(x, "skips")) if block else y
    return net.finish(net.classify(net.conv(x, 1280, activation="Clip")))


def yolov8s(net):
    """Up to the six last Convs, without the box decoding."""

    def conv(x, channels, size=1, stride=1):
        return net.conv(x, channels, size, stride, "SiLU")

    def c2f(x, channels, blocks=1, skips=False):
        half, y = channels // 2, conv(x, channels)
        parts = [net.op("Slice", y, [at], [at + half], [1], channels=half) for at in (0, half)]
        for _ in range(blocks):
            y = conv(conv(parts[-1], half, 3), half, 3)
            parts.append(net.op("Add", net.pair(y, "skips"), net.pair(parts[-1], "skips")) if skips else y)
        return conv(net.concat(*parts), channels)

    def upsample(x):
        return net.op("Resize", x, gs.Variable.empty(), np.array([1, 1, 2, 2], "f"), mode="nearest")

    x, levels = conv(net.input, 32, 3, 2), []
    for channels, blocks in ((64, 1), (128, 2), (256, 2), (512, 1)):
        levels.append(x := c2f(conv(x, channels, 3, 2), channels, blocks, skips=True))
    pooled = [conv(x, 256)]
    for _ in range(3):
        pooled.append(net.op("MaxPool", pooled[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = conv(net.concat(*pooled), 512)
    middle = c2f(net.concat(upsample(top), levels[2]), 256)
    heads = [c2f(net.concat(upsample(middle), levels[1]), 128)]
    for channels, side in ((128, middle), (256, top)):
        heads.append(c2f(net.concat(conv(heads[-1], channels, 3, 2), side), 2 * channels))
    branches = [(conv(conv(x, wide, 3), wide, 3), out) for x in heads for wide, out in ((64, 64), (128, 80))]
    return net.finish(*(net.conv(x, channels, activation=None) for x, channels in branches))
