"""The terminal summary of `quantrt build`."""

import shlex
from pathlib import Path

from engine_builder.engine import describe_engine
from engine_builder.evaluate.report.facts import describe_class_gaps, show_sqnr
from engine_builder.pipeline.build import BuildResult
from engine_builder.quantize.cost.summary import describe_cost
from quantrt.bundle import REPORT
from quantrt.bundle.manifest import Accuracy, Manifest, Measure
from quantrt.console import count
from quantrt.options import Precision


def summarize(result: BuildResult) -> str:
    """Format a build's changes, predicted cost, INT8 layers, accuracy and next steps."""
    manifest, path = result.bundle.manifest, result.bundle.path
    lines = [
        f"Built {path} from {Path(manifest.source.path).name} ({', '.join(manifest.source.dialects)})",
        "",
    ]
    lines += _changes(manifest)
    lines += [*_cost(manifest), "", *_coverage(manifest)]
    lines += describe_accuracy(manifest.accuracy)
    if manifest.accuracy.verdict == "fail":
        return "\n".join([*lines, "", f"The server will refuse {path}. See {path / REPORT}."])
    if result.engine is not None:
        lines.append(describe_engine(result.engine))
    return "\n".join([*lines, "", "Next:", *_next_steps(result)])


def describe_accuracy(accuracy: Accuracy) -> list[str]:
    """Format the gate's verdict, measures and advice as lines."""
    lines = [f"Accuracy: {accuracy.verdict}. {accuracy.reason}"]
    if accuracy.measures:
        lines.append("  " + ", ".join(_measure(measure, accuracy.samples) for measure in accuracy.measures))
    lines += [f"  {gap}" for gap in describe_class_gaps(accuracy, shown=8)]
    if accuracy.blamed_layers:
        lines.append(f"  Most sensitive layers: {', '.join(accuracy.blamed_layers)}")
    return lines + [f"  - {advice}" for advice in accuracy.advice]


def _measure(measure: Measure, samples: int) -> str:
    """Format a measure, with its number of images if it rests on other than all `samples`."""
    images = (
        None if measure.samples is None or measure.samples == samples else count(measure.samples, "image")
    )
    details = ", ".join(filter(None, [measure.label, images]))
    return f"{measure.name} {measure.value:.3g}" + (f" ({details})" if details else "")


def _shortened(name: str) -> str:
    """Truncate a layer name. TensorFlow Lite converters concatenate the names of all fused nodes."""
    return name if len(name) <= 60 else f"{name[:57]}..."


def _changes(manifest: Manifest) -> list[str]:
    if not manifest.changes:
        return ["The model needed no change."]
    return [
        f"Changes, with the output SQNR of each (measured on {manifest.measured_on}):",
        *(
            f"  {change.kind}  {show_sqnr(change.output_sqnr_db):>12}  "
            f"{change.description} ({len(change.nodes)})"
            for change in manifest.changes
        ),
        f"  all    {show_sqnr(manifest.output_sqnr_db):>12}  The bundle against the source",
    ]


def _cost(manifest: Manifest) -> list[str]:
    if manifest.predicted_cost is None:
        return []
    lines = ["", *describe_cost(manifest.predicted_cost, nodes=3)]
    others = [
        f"{one.label} ({cost.byte_ratio:.2f} of FP16's bytes)"
        for one in manifest.alternatives
        if (cost := one.predicted_cost) is not None
    ]
    return lines + [f"  Other plans that passed the gate: {', '.join(others)}"] * bool(others)


def _coverage(manifest: Manifest) -> list[str]:
    coverage, calibration = manifest.coverage, manifest.calibration
    if manifest.precision is not Precision.INT8:
        return [f"Precision: {manifest.precision}, with no INT8 layers."]
    share = f"{coverage.int8_multiply_add_share:.0%} of the multiply-adds"
    lines = [f"INT8: {coverage.int8_layers} of {count(coverage.layers, 'layer')}, {share}."]
    for why in dict.fromkeys(coverage.float_layers.values()):
        names = [name for name, own in coverage.float_layers.items() if own == why]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  In float because {why}: {', '.join(map(_shortened, names[:3]))}{more}")
    if cache := manifest.imported_cache:
        covered = (
            f"{cache.layer_inputs - len(cache.missing)} of the {cache.layer_inputs} tensors that layers read"
        )
        lines.append(f"The cache covers {covered}{'; the rest were measured' * bool(cache.missing)}.")
    if calibration is not None:
        skipped = (
            f"; {count(len(calibration.skipped), 'unreadable file')} skipped" if calibration.skipped else ""
        )
        lines.append(
            f"Calibration: {count(calibration.samples, 'sample')}, method {calibration.method}{skipped}."
        )
    return lines


def _next_steps(result: BuildResult) -> list[str]:
    bundle, spec = shlex.quote(str(result.bundle.path)), result.bundle.manifest.spec
    steps = []
    if spec is not None and spec.task is not None:
        steps += [
            (f"quantrt predict {bundle} IMAGE", "try it"),
            (f"quantrt serve {bundle}", "serve it over HTTP"),
        ]
    else:
        steps.append(
            ("quantrt build ... --preset NAME", "to get boxes or masks from images, and to serve it")
        )
    if result.bundle.manifest.precision is Precision.INT8:
        steps.append((f"quantrt tune {bundle}", "on the device, to serve the fastest of INT8 and FP16"))
    if result.engine is None or result.engine.flavour == "rtx":
        steps.append(
            (f"quantrt engine {bundle}", "on the Jetson or GPU machine, after copying the bundle there")
        )
    for target in result.bundle.manifest.targets:
        steps.append((f"{bundle}/targets/{target}/build-engine.sh", "on that board, with only its trtexec"))
    width = max(len(command) for command, _ in steps)
    return [f"  {command:<{width}}  # {purpose}" for command, purpose in steps]
