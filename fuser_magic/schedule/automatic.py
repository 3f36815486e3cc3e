"""Applies a tiling: transforms a reference tensor, and lets replay carry that to the rest of the group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fuser_magic.domains import IterDomain, Parallel
from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.reads import reach_of
from fuser_magic.fusion.space import Dim
from fuser_magic.graph.nodes import Elementwise, View
from fuser_magic.schedule.cpu_tiling import BLOCK, Piece, Tiling, by_run, choose_tiling, is_float_sum
from fuser_magic.schedule.propagation import Origins, propagate
from fuser_magic.schedule.schedule import Schedule
from fuser_magic.schedule.tensor import Tensor

_LARGEST_BUFFER = 1 << 18  # bytes; a longer row is computed twice rather than kept
_WORTH_KEEPING = 12  # the cost past which loading a value beats computing it again


def schedule_for_cpu(group: Group, vector_bytes: int) -> Schedule:
    schedule, tiling = Schedule(group), choose_tiling(group.space, vector_bytes)
    schedule.scheduler = tiling.family
    _choose_buffers(schedule)
    apply_tiling(schedule, tiling)
    for stage in group.space.dims:
        if schedule.by_node[stage].is_reduction:
            _reduce_in_levels(schedule.by_node[stage], tiling)
    return schedule


def apply_tiling(schedule: Schedule, tiling: Tiling) -> None:
    """One reference is usually enough. A stage with dimensions that it lacks becomes the next."""
    space = schedule.group.space
    dims = {
        axis: dim
        for stage, stage_dims in space.dims.items()
        for axis, dim in zip(schedule.by_node[stage].axes, stage_dims)
        if dim is not None
    }
    settled: set[Tensor] = set()
    for stage in sorted(reversed(list(space.dims)), key=lambda stage: -len(space.all_dims(stage))):
        if (reference := schedule.by_node[stage]) not in settled:
            _transform(reference, [dims.get(axis) for axis in reference.axes], tiling)
            settled |= propagate(schedule, [reference], settled, partial(_lines_up, dims))


def _lines_up(dims: dict[IterDomain, Dim], tensor: Tensor, origins: Origins) -> bool:
    """A stage takes a replay only along a path that identifies each of its dimensions."""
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
            tensor.parallelize(0, Parallel.THREADS)
        elif piece.parallel is not Parallel.SERIAL:
            tensor.parallelize(place, piece.parallel)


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

    chunked = tiling.sweeps and reduced(tensor)[0] == 0
    if chunked:
        stage_first(reduced(tensor)[1:])
    stage_first([place for place in reduced(levels[-1]) if kind(levels[-1], place) is not Parallel.VECTOR])
    serial = [place for place in reduced(levels[-1]) if kind(levels[-1], place) is Parallel.SERIAL]
    if is_float_sum(tensor.node) and serial and levels[-1].domain.loop[serial[-1]].extent == BLOCK:
        stage_first([place for place in reduced(levels[-1]) if place >= serial[-1]])
    for level in levels[1:] if chunked else ():
        level.parallelize(0, Parallel.THREADS)


def _choose_buffers(schedule: Schedule) -> None:
    """Keeps the values that cost more to compute again than to load, where the buffer stays in cache."""
    group, space = schedule.group, schedule.group.space
    boundaries = {*space.dims, *group.sources}
    rows = space.volume(space.outer)
    broadcast = {
        operand.operands[0] if isinstance(operand, View) and operand.size == operand.operands[0].size else operand
        for node in group.nodes
        for operand in node.operands
        if isinstance(node, Elementwise) and 1 < operand.size <= node.size // 8
    }
    for tensor in schedule.tensors:
        node, size = tensor.node, tensor.node.size * tensor.node.dtype.itemsize
        repeated = node in broadcast and size <= _LARGEST_BUFFER  # such as exp(row) in exp(row) * matrix
        revisited = bool(space.revisited) and size <= _LARGEST_BUFFER * rows
        is_candidate = isinstance(node, Elementwise) and node not in boundaries and (repeated or revisited)
        reach = reach_of(node, boundaries) if is_candidate else None
        tensor.may_persist = bool(reach and revisited and reach.cost > _WORTH_KEEPING)
        if reach and repeated and reach.cost > _WORTH_KEEPING:
            tensor.has_own_loops = not any(read in space.dims for read, _ in reach.reads)
