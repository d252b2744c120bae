"""Export classifiers by name, and compare their bundles' top class with their own framework's.

    python benchmarks/classifiers.py IMAGES CALIB --work FOLDER [SOURCE...]

Each framework reads the first 100 images of IMAGES with Pillow and its own transform. Bundles go through
`predict`, with INT8 simulated on the CPU. Needs the `export` extra, and the network for the weights.
"""

import argparse
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

import quantrt
from engine_builder.checks.targets import Target
from engine_builder.export import export_model
from engine_builder.ir.load import load_graph
from engine_builder.quantize.cost import predict_cost
from quantrt.bundle import Bundle
from quantrt.vision.results import Classification

SOURCES = ("hf:timm/resnet18.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224")


def framework_classes(source: str, images: Sequence[Path]) -> list[int]:
    import timm
    import torch
    import transformers

    name = source.partition(":")[2]
    photos = (Image.open(path).convert("RGB") for path in images)
    with torch.no_grad():
        if source.startswith(("timm:", "hf:timm/")):
            model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            return [int(model(transform(photo)[None]).argmax()) for photo in photos]
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return [
            int(model(**processor(images=photo, return_tensors="pt")).logits.argmax()) for photo in photos
        ]


def agreement(bundle: Bundle, images: Sequence[Path], wanted: Sequence[int]) -> str:
    same = 0
    with quantrt.load(bundle.path, backend="onnxruntime", threads=1, allow_failed=True) as model:
        for path, class_id in zip(images, wanted, strict=True):
            result = model.predict(path).result
            assert isinstance(result, Classification)
            same += int(result.class_ids[0] == class_id)
    return f"{same} of {len(images)}"


def measure(source: str, precision: str, images: Sequence[Path], arguments: argparse.Namespace) -> str:
    stem = arguments.work / re.sub(r"\W+", "_", source)
    model, answers, out = stem.with_suffix(".onnx"), stem.with_suffix(".json"), Path(f"{stem}_{precision}")
    if not model.is_file():
        export_model(source, model)
    known = json.loads(answers.read_text()) if answers.is_file() else {}
    if missing := [path for path in images if str(path) not in known]:
        known |= zip(map(str, missing), framework_classes(source, missing), strict=True)
        answers.write_text(json.dumps(known))
    start, calib = time.process_time(), arguments.calib if precision == "int8" else None
    try:
        quantrt.build(
            model,
            out,
            precision=precision,
            calib=calib,
            effort=arguments.effort,
            max_samples=arguments.max_samples,
            engine="none",
        )
    except quantrt.VerdictError:
        out = next(path for path in (Path(f"{out}.failed"), out) if path.is_dir())  # It is measured too.
    seconds, bundle = time.process_time() - start, Bundle.open(out)
    line = f"{source} {precision}: top class on {agreement(bundle, images, [known[str(p)] for p in images])}"
    if precision != "int8":
        return line
    cost = predict_cost(load_graph(bundle.model_path), Target.JETPACK_6, baseline=load_graph(model))
    return (
        f"{line}, gate {bundle.manifest.accuracy.verdict}, "
        f"{bundle.manifest.coverage.int8_multiply_add_share:.0%} of multiply-adds in INT8, predicted "
        f"{cost.kernel_ratio:.2f} of FP16's kernels and {cost.byte_ratio:.2f} of its bytes, "
        f"built in {seconds:.0f} CPU seconds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("calib", type=Path)
    parser.add_argument("sources", nargs="*", default=SOURCES)
    parser.add_argument(
        "--work", type=Path, required=True, help="keeps the exports and the frameworks' answers"
    )
    parser.add_argument("--precision", action="append", choices=["fp32", "int8"], help="default: both")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--max-samples", type=int, default=1024, help="calibration and held-out images")
    parser.add_argument("--count", type=int, default=100, help="images to compare on")
    arguments = parser.parse_intermixed_args()
    images = sorted(arguments.images.glob("*.jpg"))[: arguments.count]
    if not images:
        parser.error(f"'{arguments.images}' holds no .jpg files")
    for source in arguments.sources:
        for precision in arguments.precision or ("fp32", "int8"):
            print(measure(source, precision, images, arguments), flush=True)


if __name__ == "__main__":
    main()
