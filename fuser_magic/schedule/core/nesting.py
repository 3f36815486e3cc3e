"""Loop fusion: decides from the outside in which stages share each loop, and so inlines each as deep as is legal.

e[I, J], s[I, R], y[I, J]     ->      for i:
where y = e / s[:, None]                  for j: compute e, reduce s
                                          for j: compute y
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuser_magic.domains import Parallel
from fuser_magic.errors import ScheduleError
from fuser_magic.schedule.core.compute_at import apply_compute_at
from fuser_magic.schedule.core.rules import check_parallel_axes
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.stages import Stage, collect_stages
from fuser_magic.schedule.core.tensor import Tensor
from fuser_magic.symbolic import Index


@dataclass(eq=False)
class SharedLoop:
    """One loop, which is `stage.loops[depth]` for each of its stages."""

    depth: int
    stages: list[Stage]
    body: list[SharedLoop | Stage]

    @property
    def size(self) -> Index:
        return self.stages[0].size(self.stages[0].loops[self.depth])

    @property
    def parallel(self) -> Parallel:
        return self.stages[0].parallel_type(self.stages[0].loops[self.depth])


@dataclass(frozen=True)
class Nest:
    schedule: Schedule
    stages: list[Stage]
    body: list[SharedLoop | Stage]

    def __str__(self) -> str:
        """The counters have the names that lowering gives them."""
        numbers = itertools.count()

        def lines(body: Sequence[SharedLoop | Stage], indent: str) -> Iterator[str]:
            for item in body:
                if isinstance(item, SharedLoop):
                    kind = "" if item.parallel is Parallel.SERIAL else f"  # {item.parallel}"
                    yield f"{indent}for i{next(numbers)} in range({item.size.value}):{kind}"
                    yield from lines(item.body, indent + "    ")
                else:
                    tensor = item.tensor
                    across = ", ".join(map(tensor.domain.describe, filter(None, (*item.threads, item.lane))))
                    verb = "reduce" if tensor.is_reduction else "compute"
                    yield f"{indent}{verb} {tensor.name}{across and f'[{across}]'}"

        return "\n".join(lines(self.body, ""))

    def inlined_at(self, tensor: Tensor) -> int:
        """How many of the tensor's loop axes it shares with its consumers."""
        loop = tensor.domain.loop
        if stage := next((stage for stage in self.stages if stage.tensor is tensor), None):
            return loop.index(stage.loops[stage.position - 1]) + 1 if stage.position else 0
        vectors = (place for place, axis in enumerate(loop) if tensor.domain.parallel_type(axis) is Parallel.VECTOR)
        return next(vectors, len(loop))


def nest(schedule: Schedule) -> Nest:
    stages = collect_stages(schedule)
    apply_compute_at(stages)
    check_parallel_axes(stages)
    return Nest(schedule, stages, _Nesting(stages).arrange(stages, 0))


class _Nesting:
    def __init__(self, stages: Sequence[Stage]) -> None:
        # For each stage, those that must run after it, and how many loops it may share with each of them.
        self.followers: dict[Stage, dict[Stage, int]] = {stage: {} for stage in stages}
        for stage in stages:
            for reader, index_map in stage.readers:
                self._order(
                    stage, reader, stage.position if stage.has_compute_at else stage.match(reader, index_map)[0]
                )
            for reader, old_map in stage.runs_after:
                zero_distance = old_map is not None and not any(halo.low or halo.high for halo in reader.halos.values())
                self._order(reader, stage, stage.match(reader, old_map or ())[0] if zero_distance else 0)

    def _order(self, first: Stage, second: Stage, shared: int) -> None:
        self.followers[first][second] = min(shared, self.followers[first].get(second, shared))

    def arrange(self, stages: list[Stage], depth: int) -> list[SharedLoop | Stage]:
        body: list[SharedLoop | Stage] = []
        for cluster in self._clusters(stages, depth):
            if depth == len(cluster[0].loops):
                body.append(cluster[0])
                continue
            for stage in cluster:
                if stage.readers and all(reader in cluster for reader, _ in stage.readers) and not stage.has_compute_at:
                    stage.position = depth + 1
            body.append(SharedLoop(depth, cluster, self.arrange(cluster, depth + 1)))
        return body

    def _clusters(self, stages: list[Stage], depth: int) -> list[list[Stage]]:
        """The stages that share each loop at this depth, in the order that those loops run.

        Each stage, from the last to the first, takes the latest loop that it can, which keeps it close to its readers.
        """
        clusters: list[list[Stage]] = []
        home: dict[Stage, list[Stage]] = {}
        for stage in reversed(stages):
            followers = {other: shared for other, shared in self.followers[stage].items() if other in home}
            limit = min((clusters.index(home[other]) for other in followers), default=len(clusters))
            next_loop = clusters[limit] if followers else []
            is_held_back = any(shared <= depth for other, shared in followers.items() if home[other] is next_loop)
            candidates = reversed(clusters[: limit if is_held_back else limit + 1] if depth < stage.shareable else ())
            home[stage] = next((cluster for cluster in candidates if _same_loop(stage, cluster[0], depth)), [])
            if not home[stage]:
                clusters.insert(limit, home[stage])
            home[stage].insert(0, stage)
            if stage.has_compute_at and stage.position > depth:
                _check_compute_at(
                    stage, [reader for reader, _ in stage.readers if home[reader] is not home[stage]], depth
                )
        return clusters


def _same_loop(stage: Stage, other: Stage, depth: int) -> bool:
    if other.shareable <= depth:
        return False
    ours, theirs = stage.loops[depth], other.loops[depth]
    return stage.size(ours) == other.size(theirs) and stage.parallel_type(ours) is other.parallel_type(theirs)


def _check_compute_at(stage: Stage, readers_apart: Sequence[Stage], depth: int) -> None:
    if readers_apart:
        raise ScheduleError(
            f"`{stage.tensor.name}` cannot share axis {depth} with {readers_apart[0].tensor}: one of them needs a "
            f"finished result, or another kind of loop, first; positions 0 to {depth} are available"
        )
