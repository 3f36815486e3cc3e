"""Makes nodes, sharing common subexpressions as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fuser_magic.graph.nodes import (
    BOOL,
    Constant,
    DType,
    Elementwise,
    Node,
    Origin,
    Pick,
    Reduce,
    Shape,
    View,
)
from fuser_magic.graph.primitives import PRIMITIVES

N = TypeVar("N", bound=Node)

_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}


class GraphBuilder:
    def __init__(self) -> None:
        self.origin = Origin()  # stamped on each new node
        self._known: dict[Hashable, Node] = {}

    def __len__(self) -> int:
        return len(self._known)

    def make(self, kind: type[N], shape: Shape, dtype: DType, operands: Sequence[Node], *details: Any) -> N:
        key = (kind, shape, dtype, *operands, repr(details))  # repr tells 0.0 from -0.0
        if key not in self._known:
            self._known[key] = kind(shape, dtype, tuple(operands), self.origin, *details)
        return cast(N, self._known[key])

    def constant(self, value: Any, dtype: DType) -> Node:
        return self.make(Constant, (), dtype, (), dtype.type(value))

    def apply(self, op: str, *operands: Node | float, dtype: DType | None = None) -> Node:
        """Applies a primitive with broadcasting. Plain numbers take the dtype of the last node."""
        common = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Node))
        nodes = [operand if isinstance(operand, Node) else self.constant(operand, common) for operand in operands]
        shape = np.broadcast_shapes(*(node.shape for node in nodes))
        aligned = [self.with_rank(node, len(shape)) if node.shape else node for node in nodes]
        result = dtype if dtype is not None else BOOL if PRIMITIVES[op].predicate else common
        return self.make(Elementwise, shape, result, aligned, _primitive_for(op, common))

    def cast(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype == dtype else self.apply("cast", node, dtype=dtype)

    def distinct_copy(self, node: Node) -> Node:
        """A node that is shared with no other, for a result that needs memory of its own."""
        return Elementwise(node.shape, node.dtype, (node,), node.origin if node.origin.line else self.origin, "copy")

    def reduce(self, op: str, node: Node, axes: tuple[int, ...]) -> Node:
        shape = tuple(extent for axis, extent in enumerate(node.shape) if axis not in axes)
        return self.make(Reduce, shape, node.dtype, [node], _primitive_for(op, node.dtype), axes)

    def view(self, node: Node, shape: Shape, picks: Sequence[Pick]) -> Node:
        if isinstance(node, View):
            node, picks = node.operands[0], compose_picks(picks, node.picks)
        if shape == node.shape and all(pick == Pick(axis) for axis, pick in enumerate(picks)):
            return node
        return self.make(View, shape, node.dtype, [node], tuple(picks))

    def with_rank(self, node: Node, rank: int) -> Node:
        return self.broadcast(node, (1,) * (rank - len(node.shape)) + node.shape)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        axes = enumerate(node.shape, start=len(shape) - len(node.shape))
        return self.view(node, shape, [Pick(axis if extent == shape[axis] else None) for axis, extent in axes])

    def restore_axes(self, node: Node, axes: tuple[int, ...]) -> Node:
        """Puts reduced axes back with extent 1, as `keepdims` does."""
        kept = [axis for axis in range(len(node.shape) + len(axes)) if axis not in axes]
        shape = tuple(node.shape[kept.index(axis)] if axis in kept else 1 for axis in range(len(kept) + len(axes)))
        return self.view(node, shape, [Pick(axis) for axis in kept])


def compose_picks(outer: Sequence[Pick], inner: Sequence[Pick]) -> tuple[Pick, ...]:
    """The one view that does `inner`, then `outer`."""

    def follow(pick: Pick) -> Pick:
        if pick.axis is None:
            return pick
        via = outer[pick.axis]
        return Pick(via.axis, pick.start + pick.step * via.start, 1 if via.axis is None else pick.step * via.step)

    return tuple(map(follow, inner))


def _primitive_for(op: str, dtype: DType) -> str:
    if dtype.kind != "f":
        op = {"fmin": "minimum", "fmax": "maximum"}.get(op, op)
    return _ON_BOOLS.get(op, op) if dtype.kind == "b" else op
