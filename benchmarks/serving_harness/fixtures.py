"""Near-free stand-ins for YOLOv8n and a 21-class segmenter, their bundles, and the test photograph.

Each model returns a stored tensor plus zero times one input value. The runtime has to
accept the input and write the whole output, and does nothing else, so the model stands
in for a GPU that is never the bottleneck.
"""

import subprocess
import sys

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from PIL import Image

from quantrt.errors import MachineError

OBJECTS = 36  # detections left after NMS; each has 10 overlapping candidates


def detector_output():
    """1x84x8400: cx, cy, w, h in input pixels, then 80 class scores."""
    rng = np.random.default_rng(0)
    out = np.empty((84, 8400), np.float32)
    out[:2] = rng.uniform(0, 640, (2, 8400))
    out[2:4] = rng.uniform(8, 120, (2, 8400))
    out[4:] = rng.uniform(0, 0.01, (80, 8400))
    for i, anchors in enumerate(rng.permutation(8400)[: OBJECTS * 10].reshape(OBJECTS, 10)):
        box = [40 + 70 * (i % 9), 190 + 86 * (i // 9), 52, 70]  # inside a 16:9 letterbox
        out[:4, anchors] = np.array(box)[:, None] + rng.uniform(-2, 2, (4, 10))
        out[4 + (i * 7) % 12, anchors] = rng.uniform(0.4, 0.95, 10)
    return out[None]


def segmenter_output():
    """1x21x512x512 logits whose argmax is about half background and half blobs."""
    rng = np.random.default_rng(1)

    def field(n):
        noise = Image.fromarray(rng.standard_normal((n, n)).astype(np.float32))
        return np.asarray(noise.resize((512, 512), Image.Resampling.BICUBIC))

    out = np.stack([field(6) + 0.12 * field(48) for _ in range(21)])
    out[0] = 1.2
    out[9:] -= 10  # nine classes appear
    return out[None].astype(np.float32)


def save_model(path, in_shape, value):
    out_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    consts = {
        "value": value,
        "starts": np.array([0, 0, 0]),
        "ends": np.array([1, 1, 1]),
        "axes": np.array([1, 2, 3]),
        "shape": np.array([-1] + [1] * (value.ndim - 1)),
        "zero": np.zeros((), value.dtype),
    }
    nodes = [
        helper.make_node("Slice", ["images", "starts", "ends", "axes"], ["a"]),
        helper.make_node("Reshape", ["a", "shape"], ["b"]),
        helper.make_node("Cast", ["b"], ["c"], to=out_type),
        helper.make_node("Mul", ["c", "zero"], ["d"]),
        helper.make_node("Add", ["value", "d"], ["output0"]),
    ]
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("images", T.FLOAT, [1, *in_shape])],
        [helper.make_tensor_value_info("output0", out_type, value.shape)],
        [numpy_helper.from_array(v, k) for k, v in consts.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model)
    onnx.save(model, path)


_SPECS = {
    "detector": 'preset = "yolov8"\n[decoder]\niou_threshold = 0.45\n',
    "segmenter": 'preset = "deeplab"\n[preprocess]\nmean = 0\nstd = 255\n',
}


def make_models(work):
    """ONNX files for the peers in work/models, and bundles of the same files in work/bundles."""
    folder, logits = work / "models", segmenter_output()
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder / "detector.onnx", [3, 640, 640], detector_output())
    save_model(folder / "segmenter.onnx", [3, 512, 512], logits)
    np.save(folder / "expected_labels.npy", logits[0].argmax(0).astype(np.uint8))
    for name, spec in _SPECS.items():
        (folder / f"{name}.toml").write_text(spec)
        build(folder / f"{name}.onnx", folder / f"{name}.toml", work / "bundles" / name)


def build(model, spec, out, *options):
    flags = ["--config", spec, "--out", out, "--engine", "none", *(options or ["--precision", "fp32"])]
    done = subprocess.run(
        [sys.executable, "-m", "quantrt", "build", model, *flags], capture_output=True, text=True
    )
    if done.returncode:
        raise MachineError(f"Cannot build '{model}':\n{done.stderr}")


def make_video(path, rgb, frames):
    """Pan across a photograph by 2.3 pixels a frame, as H.264 at a camera's 4 Mbit/s."""
    import av
    import cv2

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast", "g": "60"})
        stream.height, stream.width, stream.pix_fmt, stream.bit_rate = *rgb.shape[:2], "yuv420p", 4_000_000
        for index in range(frames):
            shift = np.float32([[1, 0, 2.3 * index], [0, 1, 0]])
            moved = cv2.warpAffine(rgb, shift, rgb.shape[1::-1], borderMode=cv2.BORDER_WRAP)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
        container.mux(stream.encode())
    return path


def make_photo(path):
    """Tile four public-domain photographs at their own resolution: upscaling would flatter the decoders."""
    try:
        from skimage import data
    except ImportError as error:
        raise MachineError("Give --image a JPEG, or pip install scikit-image for the usual one.") from error

    photos = [data.coffee(), data.astronaut(), data.rocket(), data.chelsea()]
    canvas = Image.new("RGB", (1920, 1080))
    for row in range(4):
        x, i = 0, row
        while x < 1920:
            photo = photos[i % 4]
            top = (photo.shape[0] - 270) // 3
            canvas.paste(Image.fromarray(photo[top : top + 270]), (x, row * 270))
            x, i = x + photo.shape[1], i + 1
    canvas.save(path, quality=88, subsampling="4:2:0")
    return path
