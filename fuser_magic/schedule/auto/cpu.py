"""Applies a tiling: transforms a reference tensor, and lets replay carry that to the rest of the group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fuser_magic.domains import IterDomain, Parallel
from fuser_magic.fusion.costs import CACHED_BYTES, cost_inlined
from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.space import Dim, LoopSpace
from fuser_magic.graph.nodes import TINY, Elementwise, Node, View
from fuser_magic.schedule.auto.cpu_tiling import BLOCK, Piece, Tiling, by_run, choose_tiling, is_float_sum
from fuser_magic.schedule.auto.stencil import keep_rows, rows_worth_keeping
from fuser_magic.schedule.core.propagation import Origins, Propagator
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.tensor import Tensor

_WORTH_KEEPING = 12  # the cost past which loading a value beats computing it again
_WORTH_KEEPING_AHEAD = 6  # the same for one row that every row uses, such as the means of columns


def schedule_for_cpu(group: Group, vector_bytes: int) -> Schedule:
    schedule, tilings = Schedule(group), [choose_tiling(space, vector_bytes) for space in group.sections]
    schedule.scheduler = tilings[0].family
    for tensor in schedule.tensors:
        tensor.may_persist = False
    if len(tilings) == 1 and (kept := rows_worth_keeping(group.space, tilings[0])):
        keep_rows(schedule, kept, tilings[0])
        return schedule
    propagator = Propagator(schedule)
    for space, tiling in zip(group.sections, tilings):
        _choose_buffers(schedule, space, tiling)
        apply_tiling(propagator, space, tiling)
    for space, tiling in zip(group.sections, tilings):
        for stage in space.dims:
            if tiling.splits_reduction and tiling.pieces[0].run[0] in space.kept(stage):
                _share_chunks(schedule.by_node[stage])
            if schedule.by_node[stage].is_reduction:
                _reduce_in_levels(schedule.by_node[stage], tiling)
    return schedule


def apply_tiling(propagator: Propagator, space: LoopSpace, tiling: Tiling) -> None:
    """One reference is usually enough. A stage with dimensions that it lacks becomes the next."""
    tensors = propagator.schedule.by_node
    dims = {
        axis: dim
        for stage, stage_dims in space.dims.items()
        for axis, dim in zip(tensors[stage].axes, stage_dims)
        if dim is not None
    }
    for stage in sorted(space.dims, key=lambda stage: len(space.all_dims(stage)))[::-1]:
        if (reference := tensors[stage]) not in propagator.scheduled:
            _transform(reference, [dims.get(axis) for axis in reference.axes], tiling)
            propagator.propagate([reference], partial(_lines_up, space, dims))


def _lines_up(space: LoopSpace, dims: dict[IterDomain, Dim], tensor: Tensor, origins: Origins) -> bool:
    """A stage takes a replay only along a path that identifies each of its dimensions."""
    if tensor.node not in space.dims:
        return not tensor.is_output
    return all(axis in origins and dims[origins[axis]] == dims[axis] for axis in tensor.axes if axis in dims)


def _transform(tensor: Tensor, dims: Sequence[Dim | None], tiling: Tiling) -> None:
    # For rows of J, with 16 lanes: [I, J] -> [I, J/16, 16]
    labels: list[Piece | Dim | None] = list(dims)  # what each loop axis is by now
    pieces = [piece for piece in tiling.pieces if piece.run[0] in dims]
    for run, (whole, *inner) in by_run(pieces).items():
        for dim in run[1:]:
            outer_place, inner_place = labels.index(run[0]), labels.index(dim)
            tensor.merge(outer_place, inner_place)
            labels[min(outer_place, inner_place)] = run[0]
            del labels[max(outer_place, inner_place)]
        place = labels.index(run[0])
        for piece in reversed(inner):
            tensor.split(place, piece.extent or 1)
        labels[place : place + 1] = whole, *inner
    moves = {labels.index(piece): place for place, piece in enumerate(pieces)}
    if any(old != new for old, new in moves.items()):
        tensor.reorder(moves)

    threaded = [piece for piece in pieces if piece in tiling.pieces[: tiling.threaded]]
    for _ in threaded[1:]:
        tensor.merge(0, 1)
    for place, piece in enumerate(pieces[max(len(threaded) - 1, 0) :]):
        if threaded and place == 0 and not tensor.domain.loop[0].is_reduction:
            tensor.parallelize(0, tiling.tasks)
        elif piece.parallel is not Parallel.SERIAL:
            tensor.parallelize(place, piece.parallel)


def _share_chunks(tensor: Tensor) -> None:
    """Replay from a reduction brings its chunks but no threads, which only its first level may have."""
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


def _choose_buffers(schedule: Schedule, space: LoopSpace, tiling: Tiling) -> None:
    """Keeps the values that cost more to compute again than to load, where the buffer stays in cache."""
    stored = {*space.dims, *schedule.group.sources}
    computed = dict.fromkeys(node for stage in space.dims for node in space.bodies[stage].inlined)
    repeated = {  # such as exp(row) in exp(row) * matrix
        operand.operands[0] if isinstance(operand, View) and operand.size == operand.operands[0].size else operand
        for node in computed
        for operand in node.operands
        if isinstance(node, Elementwise) and 1 < operand.size <= node.size // 8
    }
    from_stages: set[Node] = set(space.dims)
    for node in schedule.group.nodes if repeated else ():
        if node in computed and not from_stages.isdisjoint(node.operands):
            from_stages.add(node)
    rows = space.volume(space.outer) if space.persistent_dims else 0
    for node in computed:
        tensor, size = schedule.by_node[node], node.nbytes
        ahead = node in repeated and node not in from_stages and size <= CACHED_BYTES
        by_row = size <= CACHED_BYTES * rows
        if (ahead or by_row) and isinstance(node, Elementwise):
            least = _WORTH_KEEPING_AHEAD if ahead and _varies_by_lane(node, space, tiling) else _WORTH_KEEPING
            if cost_inlined(node, stored) > least:
                tensor.may_persist = by_row
                tensor.is_stage |= ahead


def _varies_by_lane(node: Node, space: LoopSpace, tiling: Tiling) -> bool:
    """Along a vector axis that has a loop, out of which nothing could then hoist it."""
    vector = tiling.pieces[-1].run
    return space.volume(vector) > TINY and any(
        entry and dims[entry.axis] in vector
        for stage, dims in space.dims.items()
        for index_map in space.bodies[stage].inlined.get(node, ())
        for entry in index_map
    )
