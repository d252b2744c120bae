"""Small classifiers whose right answers are known."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def _model(body, side, **constants):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    model = parser.parse_model(f"{header} g (float[1,3,{side},{side}] x) => (float[1,3] y) {{ {body} }}")
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return model


def colour_classifier(biases=(0, 0, 0), gain=4):
    """Each logit follows the mean of one colour channel."""
    body = "p = GlobalAveragePool(x) f = Flatten(p) y = Gemm(f, w, b)"
    return _model(body, 32, w=gain * np.eye(3), b=biases)


def inspection_model(folder):
    """Write a model and spec that tell red parts from blue ones, and from those with a bright speck."""
    first = np.zeros((3, 3, 3, 3))
    first[0, 0] = first[1, 2] = 1 / 9
    first[2] = np.array([[0, -1, 0], [-1, 4, -1], [0, -1, 0]]) / 3
    body = "c = Conv(x, u) r = Relu(c) d = Conv(r, v) p = GlobalMaxPool(d) f = Flatten(p) y = Gemm(f, w, b)"
    model = _model(body, 64, u=first, v=np.eye(3)[..., None, None], w=np.diag([20, 20, 10]), b=[0, 0, -4])
    onnx.save(model, folder / "model.onnx")
    spec = 'preset = "yolo-cls"\nlabels = ["red", "blue", "defect"]\n[decoder]\nactivation = "softmax"\n'
    (folder / "spec.toml").write_text(spec)
    return folder / "model.onnx", folder / "spec.toml"


def part_image(rng, is_blue, has_defect):
    rgb = rng.normal(60, 6, (64, 64, 3))
    rgb[..., 2 * is_blue] += rng.uniform(30, 60)
    if has_defect:
        rgb[rng.integers(8, 56), rng.integers(8, 56)] = 250
    return rgb.clip(0, 255).astype(np.uint8)
