"""Divides a nest's outermost loops into phases, with a barrier between them.

Sections merged by rows share a phase, with a task for each row of the shortest. A longer section overlaps the next
call's tasks by its extra rows, so no thread waits for another. Two may store such a row, with the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from fuser_magic.schedule.core.nesting import Nest, SharedLoop
from fuser_magic.schedule.core.stages import Stage
from fuser_magic.symbolic import ONE, Index, minimum


class PhasePlan(NamedTuple):
    tasks: Index
    overlap: int
    items: list[SharedLoop | Stage]


def in_phases(nest: Nest) -> Iterator[PhasePlan]:
    by_rows = {stage for space in nest.schedule.group.sections if space.rows is not None for stage in space.dims}

    def goes_by_rows(loop: SharedLoop) -> bool:
        return all(stage.tensor.node in by_rows and stage.loops[0] is stage.tensor.axes[0] for stage in loop.stages)

    def share_a_phase(earlier: SharedLoop | None, later: SharedLoop | None) -> bool:
        return goes_by_rows(earlier) and goes_by_rows(later) if earlier and later else earlier is later

    phases: list[list[SharedLoop | Stage]] = []
    for item in nest.body:
        if not (phases and share_a_phase(_threaded(phases[-1][-1]), _threaded(item))):
            phases.append([])
        phases[-1].append(item)
    for items in phases:
        counts = [loop.size for item in items if (loop := _threaded(item))] or [ONE]
        tasks = reduce(minimum, counts)
        yield PhasePlan(tasks, max(count.value for count in counts) - tasks.value, items)


def _threaded(item: SharedLoop | Stage) -> SharedLoop | None:
    return item if isinstance(item, SharedLoop) and item.parallel.divides_tasks else None
