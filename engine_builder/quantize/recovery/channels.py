"""Trace channels from the layers that write them to the layers that read them.

A channel can be rescaled for free if every operator on its way commutes with a positive factor. Residual
Adds tie channels together, and Concat, Slice and channel shuffles rearrange them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import optional_input, tensors_read, values_of
from engine_builder.ir.operators import AVERAGE_POOLS, RESHAPES
from engine_builder.normalize.passes.affine import has_constant_parameters, output_channels
from engine_builder.quantize.recovery.noise import input_channels
from quantrt.tensors import Array, Shape

# The class of the channels that cannot be rescaled.
FIXED = 0
_UNTRACED = np.array(FIXED)


@dataclass(eq=False)
class ChannelGroup:
    """Connected tensors. Each channel has a class, and all channels of a class take the same factor."""

    classes: int = 0
    # Each array holds the classes, and broadcasts over the tensor or over the node's result.
    tensors: dict[str, Array] = field(default_factory=dict)
    writers: dict[str, Array] = field(default_factory=dict)
    # One class for each input channel.
    readers: dict[str, Array] = field(default_factory=dict)


def find_channel_groups(graph: gs.Graph, shapes: Mapping[str, Shape]) -> list[ChannelGroup]:
    """Find the groups that have a class besides FIXED. Where a shape is needed and unknown, tracing stops."""
    tracer = _Tracer(shapes)
    for node in graph.nodes:
        tracer.visit(node)
    for tensor in graph.outputs:
        tracer.tie(tracer.labels(tensor), _UNTRACED)
    return tracer.groups()


class _Tracer:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes, self._all = shapes, ChannelGroup()
        self._parents = [FIXED]

    def labels(self, tensor: gs.Tensor) -> Array:
        return self._all.tensors.get(tensor.name, _UNTRACED)

    def tie(self, first: Array, second: Array) -> None:
        for pair in zip(*(side.ravel().tolist() for side in np.broadcast_arrays(first, second)), strict=True):
            low, high = sorted(_root(self._parents, label) for label in pair)
            self._parents[high] = low

    def visit(self, node: gs.Node) -> None:
        if node.op in ("Shape", "Size"):
            return
        traced = [tensor for tensor in tensors_read(node) if tensor.name in self._all.tensors]
        results = self._pass_through(node) if traced else None
        if results is None:
            if not self._add_reader(node):
                for tensor in traced:
                    self.tie(self.labels(tensor), _UNTRACED)
            results = self._add_writer(node)
        self._all.tensors.update(zip((tensor.name for tensor in node.outputs), results, strict=False))

    def _add_reader(self, node: gs.Node) -> bool:
        channels = input_channels(node)
        if not channels or any(tensor.name in self._all.tensors for tensor in node.inputs[1:]):
            return False
        labels, rank = self.labels(node.inputs[0]), len(node.inputs[1].shape)
        wanted = (channels, *[1] * (rank - 2))
        if labels.size != channels or labels.shape[-len(wanted) :] != wanted:
            return False
        self._all.readers[node.name] = labels.ravel()
        return True

    def _add_writer(self, node: gs.Node) -> list[Array]:
        shape = self._written_channels(node)
        if shape is None:
            return []
        start = len(self._parents)
        self._parents += range(start, start + int(np.prod(shape)))
        self._all.writers[node.name] = np.arange(start, len(self._parents)).reshape(shape)
        return [self._all.writers[node.name]]

    def _written_channels(self, node: gs.Node) -> Shape | None:
        """The shape of the factors that the node's constants can absorb."""
        if has_constant_parameters(node):
            return (output_channels(node), *[1] * (len(node.inputs[1].shape) - 2))
        constants = [t.values for t in node.inputs if isinstance(t, gs.Constant) and t.dtype == np.float32]
        if not constants or len(constants) != len(node.inputs) - 1 or len(node.outputs) > 1:
            return None
        if node.op == "MatMul" and input_channels(node):
            return tuple(constants[0].shape[1:])
        if node.op == "BatchNormalization" and node.inputs[0].name in self._shapes:
            return (constants[0].size, *[1] * (len(self._shapes[node.inputs[0].name]) - 2))
        alike = all(values.shape == constants[0].shape for values in constants)
        by_channel = constants[0].size == max(constants[0].shape, default=0) > 1
        return (
            constants[0].shape if node.op in ("LayerNormalization", "Mul") and alike and by_channel else None
        )

    def _pass_through(self, node: gs.Node) -> list[Array] | None:
        """The classes of the node's results, or None if a factor on its input would change them otherwise."""
        if node.op in ("Add", "Sub", "Mul"):
            return self._arithmetic(node)
        if node.op == "Concat":
            return self._concat(node)
        if not node.inputs or any(tensor.name in self._all.tensors for tensor in node.inputs[1:]):
            return None
        if node.op in ("Relu", "LeakyRelu", "PRelu", "Div"):
            return [self.labels(node.inputs[0])]
        if any(tensor.name not in self._shapes for tensor in (node.inputs[0], *node.outputs)):
            return None
        return self._rearrange(node, self._full_rank(node.inputs[0]))

    def _full_rank(self, tensor: gs.Tensor) -> Array:
        labels = self.labels(tensor)
        return labels.reshape((1,) * (len(self._shapes[tensor.name]) - labels.ndim) + labels.shape)

    def _arithmetic(self, node: gs.Node) -> list[Array] | None:
        first, second = sorted(map(self.labels, node.inputs), key=lambda labels: labels is _UNTRACED)
        if node.op == "Mul":
            self.tie(second, _UNTRACED)
            return [first]
        bias = next((tensor for tensor in node.inputs if isinstance(tensor, gs.Constant)), None)
        if bias is not None:
            if not bias.values.size == first.size == np.broadcast(bias.values, first).size:
                return None
            self._all.writers[node.name] = first
        elif np.broadcast(first, second).size > max(first.size, second.size):
            return None
        else:
            self.tie(first, second)
        return [first]

    def _concat(self, node: gs.Node) -> list[Array] | None:
        if any(tensor.name not in self._shapes for tensor in node.inputs):
            return None
        parts = []
        for tensor in node.inputs:
            labels, size = self._full_rank(tensor), self._shapes[tensor.name][node.attrs["axis"]]
            if labels.size not in (1, labels.shape[node.attrs["axis"]]):
                return None  # It joins along another axis than the channels'.
            shape = [1] * labels.ndim
            shape[node.attrs["axis"]] = size
            parts.append(np.broadcast_to(labels, shape))
        # With only single channels, the axis could as well be a spatial one of any size.
        known = any(self.labels(tensor).size > 1 for tensor in node.inputs)
        return [np.concatenate(parts, node.attrs["axis"])] if known else None

    def _rearrange(self, node: gs.Node, labels: Array) -> list[Array] | None:
        before, after = (self._shapes[tensor.name] for tensor in (node.inputs[0], node.outputs[0]))
        if node.op == "Transpose":
            return [labels.transpose(node.attrs.get("perm"))]
        if node.op in RESHAPES:
            labels, channels = np.broadcast_to(labels.astype(np.int32), before).reshape(after), labels.size
            for axis in range(labels.ndim):
                first = labels.take([0], axis)
                labels = first if (labels == first).all() else labels
            return [labels] if labels.size == channels else None
        if node.op == "Split" and labels.shape[axis := node.attrs.get("axis", 0)] > 1:
            ends = np.cumsum([self._shapes[tensor.name][axis] for tensor in node.outputs])
            return np.split(labels, ends[:-1], axis)
        if node.op == "Slice":
            return _sliced(node, labels)
        by_channel = labels.ndim > 2 and labels.size == labels.shape[1] and before[:2] == after[:2]
        if by_channel and len(node.outputs) == 1 and _works_within_channels(node, labels.ndim):
            return [labels.reshape(1, -1, *[1] * (len(after) - 2))]
        return None

    def groups(self) -> list[ChannelGroup]:
        classes = np.array([_root(self._parents, label) for label in range(len(self._parents))])
        linked = list(range(len(classes)))  # Classes that meet in a tensor belong to one group.
        for labels in self._all.tensors.values():
            free = np.setdiff1d(classes[labels], [FIXED]).tolist()
            for label in free[1:]:
                linked[_root(linked, label)] = _root(linked, free[0])
        groups, numbers = defaultdict[int, ChannelGroup](lambda: ChannelGroup(1)), np.zeros_like(classes)
        for label in np.setdiff1d(classes, [FIXED]).tolist():
            group = groups[_root(linked, label)]
            numbers[label], group.classes = group.classes, group.classes + 1
        for table in ("tensors", "writers", "readers"):
            for name, labels in getattr(self._all, table).items():
                if label := int(classes[labels].max(initial=FIXED)):
                    getattr(groups[_root(linked, label)], table)[name] = numbers[classes[labels]]
        return list(groups.values())


def _root(parents: list[int], item: int) -> int:
    while parents[item] != item:
        parents[item] = parents[parents[item]]
        item = parents[item]
    return item


def _sliced(node: gs.Node, labels: Array) -> list[Array] | None:
    if not all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:] if tensor.name):
        return None
    starts, ends = (tensor.values.tolist() for tensor in node.inputs[1:3])
    axes, steps = (values_of(optional_input(node, slot)) for slot in (3, 4))
    index = [slice(None)] * labels.ndim
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = position if axes is None else axes[position]
        if labels.shape[axis] > 1:
            index[axis] = slice(start, end, 1 if steps is None else steps[position])
    return [labels[tuple(index)]]


def _works_within_channels(node: gs.Node, rank: int) -> bool:
    """For a node that keeps the number of channels."""
    if node.op == "Pad":
        pads, value = values_of(node.inputs[1]), optional_input(node, 2)
        zeros = value is None or (isinstance(value, gs.Constant) and not value.values.any())
        return pads is not None and zeros and not pads.reshape(2, -1)[:, :2].any()
    if node.op == "ReduceMean":
        return all(axis % rank > 1 for axis in node.attrs.get("axes", [0]))
    if node.op == "Resize":
        return bool(node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    return node.op in ("MaxPool", "GlobalMaxPool", *AVERAGE_POOLS)
