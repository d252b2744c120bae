"""Tensors that must share one scale to stay in INT8, because operators only move values between them."""

import onnx_graphsurgeon as gs

from engine_builder.ir.operators import RESHAPES, selected_inputs

_ALWAYS = ("Concat", "MaxPool", "Resize", "Transpose", *RESHAPES)
# Behind a matrix product these separate queries, keys and values, whose ranges are unrelated.
_BETWEEN_CONVS = ("Slice", "Split", "Pad", "DepthToSpace", "SpaceToDepth")


class ScaleGroups:
    def __init__(self, graph: gs.Graph) -> None:
        self._leaders: dict[str, str] = {}
        self.movers: set[str] = set()  # The nodes inside the groups.
        products: set[str] = set()
        for node in graph.nodes:
            after_product = node.op != "Conv" and any(tensor.name in products for tensor in node.inputs)
            if after_product or node.op in ("MatMul", "Gemm"):
                products.update(tensor.name for tensor in node.outputs if tensor.name)
            if node.op in _ALWAYS or (node.op in _BETWEEN_CONVS and not after_product):
                sources = node.inputs[:1] if node.op == "Pad" else selected_inputs(node)
                self.movers.add(node.name)
                results = node.outputs if node.op == "Split" else node.outputs[:1]
                for tensor in (*sources, *results) if sources else ():
                    if not isinstance(tensor, gs.Constant):
                        self._merge(tensor.name, results[0].name)

    def of(self, tensor: str) -> str:
        """Return a name that is the same for all tensors of one group."""
        leaders = self._leaders
        while tensor in leaders:
            leaders[tensor] = leaders.get(leaders[tensor], leaders[tensor])
            tensor = leaders[tensor]
        return tensor

    def _merge(self, first: str, second: str) -> None:
        if self.of(first) != self.of(second):
            self._leaders[self.of(first)] = self.of(second)
