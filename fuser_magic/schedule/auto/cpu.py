"""The CPU scheduler: applies a tiling, marks the values to keep in cache, and splits reductions with rfactor.

y = exp(x) + b              y[I, J]     ->      y[I:threads, J/16, 16:vector]
s = x.sum(0)                s[R, J]     ->      s[J/1024:threads, R/32, R32, 64, 16:vector]
"""

from __future__ import annotations

import math

from fuser_magic.domains import Parallel
from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.materialize import cached_values, rolling_values
from fuser_magic.graph.nodes import TINY, Node, is_float_sum
from fuser_magic.schedule.auto.cpu_tiling import BLOCK, choose_tiling
from fuser_magic.schedule.auto.tiling import Tiling, apply_tiling
from fuser_magic.schedule.core.propagation import Propagator
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.tensor import Tensor

_BAND_ROWS = 32  # in one task of a stencil; the first also computes the halo rows above it
_ROW_BYTES = 1 << 14  # longer rows are cut into strips, so that a rolling buffer stays in cache


def schedule_for_cpu(group: Group, vector_bytes: int) -> Schedule:
    schedule, tilings = Schedule(group), [choose_tiling(space, vector_bytes) for space in group.sections]
    schedule.scheduler = tilings[0].family
    stage = _lone_stencil(group, tilings[0])
    if stage and (kept := rolling_values(group.space, stage)):
        _roll_buffers(schedule, stage, kept, tilings[0])
        return schedule
    propagator = Propagator(schedule)
    for space, tiling in zip(group.sections, tilings):
        vector = tiling.pieces[-1].run if tiling.pieces else ()
        schedule.mark_stages(cached_values(space, group.nodes, group.sources, vector))
        apply_tiling(propagator, space, tiling)
    for space, tiling in zip(group.sections, tilings):
        for stage in space.dims:
            if tiling.splits_reduction and tiling.pieces[0].run[0] in space.kept[stage]:
                _share_chunks(schedule.by_node[stage])
            if schedule.by_node[stage].is_reduction:
                _reduce_in_levels(schedule.by_node[stage], tiling)
    return schedule


def _share_chunks(tensor: Tensor) -> None:
    """Threads the chunk axis of a pointwise stage, which replay from a reduction leaves serial."""
    if tensor.domain.parallel_type(tensor.domain.loop[0]) is Parallel.SERIAL:
        tensor.parallelize(0, Parallel.THREADS)


def _reduce_in_levels(tensor: Tensor, tiling: Tiling) -> None:
    # [R/c, Rc, R32, R16] becomes [I/c, Ic, R32, I16], [I/c, Rc, I16], [I/c, R16] and [R/c]
    def reduced(level: Tensor) -> list[int]:
        return [place for place, axis in enumerate(level.domain.loop) if axis.is_reduction]

    def kind(level: Tensor, place: int) -> Parallel:
        return level.domain.parallel_type(level.domain.loop[place])

    levels = [tensor]

    def stage_first(places: list[int]) -> None:
        if places and len(places) < len(reduced(levels[-1])):
            levels.append(levels[-1].rfactor(places))

    chunked = tiling.splits_reduction and reduced(tensor)[0] == 0
    if chunked:
        stage_first(reduced(tensor)[1:])
    stage_first([place for place in reduced(levels[-1]) if kind(levels[-1], place) is not Parallel.VECTOR])
    serial = [place for place in reduced(levels[-1]) if kind(levels[-1], place) is Parallel.SERIAL]
    if is_float_sum(tensor.node) and serial and levels[-1].domain.loop[serial[-1]].extent == BLOCK:
        stage_first([place for place in reduced(levels[-1]) if place >= serial[-1]])
    for level in levels[1:] if chunked else ():
        level.parallelize(0, Parallel.THREADS)


def _lone_stencil(group: Group, tiling: Tiling) -> Node | None:
    """The group's only stage, if it is a stencil that is vectorised along long rows."""
    stage, *others = (stage for space in group.sections for stage in space.dims)
    if others or tiling.family != "stencil":
        return None
    lane, dims = tiling.pieces[-1], group.space.dims[stage]
    is_long = stage.shape[-1] >= max(2 * (lane.extent or 1), TINY + 1)
    return stage if is_long and None not in dims and lane.run[-1] == dims[-1] else None


def _roll_buffers(schedule: Schedule, stage: Node, kept: list[Node], tiling: Tiling) -> None:
    """Halide's sliding window: each row of the result computes one new row of each kept value."""
    result, lanes = schedule.by_node[stage], tiling.pieces[-1].extent or 1
    row = _ROW_BYTES // max(node.dtype.itemsize for node in kept)
    has_rows = len(stage.shape) > 1
    if not has_rows:
        result.split(0, row // 2)  # [I/2048, 2048]
    elif math.prod(stage.shape[1:]) <= row:
        result.split(0, _BAND_ROWS)  # [I/32, 32, J]
    else:
        strip = max(row // math.prod(stage.shape[2:]), 16)
        result.split(1, strip).split(0, _BAND_ROWS).reorder({2: 1}).merge(0, 1)  # [I/32 * J/4096, 32, 4096]
    result.split(-1, lanes).parallelize(-1, Parallel.VECTOR).parallelize(0, Parallel.THREADS)
    Propagator(schedule).propagate([result])
    for node in kept:
        schedule.by_node[node].compute_at(result, 1 + has_rows).store_at(result, 1)
