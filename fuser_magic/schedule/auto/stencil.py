"""The stencil scheduler: where computing a value at each of its offsets costs more, it keeps a few rows of it."""

from __future__ import annotations

import math

from fuser_magic.domains import Parallel
from fuser_magic.fusion.costs import cost_inlined
from fuser_magic.fusion.space import LoopSpace
from fuser_magic.graph.index_maps import IndexMap
from fuser_magic.graph.nodes import TINY, Elementwise, Node, View
from fuser_magic.schedule.auto.cpu_tiling import Tiling
from fuser_magic.schedule.core.propagation import Propagator
from fuser_magic.schedule.core.schedule import Schedule

_WORTH_KEEPING = 8  # instructions saved for each element
_MOST_KEPT = 4
_ROWS = 32  # in one task; the first of them also computes the rows above it
_ROW_BYTES = 1 << 14  # longer rows are cut into strips, so that the kept ones stay in cache


def rows_worth_keeping(space: LoopSpace, tiling: Tiling) -> list[Node]:
    """The nodes at which shifted reads meet, consumers first."""
    stage, *others = space.dims
    if others or tiling.family != "stencil" or not _has_long_rows(space, stage, tiling):
        return []
    inlined = space.bodies[stage].inlined
    if any(entry.step != 1 for node in inlined if isinstance(node, View) for entry in node.view_map):
        return []
    above: dict[Node, int] = {}  # the most copies that any one consumer has
    for node, ways in inlined.items():
        for operand in node.operands:
            above[operand] = max(above.get(operand, 0), len(ways))
    growth: dict[Node, float] = {
        node: len(ways) / above[node]
        for node, ways in inlined.items()
        if isinstance(node, Elementwise) and len(ways) > above.get(node, 1) and all(map(_is_small_shift, ways))
        if len(node.shape) == len(stage.shape)
    }
    stored = {*growth, *space.strides}
    return [node for node in growth if (growth[node] - 1) * cost_inlined(node, stored) > _WORTH_KEEPING][:_MOST_KEPT]


def _has_long_rows(space: LoopSpace, stage: Node, tiling: Tiling) -> bool:
    lane, dims = tiling.pieces[-1], space.dims[stage]
    return None not in dims and lane.run[-1] == dims[-1] and stage.shape[-1] >= max(2 * (lane.extent or 1), TINY + 1)


def _is_small_shift(index_map: IndexMap) -> bool:
    return all(
        entry and entry.exact and entry.axis == axis and entry.start <= TINY for axis, entry in enumerate(index_map)
    )


def keep_rows(schedule: Schedule, kept: list[Node], tiling: Tiling) -> None:
    (stage,) = schedule.group.space.dims
    result, lanes = schedule.by_node[stage], tiling.pieces[-1].extent or 1
    row = _ROW_BYTES // max(node.dtype.itemsize for node in kept)
    has_rows = len(stage.shape) > 1
    if not has_rows:
        result.split(0, row // 2)  # [I/2048, 2048]
    elif math.prod(stage.shape[1:]) <= row:
        result.split(0, _ROWS)  # [I/32, 32, J]
    else:
        strip = max(row // math.prod(stage.shape[2:]), 16)
        result.split(1, strip).split(0, _ROWS).reorder({2: 1}).merge(0, 1)  # [I/32 * J/4096, 32, 4096]
    result.split(-1, lanes).parallelize(-1, Parallel.VECTOR).parallelize(0, Parallel.THREADS)
    Propagator(schedule).propagate([result])
    for node in kept:
        schedule.by_node[node].compute_at(result, 1 + has_rows).store_at(result, 1)
