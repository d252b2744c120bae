"""Run a bundle on TensorRT, with an image engine and a tensor engine that is loaded on first use."""

import threading
from collections.abc import Mapping
from pathlib import Path

from quantrt.bundle import Bundle
from quantrt.errors import InputError
from quantrt.options import Form, Precision
from quantrt.runtime.backend import Backend
from quantrt.runtime.select import open_engine
from quantrt.runtime.tensorrt.backend import BundleBackend
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors, check_feeds


class ImageBackend(Backend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, engine_dir: Path | None, precision: Precision | None = None) -> None:
        spec = bundle.manifest.spec
        assert spec is not None
        self._bundle, self._engine_dir, self._precision = bundle, engine_dir, precision
        # `pictures` is the released name.
        self.images = self.pictures = open_engine(bundle, Form.IMAGES, engine_dir, precision)
        self.description = self.images.description
        if self.images.record.takes_pixels:
            order = "GRAY" if spec.preprocess.channel_order == "GRAY" else "RGB"
            pixels = spec.preprocess.model_copy(update={"layout": "NHWC", "channel_order": order})
            spec = spec.model_copy(update={"preprocess": pixels})
        spec = spec.model_copy(update={"inputs": {}})  # They are constants in this engine.
        self.pipeline = Pipeline(spec, self.images.inputs[0], self.images.outputs)
        self._tensors: BundleBackend | None = None
        self._opening, self._closed = threading.Lock(), False

    @property
    def healthy(self) -> bool:  # type: ignore[override]
        return self.images.healthy

    @property
    def image_backend(self) -> BundleBackend:
        return self.images

    def image_pipeline(self, pipeline: Pipeline) -> Pipeline:
        return self.pipeline

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        check_feeds(self._bundle.manifest.inputs, feeds)  # A wrong request must not start a build.
        with self._opening:
            if self._tensors is None and not self._closed:
                self._tensors = open_engine(self._bundle, Form.TENSORS, self._engine_dir, self._precision)
            if self._closed or self._tensors is None:
                self.close()
                raise InputError("This model has been closed. Load it again.")
        return self._tensors.run(feeds)

    def close(self) -> None:
        # Skip the lock, which a build holds for minutes. `run` closes an engine that opens after this.
        self._closed = True
        self.images.close()
        if self._tensors is not None:
            self._tensors.close()


def open_on_gpu(
    bundle: Bundle, engine_dir: Path | None, precision: Precision | None = None
) -> ImageBackend | BundleBackend:
    spec = bundle.manifest.spec
    if spec is not None and spec.task is not None:
        return ImageBackend(bundle, engine_dir, precision)
    return open_engine(bundle, Form.TENSORS, engine_dir, precision)
