"""Which numbers a kernel compiles in, and which it takes as arguments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuser_magic.fusion.disjoint_sets import DisjointSets
from fuser_magic.fusion.groups import Group
from fuser_magic.graph.layout import memory_order
from fuser_magic.graph.nodes import TINY, Node, Part, Reshape, Shape, result_axes
from fuser_magic.symbolic import Index, Size

_LARGEST_FIXED_BLOCK = 4096


class Sizes:
    """Axes that must be equal share a symbol, so the kernel is right for every size that fits its graph."""

    def __init__(self, group: Group, fixed_dims: Sequence[int] = ()) -> None:
        self._sources = set(group.sources)
        self._equal: DisjointSets[tuple[Node | int, int]] = DisjointSets()
        self._extents: dict[object, Index] = {}
        self._numbers: dict[tuple[str, int], Index] = {}
        self._count = itertools.count()
        for node in group.nodes:
            for operand, index_map in () if node in self._sources else node.reads:
                for position, entry in zip(self._result_axes(operand), index_map):
                    if entry and entry.whole:
                        self._equal.union((operand, position), (node, entry.axis))
        for section, space in enumerate(group.sections):
            for stage, dims in space.dims.items():
                for position, dim in enumerate(dims):
                    if dim is not None:
                        self._equal.union((stage, position), (section, dim))
        for node in group.nodes:
            if isinstance(node, Reshape) and node not in self._sources:
                self._fix_divisors(node)
        for dim in fixed_dims:
            self._extents[self._equal.find((0, dim))] = Index.of(group.space.extents[dim])

    def _result_axes(self, node: Node) -> Sequence[int]:
        return range(len(node.shape)) if node in self._sources else result_axes(node)

    def _fix_divisors(self, reshape: Reshape) -> None:
        """A reshape divides by the inner extents that it merges. A constant power of two leaves vectors whole."""
        operand = reshape.operands[0]
        for axis in (axis for merged, _ in reshape.blocks for axis in merged[1:]):
            if (extent := operand.shape[axis]).bit_count() == 1 and extent <= _LARGEST_FIXED_BLOCK:
                self._extents[self._equal.find((operand, self._result_axes(operand)[axis]))] = Index.of(extent)

    def _symbol(self, value: int, stem: str) -> Index:
        return Index.of(value) if value <= TINY else Size(f"{stem}{next(self._count)}", value, least=TINY + 1).index

    def number(self, value: int, stem: str) -> Index:
        if (stem, abs(value)) not in self._numbers:
            self._numbers[stem, abs(value)] = self._symbol(abs(value), stem)
        return self._numbers[stem, abs(value)] * (-1 if value < 0 else 1)

    def extents(self, node: Node) -> list[Index]:
        found = []
        for position, extent in enumerate(node.shape if node in self._sources else node.space):
            root = self._equal.find((node, position))
            if root not in self._extents:
                self._extents[root] = self._symbol(extent, "n")
            found.append(self._extents[root])
        return found

    def offset(self, part: Part, strides: Shape) -> Index:
        """Where a part starts in its array. Pieces that interleave differ by a constant."""
        steps = [start * stride for start, stride in zip(part.starts, strides)]
        near = sum(step for step in steps if step <= TINY)
        return self.number(sum(steps) - near, "offset") + near

    def strides(self, strides: Shape, extents: Sequence[Index]) -> list[Index]:
        """A contiguous axis has a product of extents as its stride, so that merged loops simplify."""
        found = [Index.of(0)] * len(strides)
        dense = Index.of(1)
        for axis in reversed(memory_order(strides)):
            if extents[axis] != 1 and strides[axis]:
                sign, stride = (1, strides[axis]) if strides[axis] > 0 else (-1, -strides[axis])
                step = dense if dense.value == stride else self.number(stride, "stride")
                found[axis], dense = step * sign, step * extents[axis]
        return found
