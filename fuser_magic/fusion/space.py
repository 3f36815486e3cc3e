"""The loops that a set of stages would share, or the reason why they cannot be one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fuser_magic.fusion.disjoint_sets import DisjointSets
from fuser_magic.fusion.reads import Reach
from fuser_magic.graph.links import Links
from fuser_magic.graph.nodes import Node, Reduce, Shape, result_axes

Dim: TypeAlias = int
"""A dimension of the group: axes of different stages that are one and the same."""

MOST_STAGES = 48
_MOST_REVISITED_ROWS = 2048  # a strip of columns this tall stays in the second-level cache


class Refusal(NamedTuple):
    reason: str
    advice: str = ""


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

    def all_dims(self, stage: Node) -> set[Dim]:
        return {dim for dim in self.dims[stage] if dim is not None}

    def kept(self, stage: Node) -> set[Dim]:
        return {dim for axis in result_axes(stage) if (dim := self.dims[stage][axis]) is not None}

    def reduced(self, stage: Node) -> set[Dim]:
        return self.all_dims(stage) - self.kept(stage)

    def volume(self, dims: Iterable[Dim]) -> int:
        return math.prod(self.extents[dim] for dim in dims)

    def producers(self, stage: Node) -> list[Node]:
        return [node for node, _ in self.reach[stage].reads if node in self.dims]

    @cached_property
    def outer(self) -> set[Dim]:
        """The dimensions that every stage iterates: along them the kernel's work is independent."""
        return set.intersection(*map(self.kept, self.dims))

    @cached_property
    def swept(self) -> set[Dim]:
        """Dimensions that the group reduces in one pass, with only work on the totals to follow."""
        candidates = (self.reduced(stage) for stage in reversed(list(self.dims)))
        return next((dims for dims in candidates if dims and self._is_one_pass(dims)), set())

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
    def revisited(self) -> set[Dim]:
        """Dimensions that a stage has and its producer's result lacks: that result is broadcast along them."""
        pairs = ((stage, producer) for stage in self.dims for producer in self.producers(stage))
        return {dim for stage, producer in pairs for dim in self.all_dims(stage) - self.kept(producer)}

    @cached_property
    def accesses(self) -> list[Access]:
        found = []
        for stage, dims in self.dims.items():
            reads = [read for read in self.reach[stage].reads if read[0] not in self.dims]
            for node, links in reads:
                if node.shape:
                    found.append(_access(stage, node, links, dims, self.strides[node]))
            if stage in self.strides:
                kept = zip((dims[axis] for axis in result_axes(stage)), self.strides[stage])
                found.append(Access(stage, stage, {dim: step for dim, step in kept if dim is not None}, frozenset()))
        return found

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


def _access(stage: Node, node: Node, links: Links, dims: Sequence[Dim | None], strides: Shape) -> Access:
    steps: dict[Dim, int] = {}
    partial = set()
    for link, stride in zip(links, strides):
        if link and stride and (dim := dims[link.axis]) is not None:
            steps[dim] = steps.get(dim, 0) + link.step * stride
            if not link.whole:
                partial.add(dim)
    return Access(stage, node, steps, frozenset(partial))


def line_up(stages: Sequence[Node], reach: Mapping[Node, Reach], strides: Mapping[Node, Shape]) -> LoopSpace:
    """Finds which axes of the stages are the same dimension. No stage gets one dimension twice."""
    sets: DisjointSets[tuple[Node, int]] = DisjointSets()

    def join(first: tuple[Node, int], second: tuple[Node, int]) -> None:
        if {stage for stage, _ in sets.members(first)}.isdisjoint(stage for stage, _ in sets.members(second)):
            sets.join(first, second)

    wholes = [
        (node, position, (stage, link.axis))
        for stage in stages
        for node, links in reach[stage].reads
        for position, link in enumerate(links)
        if link and link.whole
    ]
    for node, position, axis in wholes:
        if node in stages:
            join((node, result_axes(node)[position]), axis)
    first_reader: dict[tuple[Node, int], list[tuple[Node, int]]] = {}
    for node, position, axis in wholes:
        for other in (earlier := first_reader.setdefault((node, position), [axis])):
            join(other, axis)
        if all(sets.leader(axis) != sets.leader(other) for other in earlier):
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


def refusal_of(space: LoopSpace, describe: Callable[[Node], str]) -> Refusal | None:
    """Why no scheduler takes these stages together, if none does."""
    stages = list(space.dims)
    if len(stages) == 1:
        return None
    if len(stages) > MOST_STAGES:
        return Refusal(f"one kernel holds at most {MOST_STAGES} results", "name the results that you need with -o")
    for stage in stages:
        for node, links in space.reach[stage].reads:
            if node in space.dims and not _reads_in_step(space, stage, node, links):
                advice = "" if isinstance(node, Reduce) else f"leave {describe(node)} out of -o to have it recomputed"
                return Refusal(f"{describe(stage)} reads {describe(node)} out of step with how it is made", advice)

    reductions = [stage for stage in stages if isinstance(stage, Reduce)]
    if space.swept or len({frozenset(space.all_dims(stage)) for stage in stages}) == 1 > len(reductions):
        return None
    last = describe(stages[-1])
    waited_for = next((stage for stage in reversed(reductions) if _feeds(space, stage, stages[-1])), None)
    if not space.outer and waited_for:
        return Refusal(f"{last} cannot start until {describe(waited_for)} has seen all of its data")
    if not space.outer or not (reductions or space.revisited):
        return Refusal(f"{last} and {describe(stages[0])} loop over different shapes")
    inner = set(range(len(space.extents))) - space.outer
    across = {dim for dim in inner if space.spread[dim] > min(space.spread[other] for other in space.outer)}
    if space.volume(across & space.revisited) > _MOST_REVISITED_ROWS:
        first = describe(waited_for or stages[0])
        return Refusal(f"{last} needs {first} for every row, and the columns are too long to keep in cache")
    return None


def _reads_in_step(space: LoopSpace, stage: Node, node: Node, links: Links) -> bool:
    made = [space.dims[node][axis] for axis in result_axes(node)]
    return all(
        dim is None or (link is not None and link.whole and space.dims[stage][link.axis] == dim)
        for dim, link in zip(made, links)
    )


def _feeds(space: LoopSpace, source: Node, stage: Node) -> bool:
    reached = {source}
    for later in space.dims:
        if not reached.isdisjoint(space.producers(later)):
            reached.add(later)
    return stage in reached and stage is not source
