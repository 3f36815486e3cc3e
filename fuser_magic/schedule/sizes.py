"""Which numbers a kernel compiles in, and which it takes as arguments."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.fusion.disjoint_sets import DisjointSets
from fuser_magic.fusion.groups import Group
from fuser_magic.graph.layout import memory_order
from fuser_magic.graph.nodes import TINY, Node, Shape, result_axes
from fuser_magic.symbolic import Index, Size


class Sizes:
    """Axes that must be equal share a symbol, so the kernel is right for every size that fits its graph."""

    def __init__(self, group: Group) -> None:
        self._sources = set(group.sources)
        self._equal: DisjointSets[tuple[Node, int] | int] = DisjointSets()
        self._extents: dict[object, Index] = {}
        self._count = 0
        for node in group.nodes:
            for operand, links in () if node in self._sources else node.reads:
                positions = range(len(operand.shape)) if operand in self._sources else result_axes(operand)
                for position, link in zip(positions, links):
                    if link and link.whole:
                        self._equal.join((operand, position), (node, link.axis))
        for stage, dims in group.space.dims.items():
            for position, dim in enumerate(dims):
                if dim is not None:
                    self._equal.join((stage, position), dim)

    def number(self, value: int, stem: str, least: float = 0) -> Index:
        if abs(value) <= TINY:
            return Index.of(value)
        self._count += 1
        return Size(f"{stem}{self._count - 1}", value, least).index

    def extents(self, node: Node) -> list[Index]:
        found = []
        for position, extent in enumerate(node.shape if node in self._sources else node.space):
            leader = self._equal.leader((node, position))
            if leader not in self._extents:
                self._extents[leader] = self.number(extent, "n", least=TINY + 1)
            found.append(self._extents[leader])
        return found

    def strides(self, strides: Shape, extents: Sequence[Index]) -> list[Index]:
        """Where an axis follows its inner neighbour with no gap, its stride says so, and merged loops simplify."""
        found = [Index.of(0)] * len(strides)
        gapless = Index.of(1)
        for axis in reversed(memory_order(strides)):
            if extents[axis] != 1 and strides[axis]:
                sign, stride = (1, strides[axis]) if strides[axis] > 0 else (-1, -strides[axis])
                step = gapless if gapless.value == stride else self.number(stride, "stride", least=1)
                found[axis], gapless = step * sign, step * extents[axis]
        return found
