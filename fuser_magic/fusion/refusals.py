"""Why a set of stages cannot be one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fuser_magic.fusion.space import LoopSpace
from fuser_magic.graph.nodes import TINY, Node, Part, Reduce, Write

MOST_STAGES = 48
_MOST_PERSISTENT_ROWS = 2048  # a strip of columns this tall stays in the second-level cache


class Refusal(NamedTuple):
    reason: str
    advice: str = ""


def refusal_of(space: LoopSpace, describe: Callable[[Node], str]) -> Refusal | None:
    """The first dependence or mismatch of shapes that keeps the stages from sharing loops."""
    return next(_dependences(space, describe), None) or _mismatched_loops(space, describe)


def _dependences(space: LoopSpace, describe: Callable[[Node], str]) -> Iterator[Refusal]:
    concats = {stage.whole for stage in space.dims if isinstance(stage, Part)}
    writes = [stage for stage in space.dims if isinstance(stage, Write)]
    for stage in space.dims:
        for node, index_map in space.bodies[stage].reads:
            if node in concats:
                yield Refusal(f"{describe(stage)} cannot start until all the pieces of {describe(node)} are stored")
            if node in space.dims and not space.has_zero_distance(stage, node, index_map):
                can_be_recomputed = node in space.strides and not (isinstance(node, Reduce) or space.producers(node))
                advice = f"keep only later results, as `-o` can, and let {describe(node)} be recomputed"
                reason = f"{describe(stage)} reads {describe(node)} outside the iteration that computes it"
                yield Refusal(reason, advice if can_be_recomputed else "")
            for write in writes:
                if node in write.overlaps or (
                    node is write.replaces and not space.has_zero_distance(stage, write, index_map)
                ):
                    yield Refusal(f"{describe(write)} would overwrite elements that {describe(stage)} has yet to read")


def _mismatched_loops(space: LoopSpace, describe: Callable[[Node], str]) -> Refusal | None:
    stages, reductions = list(space.dims), space.reductions
    if space.split_dims or len({frozenset(space.all_dims[stage]) for stage in stages}) == 1 > len(reductions):
        return None
    last = describe(stages[-1])
    awaited = next((stage for stage in reversed(reductions) if _feeds(space, stage, stages[-1])), None)
    if not space.outer and awaited:
        if describe(awaited) == last:  # such as var, which needs the mean
            return Refusal(f"{last} goes through its data twice")
        return Refusal(f"{last} cannot start until {describe(awaited)} has seen all of its data")
    inner = set(range(len(space.extents))) - space.outer
    if not space.outer or not (reductions or space.persistent_dims or space.volume(inner) <= TINY):
        return Refusal(f"{last} and {describe(stages[0])} loop over different shapes")
    across = {dim for dim in inner if space.log_strides[dim] > min(space.log_strides[other] for other in space.outer)}
    if space.volume(across & space.persistent_dims) > _MOST_PERSISTENT_ROWS:
        first = describe(awaited or stages[0])
        return Refusal(f"{last} needs {first} for every row, and the columns are too long to keep in cache")
    return None


def _feeds(space: LoopSpace, source: Node, stage: Node) -> bool:
    reached = {source}
    for later in space.dims:
        if not reached.isdisjoint(space.producers(later)):
            reached.add(later)
    return stage in reached and stage is not source
