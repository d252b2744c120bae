"""Record what a build changed, and measure the effect of each change on the outputs."""

from collections.abc import Callable, Sequence
from typing import Literal

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import optional_input, values_of
from engine_builder.ir.plugins import compared_tensors
from engine_builder.ir.run import RunError, Runner
from engine_builder.ir.sqnr import IDENTICAL_DB, sqnr_db
from quantrt.bundle.manifest import Change
from quantrt.tensors import Tensors

Outputs = list[Tensors]

# After these, the position of a value no longer depends on its rank.
_SPATIAL = ("Conv", "ConvTranspose", "ScatterND", "ScatterElements")


def outputs_with_ranked_rows(graph: gs.Graph) -> list[str]:
    """Return the outputs whose rows are chosen by a TopK or by non-maximum suppression."""
    ranked: set[str] = set()
    for node in graph.nodes:
        k = values_of(optional_input(node, 1)) if node.op == "TopK" else None
        is_argmax = k is not None and k.item() == 1
        ranks = (node.op in ("TopK", "NonMaxSuppression") or "NMS" in node.op) and not is_argmax
        inherits = node.op not in (*_SPATIAL, "Shape") and any(each.name in ranked for each in node.inputs)
        if ranks or inherits:
            ranked.update(tensor.name for tensor in node.outputs if tensor.name)
    return [tensor.name for tensor in graph.outputs if tensor.name in ranked]


class ChangeLog:
    """The changes made to a graph, each measured on the `probes` inputs if there are any."""

    def __init__(self, probes: Sequence[Tensors] = ()) -> None:
        self.probes = probes
        self.changes: list[Change] = []
        self.latest: Outputs | None = None
        self.ranked: list[str] = []  # The outputs whose row order means nothing.

    def run(self, graph: gs.Graph) -> Outputs | None:
        """Run `graph` on the probes. Returns None if it fails, as many sources do until repaired."""
        self.ranked = outputs_with_ranked_rows(graph)
        try:
            return list(map(Runner(graph, compared_tensors(graph)), self.probes)) if self.probes else None
        except RunError:
            return None

    def step(
        self, name: str, description: str, kind: Literal["exact", "lossy"], nodes: list[str], graph: gs.Graph
    ) -> None:
        """Record a rewrite if it changed any nodes. `graph` becomes the baseline for later changes."""
        if nodes:
            before, self.latest = self.latest, self.run(graph)
            self._add(name, description, kind, nodes, before, self.latest)

    def step_if_outputs_change(self, name: str, description: str, nodes: list[str], graph: gs.Graph) -> None:
        """Record a lossy rewrite, but only if it measurably changes the outputs."""
        self.step(name, description, "lossy", nodes, graph)
        if nodes and self.changes[-1].output_sqnr_db in (None, IDENTICAL_DB):
            self.changes.pop()

    def step_with_variant(
        self,
        name: str,
        description: str,
        kind: Literal["exact", "lossy"],
        nodes: list[str],
        variant: Callable[[], gs.Graph] | None,
    ) -> None:
        """Record a change measured on `variant`, a copy with only this change. Keeps the baseline."""
        if nodes:
            self._add(
                name,
                description,
                kind,
                nodes,
                self.latest,
                self.run(variant()) if variant and self.probes else None,
            )

    # Names of an earlier release.
    step_if_felt, aside = step_if_outputs_change, step_with_variant

    def _add(
        self,
        name: str,
        text: str,
        kind: Literal["exact", "lossy"],
        nodes: list[str],
        old: Outputs | None,
        new: Outputs | None,
    ) -> None:
        difference = sqnr_db(old, new, self.ranked) if old and new else None
        nodes = list(dict.fromkeys(nodes))
        self.changes.append(
            Change(name=name, description=text, kind=kind, nodes=nodes, output_sqnr_db=difference)
        )
