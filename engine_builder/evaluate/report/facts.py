"""Text and table rows shared by the HTML and Markdown reports."""

from engine_builder.ir.sqnr import IDENTICAL_DB
from quantrt.bundle.manifest import Accuracy, Manifest, Measure, PredictedCost
from quantrt.console import count, some
from quantrt.options import Precision

MEANINGS = {
    "matched_boxes": "Share of the source's boxes that the bundle finds too",
    "confirmed_boxes": "Share of the bundle's boxes that the source finds too",
    "recall": "Share of the source's boxes that stay over the serving threshold",
    "box_iou": "Mean IoU of matched boxes",
    "score_drift": "Score change of matched boxes",
    "mask_iou": "Mean IoU of the masks of matched boxes",
    "keypoint_oks": "Mean similarity (OKS) of the keypoints of matched boxes",
    "keypoint_score_error": "Mean score change of the keypoints of matched boxes",
    "top1_agreement": "Share of images with the same top-1 class, weighted by its margin",
    "top1_unweighted": "Share of images with the same top-1 class",
    "top_score_error": "Score change of the top-1 class",
    "label_score_error": "Mean score change of the label that changes most",
    "worst_class_recall": "Share of the source's results that the bundle keeps, for the worst class",
    "pixel_agreement": "Share of pixels with the same class",
    "class_iou": "IoU of the two masks, averaged over classes",
    "foreground_iou": "IoU of all but the largest class",
    "sqnr_db": "Signal-to-quantization-noise ratio of the worst raw output",
}
REFUSED = "The server and predict refuse this bundle unless you pass --allow-failed, and it has no engine."
MEASURE_HEADINGS = ("Measure", "Value", "Samples", "Threshold", "Result")
CHANGE_HEADINGS = ("Change", "Kind", "Nodes", "Output SQNR")


def measure_cells(measure: Measure) -> list[str]:
    limits = [
        f"{sign} {limit:g}"
        for sign, limit in (("≥", measure.minimum), ("≤", measure.maximum))
        if limit is not None
    ]
    result = "FAIL" if not measure.passed else "pass" if limits else ""
    name = f"{measure.name} ({measure.label})" if measure.label else measure.name
    samples = "" if measure.samples is None else str(measure.samples)
    return [name, f"{measure.value:.4g}", samples, ", ".join(limits) or "none", result]


def describe_class_gaps(accuracy: Accuracy, shown: int) -> list[str]:
    """Name the classes that the verdict says nothing about, at most `shown` of each kind."""
    gaps = {
        "Not checked, as the source never finds them in this data": accuracy.unseen_classes,
        "Too little evidence to check on their own": accuracy.unchecked_classes,
    }
    return [f"{why}: {some(names, shown)}." for why, names in gaps.items() if names]


def show_sqnr(decibels: float | None) -> str:
    if decibels is None:
        return "not measured"
    return "identical" if decibels == IDENTICAL_DB else f"{decibels:.0f} dB"


def describe_precision(manifest: Manifest) -> str:
    coverage, calibration = manifest.coverage, manifest.calibration
    if manifest.precision is not Precision.INT8:
        return f"{manifest.precision.upper()}, with no INT8 layers."
    text = f"INT8 in {coverage.int8_layers} of {count(coverage.layers, 'layer')}."
    if (cost := manifest.predicted_cost) is not None:
        text = " ".join([text, headline(cost), *cost.warnings])
    if calibration is None:
        return text
    return f"{text} Calibrated on {count(calibration.samples, 'sample')} by method {calibration.method}."


def headline(cost: PredictedCost) -> str:
    """Give the bytes and the kernels as shares of FP16's, in one sentence."""
    return (
        f"Predicted for {cost.generation}: {cost.byte_ratio:.2f} of FP16's bytes moved "
        f"and {cost.kernel_ratio:.2f} of its kernels."
    )
