"""The loops that a set of stages would share, and how those walk through memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fuser_magic.fusion.disjoint_sets import DisjointSets
from fuser_magic.fusion.stages import Reach
from fuser_magic.graph.index_maps import IndexMap
from fuser_magic.graph.nodes import Concat, Iota, Node, Part, Reshape, Roll, Shape, View, result_axes

Dim: TypeAlias = int
"""A dimension of the group: axes of different stages that are one and the same."""


class Access(NamedTuple):
    """How a stage walks through an array in memory."""

    stage: Node
    node: Node
    strides: Mapping[Dim, int]
    partial: frozenset[Dim]  # the dimensions along which it takes only part of the array


@dataclass(frozen=True)
class LoopSpace:
    dims: Mapping[Node, tuple[Dim | None, ...]]  # of each stage's axes; None where the extent is 1
    extents: Sequence[int]
    reach: Mapping[Node, Reach]
    strides: Mapping[Node, Shape]  # of the nodes that live in memory
    rows: Dim | None = None  # the dimension along which it keeps pace with other sections

    def all_dims(self, stage: Node) -> set[Dim]:
        return self._all_dims[stage]

    def kept(self, stage: Node) -> set[Dim]:
        return self._kept[stage]

    @cached_property
    def _all_dims(self) -> dict[Node, set[Dim]]:
        return {stage: {dim for dim in dims if dim is not None} for stage, dims in self.dims.items()}

    @cached_property
    def _kept(self) -> dict[Node, set[Dim]]:
        return {
            stage: {dim for axis in result_axes(stage) if (dim := dims[axis]) is not None}
            for stage, dims in self.dims.items()
        }

    def reduced(self, stage: Node) -> set[Dim]:
        return self.all_dims(stage) - self.kept(stage)

    def volume(self, dims: Iterable[Dim]) -> int:
        return math.prod(self.extents[dim] for dim in dims)

    def producers(self, stage: Node) -> list[Node]:
        return [node for node, _ in self.reach[stage].reads if node in self.dims]

    def has_zero_distance(self, reader: Node, maker: Node, index_map: IndexMap) -> bool:
        """Whether `reader`, by way of `index_map`, reads each element in the iteration in which `maker` makes it."""
        made = [self.dims[maker][axis] for axis in result_axes(maker)]
        return all(
            dim is None or (axis_index is not None and axis_index.whole and self.dims[reader][axis_index.axis] == dim)
            for dim, axis_index in zip(made, index_map)
        )

    @cached_property
    def outer(self) -> set[Dim]:
        """The dimensions that every stage iterates: along them the kernel's work is independent."""
        return set.intersection(*map(self.kept, self.dims))

    @cached_property
    def split_dims(self) -> set[Dim]:
        """Dimensions that the group reduces in one pass, with only work on the totals to follow."""
        candidates = dict.fromkeys(frozenset(self.reduced(stage)) for stage in reversed(list(self.dims)))
        return next((dims for dims in map(set, candidates) if dims and self._is_one_pass(dims)), set())

    def _is_one_pass(self, dims: set[Dim]) -> bool:
        totals: set[Node] = set()
        for stage in self.dims:
            uses_totals = not totals.isdisjoint(self.producers(stage))
            if dims <= self.all_dims(stage) and not uses_totals:
                if dims <= self.reduced(stage):
                    totals.add(stage)
                elif not dims <= self.kept(stage):
                    return False
            elif uses_totals and any(self.all_dims(stage) <= self.kept(total) for total in totals):
                totals.add(stage)
            else:
                return False
        return True

    @cached_property
    def persistent_dims(self) -> set[Dim]:
        """Dimensions that a stage has and its producer's result lacks: that result is broadcast along them."""
        pairs = ((stage, producer) for stage in self.dims for producer in self.producers(stage))
        return {dim for stage, producer in pairs for dim in self.all_dims(stage) - self.kept(producer)}

    @cached_property
    def accesses(self) -> list[Access]:
        found = []
        for stage, dims in self.dims.items():
            for node, index_map in self.reach[stage].reads:
                strides = (1,) if isinstance(node, Iota) else self.strides.get(node)
                if strides and node not in self.dims:
                    found.append(_access(stage, node, index_map, dims, strides))
            if strides := self.strides.get(stage.whole if isinstance(stage, Part) else stage):
                kept = zip((dims[axis] for axis in result_axes(stage)), strides)
                found.append(Access(stage, stage, {dim: step for dim, step in kept if dim is not None}, frozenset()))
        return found

    @cached_property
    def broken(self) -> set[Dim]:
        """Dimensions along which a join changes piece, a roll wraps around, or elements repeat."""
        return {
            dim
            for stage, dims in self.dims.items()
            for node, ways in self.reach[stage].inlined.items()
            for axis in _broken_axes(node)
            for index_map in ways
            if (axis_index := index_map[axis]) and not axis_index.others and (dim := dims[axis_index.axis]) is not None
        }

    @cached_property
    def spread(self) -> list[float]:
        """For each dimension, how far apart its neighbours lie in memory, on a scale of ranks."""
        votes, weights = [0.0] * len(self.extents), [1e-9] * len(self.extents)
        for access in self.accesses:
            weight = self.volume(access.strides) * access.node.dtype.itemsize
            for dim, stride in access.strides.items():
                votes[dim] += weight * math.log2(abs(stride) or 1)
                weights[dim] += weight
        return [vote / weight for vote, weight in zip(votes, weights)]


def _broken_axes(node: Node) -> list[int]:
    if isinstance(node, Reshape) and isinstance(view := node.operands[0], View):
        picked = {view_index.axis for view_index in view.view_map}
        return [ours[-1] for theirs, ours in node.blocks if len(theirs) > 1 and not picked.issuperset(theirs)]
    return [node.axis] if isinstance(node, Concat | Roll) else []


def _access(stage: Node, node: Node, index_map: IndexMap, dims: Sequence[Dim | None], strides: Shape) -> Access:
    steps: dict[Dim, int] = {}
    partial = set()
    for axis_index, stride in zip(index_map, strides):
        for axis, step in ((axis_index.axis, axis_index.step), *axis_index.others) if axis_index and stride else ():
            if (dim := dims[axis]) is not None:
                steps[dim] = steps.get(dim, 0) + step * stride
                if axis_index and not (axis_index.whole or axis_index.others):
                    partial.add(dim)
    return Access(stage, node, steps, frozenset(partial))


def line_up(stages: Sequence[Node], reach: Mapping[Node, Reach], strides: Mapping[Node, Shape]) -> LoopSpace:
    """Finds which axes of the stages are the same dimension. No stage gets one dimension twice."""
    sets: DisjointSets[tuple[Node, int]] = DisjointSets()

    def join(first: tuple[Node, int], second: tuple[Node, int]) -> None:
        ones, others = sets.members(first), sets.members(second)
        if ones is not others and dict(ones).keys().isdisjoint(dict(others)):
            sets.join(first, second)

    inside = set(stages)
    wholes = dict.fromkeys(
        (node, position, (stage, axis_index.axis))
        for stage in stages
        for node, index_map in reach[stage].reads
        for position, axis_index in enumerate(index_map)
        if axis_index and axis_index.whole
    )
    for node, position, axis in wholes:
        if node in inside:
            join((node, result_axes(node)[position]), axis)
    first_reader: dict[tuple[Node, int], list[tuple[Node, int]]] = {}
    for node, position, axis in wholes:
        earlier = first_reader.setdefault((node, position), [])
        for other in earlier:
            join(other, axis)
        if all(sets.members(axis) is not sets.members(other) for other in earlier):
            earlier.append(axis)
    same_shape: dict[Shape, list[tuple[Node, int]]] = {}
    for stage in stages:
        axes = [(stage, axis) for axis, extent in enumerate(stage.space) if extent > 1]
        for pair in zip(same_shape.setdefault(tuple(stage.space[axis] for _, axis in axes), axes), axes):
            join(*pair)

    numbers: dict[tuple[Node, int], Dim] = {}
    dims = {
        stage: tuple(
            numbers.setdefault(sets.leader((stage, axis)), len(numbers)) if extent > 1 else None
            for axis, extent in enumerate(stage.space)
        )
        for stage in stages
    }
    return LoopSpace(dims, [stage.space[axis] for stage, axis in numbers], reach, strides)
