"""Inlines every stage as deep as is legal, by deciding from the outside in which stages share each loop."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fuser_magic.domains import Parallel
from fuser_magic.errors import ScheduleError
from fuser_magic.schedule.pinning import pin_stages
from fuser_magic.schedule.rules import check_parallel_axes
from fuser_magic.schedule.schedule import Schedule
from fuser_magic.schedule.stages import Stage, find_stages
from fuser_magic.schedule.tensor import Tensor


@dataclass(eq=False)
class Loop:
    """One loop, which is `stage.loops[depth]` for each of its stages."""

    depth: int
    stages: list[Stage]
    body: list[Loop | Stage]


@dataclass(frozen=True)
class Nest:
    schedule: Schedule
    stages: list[Stage]
    body: list[Loop | Stage]

    def inlined_at(self, tensor: Tensor) -> int:
        """How many of the tensor's loop axes it shares with its consumers."""
        loop = tensor.domain.loop
        if stage := next((stage for stage in self.stages if stage.tensor is tensor), None):
            return loop.index(stage.loops[stage.position - 1]) + 1 if stage.position else 0
        vectors = (place for place, axis in enumerate(loop) if tensor.domain.parallel_type(axis) is Parallel.VECTOR)
        return next(vectors, len(loop))


def nest(schedule: Schedule) -> Nest:
    stages = find_stages(schedule)
    pin_stages(stages)
    check_parallel_axes(stages)
    return Nest(schedule, stages, _Nesting(stages).arrange(stages, 0))


class _Nesting:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.matching: dict[tuple[Stage, Stage], int] = {}  # how many loops a producer and a reader may share
        for stage in stages:
            for reader, links in stage.readers:
                depth = stage.position if stage.pinned else stage.match(reader, links)[0]
                self.matching[stage, reader] = min(depth, self.matching.get((stage, reader), depth))

    def arrange(self, stages: list[Stage], depth: int) -> list[Loop | Stage]:
        body: list[Loop | Stage] = []
        for cluster in self._clusters(stages, depth):
            if depth == len(cluster[0].loops):
                body.append(cluster[0])
                continue
            for stage in cluster:
                if stage.readers and all(reader in cluster for reader, _ in stage.readers) and not stage.pinned:
                    stage.position = depth + 1
            body.append(Loop(depth, cluster, self.arrange(cluster, depth + 1)))
        return body

    def _clusters(self, stages: list[Stage], depth: int) -> list[list[Stage]]:
        """The stages that share each loop at this depth, in the order that those loops run."""
        home = {stage: frozenset({stage}) for stage in stages}

        def joined(first: Stage, second: Stage) -> dict[Stage, frozenset[Stage]]:
            union = home[first] | home[second]
            return {**home, **dict.fromkeys(union, union)}

        edges = [(stage, reader) for reader in stages for stage in stages[::-1] if (stage, reader) in self.matching]
        required = [(stage, reader) for stage, reader in edges if stage.pinned and stage.position > depth]
        for stage, reader in required:
            home = joined(stage, reader)
        for stage, _ in required:
            if not (self._can_share(home[stage], depth) and _run_order(home, edges)):
                others = ", ".join(str(other.tensor) for other in stages if other in home[stage] and other is not stage)
                raise ScheduleError(
                    f"`{stage.tensor.name}` cannot share axis {depth} with {others}: one of them needs a finished "
                    f"result, or another kind of loop, first; positions 0 to {depth} are available"
                )
        for first, second in (*edges, *itertools.combinations(stages, 2)):
            if home[first] != home[second] and self._can_share(home[first] | home[second], depth):
                trial = joined(first, second)
                home = trial if _run_order(trial, edges) else home
        return [[stage for stage in stages if stage in cluster] for cluster in _run_order(home, edges)]

    def _can_share(self, cluster: frozenset[Stage], depth: int) -> bool:
        if any(stage.shareable <= depth for stage in cluster):
            return False
        loops = {(stage.size(stage.loops[depth]), stage.parallel_type(stage.loops[depth])) for stage in cluster}
        inside = (self.matching[stage, reader] for stage in cluster for reader, _ in stage.readers if reader in cluster)
        return len(loops) == 1 and all(matching > depth for matching in inside)


def _run_order(home: dict[Stage, frozenset[Stage]], edges: list[tuple[Stage, Stage]]) -> list[frozenset[Stage]]:
    """The clusters with producers first, or none if they depend on each other in a circle."""
    sorter = graphlib.TopologicalSorter(dict.fromkeys(home.values(), ()))
    for stage, reader in edges:
        if home[stage] != home[reader]:
            sorter.add(home[reader], home[stage])
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return []
