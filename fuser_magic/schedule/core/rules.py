"""The rules for threaded, vector and unrolled axes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fuser_magic.domains import IterDomain, Parallel
from fuser_magic.errors import ScheduleError
from fuser_magic.schedule.core.stages import Stage
from fuser_magic.symbolic import ONE, Index

LONGEST_PLAIN_SUM = 64  # terms; a longer float sum is blocked or compensated
MOST_LANES = 256
MOST_UNROLLED = 256


def check_parallel_axes(stages: Iterable[Stage]) -> None:
    block: dict[Parallel, Index] = {}
    for stage in stages:
        for place, axis in enumerate(stage.tensor.domain.loop):
            if axis in (*stage.loops, stage.lane, *stage.threads) and (rule := _violated_rule(stage, axis, block)):
                parallel = stage.parallel_type(axis).value
                raise ScheduleError(
                    f"`{stage.tensor.name}`: axis {place} of {stage.tensor.domain} cannot be {parallel!r}: {rule}"
                )


def _violated_rule(stage: Stage, axis: IterDomain, block: dict[Parallel, Index]) -> str | None:
    parallel, extent = stage.parallel_type(axis), stage.size(axis).constant
    if parallel.divides_tasks:
        if axis.is_reduction:
            return "threads would race for one total. Split it, rfactor the inner part, and thread the first stage"
        if axis is not stage.loops[0]:
            return "only the outermost loop is divided among threads. Reorder it to the front, or merge it with axis 0"
    elif parallel is not Parallel.SERIAL and extent is None:
        return "its extent depends on the array. Split off a fixed factor, and use that axis"
    elif parallel.is_within_block:
        if sum(stage.parallel_type(other) is parallel for other in stage.threads) > 1:
            return "the tensor has such an axis already. Merge the two, or use another side of the block"
        if block.setdefault(parallel, stage.size(axis)) != extent:
            return f"another tensor has made that side of the block {block[parallel]} threads long"
        if math.prod(side.offset for side in block.values()) > 1024 or block.get(Parallel.THREAD_Z, ONE).offset > 64:
            return "a block has at most 1024 threads, and at most 64 along z. Split off less"
    elif parallel is Parallel.VECTOR:
        if axis is not stage.lane:
            return "the tensor has a vector axis already. Merge the two, or unroll one"
        if extent and extent > MOST_LANES:
            return f"a vector has at most {MOST_LANES} lanes. Split it"
    elif parallel is Parallel.UNROLL:
        unrolled = [other for other in stage.loops if stage.parallel_type(other) is Parallel.UNROLL]
        if math.prod(stage.size(other).constant or 1 for other in unrolled) > MOST_UNROLLED:
            return f"a body is unrolled at most {MOST_UNROLLED} times. Split it, and unroll the inner part"
    return None
