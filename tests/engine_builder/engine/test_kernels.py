"""Reading the engine inspector's report."""

import json

import pytest

from engine_builder.engine import describe_engine
from engine_builder.engine.builder.kernels import is_weighted, layers_by_inspector, writing_float
from quantrt.runtime.tensorrt.engines import EngineRecord
from quantrt.runtime.tensorrt.options import EngineOptions


def layer(name, kind, reads, writes, **more):
    sides = {"Inputs": [{"Datatype": reads}], "Outputs": [{"Datatype": writes}]}
    return {"Name": name, "LayerType": kind, **sides, **more}


def summary(layers):
    weighted = [one.precision == "int8" for one in layers if is_weighted(one)]
    names = dict.fromkeys(["key", "model_sha256", "plan_sha256", "version"], "0")
    counts = {"kernels": len(weighted), "int8_kernels": sum(weighted), "float_precision": "fp16"}
    options = EngineOptions(precision="int8", profile={})
    return describe_engine(
        EngineRecord(flavour="tensorrt", options=options, layers=layers, **names, **counts)
    )


def test_fused_and_attention_kernels_are_layers_and_only_qdq_reformats_count():
    report = [
        layer("q", "Reformat", "Float", "Int8", Origin="QDQ"),
        layer("copy", "Reformat", "Int8", "Int8", Origin="REFORMAT"),
        layer("conv", "correlation", "Int8", "Int8"),
        layer("__myl_Fc_myl0_14", "fusion", "Int8", "Half"),
        layer("__myl_CastMulFc_myl0_15", "fusion", "Int8", "Half"),
        layer("_gemm_mha_v2_myl0_24", "kgen", "Half", "Half"),
        layer("__myl_AddMean_myl0_25", "kgen", "Int8", "Half"),
    ]
    text = summary(layers_by_inspector(json.dumps({"Layers": report})))

    assert "2 of 4 Conv and Gemm layers in INT8" in text
    assert "Float outputs: 1 of 2 INT8 layers. Q/DQ reformats: 1." in text
    assert "Fused attention: 1 kernel, 0 in INT8." in text


def test_nothing_is_claimed_where_output_types_are_unknown():
    report = [layer("conv", "CaskConvolution", "Int8", "N/A due to dynamic shapes")]

    assert "Float outputs" not in summary(layers_by_inspector(json.dumps({"Layers": report})))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet-qat", (21, 13, 10)),
        ("resnet-qat-residual-qgap", (21, 1, 1)),
        ("mobilenet_v2_residuals.qat", (53, 2, 2)),
    ],
)
def test_real_reports_tell_the_slow_engine_from_the_fast(shared, name, expected):
    layers = layers_by_inspector((shared / f"recordings/raw/{name}.onnx.engine.graph.json").read_text())
    in_int8 = sum(is_weighted(one) and one.precision == "int8" for one in layers)

    assert (in_int8, len(writing_float(layers)), sum(one.is_qdq for one in layers)) == expected
