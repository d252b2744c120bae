"""Text summary of an engine."""

from engine_builder.engine.builder.kernels import is_attention, writing_float
from quantrt.console import count, some
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.engines import EngineRecord


def describe_engine(record: EngineRecord) -> str:
    """Summarize an engine's precision, fallbacks and verification for the terminal."""
    target = f"for {record.gpu.name}" if record.gpu else "for RTX cards"
    lines = [f"{record} engine {target}: {_layers(record)}.", *_fusion(record)]
    lines += [*record.notes, *_serving(record)]
    if record.options.precision != Precision.FP32 and record.float_precision == Precision.FP32:
        lines.append(f"This version has no FP16 flag, so {_float_layers(record)} run in FP32, not FP16.")
    for title, names in (
        ("In float because this TensorRT has no INT8 kernel for them", record.float_retries),
        ("In FP32, as FP16 cannot hold their values", record.fp32_nodes),
        ("On the CPU, as their sizes or order depend on the data", record.cpu_nodes),
        ("On the GPU, as DLA cannot run them", record.gpu_fallback),
    ):
        lines += [f"{title}: {some(names)}."] if names else []
    if found := record.comparison:
        lines.append(
            f"On {found.measured_on}, its worst output is {found.sqnr_db:.0f} dB from ONNX Runtime's."
        )
        if found.matched_boxes is not None:
            lines.append(f"It finds {found.matched_boxes:.0%} of ONNX Runtime's confident boxes.")
    elif record.gpu:
        lines.append("Its outputs were not compared with ONNX Runtime's.")
    if record.flavour == "rtx":
        lines.append("For a Jetson it is only a check: run 'quantrt engine BUNDLE' on the board.")
    return "\n".join(lines)


def _fusion(record: EngineRecord) -> list[str]:
    """Say what the count of INT8 layers hides. Older records and TensorRT-RTX's log give no output types."""
    layers, lines = record.layers, []
    if record.int8_kernels and any(layer.output_precision != "unknown" for layer in layers):
        floats, reformats = len(writing_float(layers)), sum(layer.is_qdq for layer in layers)
        lines.append(
            f"Float outputs: {floats} of {count(record.int8_kernels, 'INT8 layer')}. "
            f"Q/DQ reformats: {reformats}. The fewer of both, the faster."
        )
    if attention := [layer.precision == "int8" for layer in layers if is_attention(layer)]:
        lines.append(f"Fused attention: {count(len(attention), 'kernel')}, {sum(attention)} in INT8.")
    return lines


def _serving(record: EngineRecord) -> list[str]:
    if record.options.form != Form.IMAGES or not record.inputs:
        return []
    most = record.profile[record.inputs[0].name].max[0]
    batch = f"up to {most} at a time" if record.batches else "one at a time"
    return [f"It takes {'uint8 images' if record.takes_pixels else 'preprocessed images'}, {batch}."]


def _layers(record: EngineRecord) -> str:
    if record.kernels == 0:
        where = " outside DLA" if record.options.settings.dla_core is not None else ""
        return f"it reports no Conv or Gemm layers{where}"
    text = f"{record.int8_kernels} of {count(record.kernels, 'Conv and Gemm layer')} in INT8"
    if record.float_precision == Precision.FP16:
        return f"{text}; {_float_layers(record)} may run in FP16"
    return text


def _float_layers(record: EngineRecord) -> str:
    return "layers outside INT8" if record.precision == Precision.INT8 else "all layers"
