"""Names the family of schedulers that a group belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fuser_magic.fusion.space import Dim, LoopSpace, StageBody
from fuser_magic.graph.nodes import Node, Reduce


def family_of(space: LoopSpace, runs: Sequence[tuple[Dim, ...]]) -> str:
    reductions = [stage for stage in space.dims if isinstance(stage, Reduce)]
    if not reductions:
        return "stencil" if any(_reads_neighbours(space.bodies[stage]) for stage in space.dims) else "pointwise"
    if any(_reduces_a_result(space, stage) for stage in reductions):
        return "nested reduction"
    if space.persistent_dims:
        return "persistent"
    if not space.outer:
        return "full reduction"
    return "inner reduction" if runs[-1][0] in space.reduced(reductions[0]) else "outer reduction"


def _reads_neighbours(body: StageBody) -> bool:
    ways = Counter(node for node, _ in body.reads)
    return any(
        ways[node] > 1 and any(entry and not entry.whole for entry in index_map) for node, index_map in body.reads
    )


def _reduces_a_result(space: LoopSpace, stage: Node) -> bool:
    return any(isinstance(p, Reduce) and space.kept(p) & space.reduced(stage) for p in space.producers(stage))
