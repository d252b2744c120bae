"""The image graphs of the reference models: built by TensorRT-RTX, and run beside `model.onnx`."""

from pathlib import Path

import numpy as np
import pytest

from engine_builder.engine.serving_graph.derive import derive
from engine_builder.engine.serving_graph.pixels import as_pixels
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt.options import Effort, EngineChoice
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.images import as_rgb
from tests.doubles.machines import require_rtx

SPECS = Path(__file__).parents[3] / "benchmarks" / "models"
NAMES = ["deeplabv3_257", "deeplabv3_mnv2_dm05_uint8", "ssd_mobilenet_v1_uint8", "yolox_nano"]


@pytest.mark.large
@pytest.mark.parametrize("name", NAMES)
def test_the_picture_graph_keeps_every_int8_kernel_and_every_result(shared, tmp_path, name):
    require_rtx()
    pictures = shared / "images/calib/images"
    source = {"model": shared / "models" / name / "model.onnx", "config": SPECS / f"{name}.toml"}
    quick = {"effort": Effort.FAST, "gate": False, "max_samples": 8}
    built = build_bundle(
        BuildOptions(out=tmp_path / "b", calib=pictures, engine=EngineChoice.RTX, **source, **quick)
    )

    manifest, record, graph = built.bundle.manifest, built.engine, load_graph(built.bundle.model_path)
    assert record.int8_kernels == manifest.coverage.int8_layers > 0
    assert (record.takes_pixels, record.batches, record.float_precision) == (True, True, "fp16")
    assert "fp16" in {layer.precision for layer in record.layers}
    plain = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs)
    feeds, framing = plain.prepare(as_rgb(min(pictures.iterdir())))
    wanted = plain.decode(Runner(graph)(feeds), framing)
    serving = derive(graph, manifest, EngineOptions.of(manifest), [feeds])
    image = tensor_spec(serving.graph.inputs[0])
    outputs = Runner(serving.graph)({image.name: as_pixels(*feeds.values(), manifest.spec.preprocess)})
    found = Pipeline(manifest.spec, image, serving.outputs).decode(outputs, framing)
    np.testing.assert_equal(vars(found), vars(wanted))
