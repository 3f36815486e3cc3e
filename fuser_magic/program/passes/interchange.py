"""Finds loops in which no element ever depends on another task's, such as an ensemble of ODEs.

A few tasks can then take many turns in a row, in the first-level cache, and threads need not meet after each turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuser_magic.fusion.space import LoopSpace
from fuser_magic.graph.nodes import Node, Part
from fuser_magic.program.backend import Placement
from fuser_magic.program.kernels import PlannedKernel


def has_independent_tasks(
    kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement], swaps: Sequence[tuple[int, int]]
) -> bool:
    """Only swapped arrays are in doubt: fusion keeps a write in place in step with the reads in its kernel."""
    planned, *others = kernels
    group, kernel = planned.group, planned.kernel
    if (
        others
        or planned.options.schedule
        or len(kernel.phases) > 1
        or len(group.sections) > 1
        or any(isinstance(s, Part) for s in group.space.dims)
    ):
        return False
    if any(buffer.role == "shared" for buffer in kernel.scratch):
        return False
    if any(fault.kind == "error" for fault in planned.first_variant.kernel.faults):
        return False
    results = {placements[node]: node for node in group.stored}
    successors = dict(swaps)
    return all(
        _is_read_as_made(group.space, node, results.get(place._replace(array=successors[place.array])))
        for node in group.sources
        if (place := placements[node]).array in successors
    )


def _is_read_as_made(space: LoopSpace, source: Node, result: Node | None) -> bool:
    """Whether each element of `source` is read where the same element of `result` was made, a turn before."""
    if result is None or len({(n.shape, n.dtype, space.strides[n]) for n in (source, result)}) > 1:
        return False
    reads = (
        (stage, index_map) for stage in space.dims for node, index_map in space.bodies[stage].reads if node is source
    )
    return all(space.has_zero_distance(stage, result, index_map) for stage, index_map in reads)
