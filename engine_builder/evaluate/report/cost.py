"""The report's section on the predicted cost of the engine."""

from xml.etree.ElementTree import Element

from engine_builder.evaluate.report.elements import remark, section, table, tag
from engine_builder.quantize.cost import summary
from quantrt.bundle.manifest import Manifest


def cost_section(manifest: Manifest) -> Element | None:
    """Return the prediction beside FP16's, or None for a bundle without INT8."""
    cost = manifest.predicted_cost
    if cost is None:
        return None
    headings, *rows = summary.comparison_rows(cost)
    parts = [remark(summary.NOT_MEASURED), table(headings, rows), tag("p", summary.conversions(cost))]
    parts += [tag("p", tag("strong", "Warning:"), f" {text}") for text in cost.warnings]
    if cost.costliest:
        nodes = [(tag("code", one.node), summary.show_bytes(one.bytes), one.reason) for one in cost.costliest]
        parts.append(table(("Costliest nodes", "Bytes moved", "Why"), nodes))
    plans = [
        (one.label, f"{own.byte_ratio:.2f}", f"{own.kernel_ratio:.2f}", one.accuracy.verdict)
        for one in manifest.alternatives
        if (own := one.predicted_cost) is not None
    ]
    if plans:
        parts.append(table(("Other plans for quantrt tune", "Bytes ratio", "Kernels ratio", "Gate"), plans))
    return section(f"Predicted cost on {cost.generation}", *parts)
