"""The GPU scheduler: applies a tiling, then adds shared-memory tiles, rows in registers or a split reduction.

y = exp(x)                  y[I]        ->      y[I/1024:block, 256:thread.x, 4:vector]
s = x.sum(1)                s[I, R]     ->      s[I/4:block, 4:thread.y, R/256, R64:thread.x, R4:vector]
"""

from __future__ import annotations

from collections.abc import Iterator

from fuser_magic.domains import IterDomain, Parallel, TensorDomain
from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.materialize import fits_in_registers, persistent_values
from fuser_magic.fusion.space import Dim, LoopSpace
from fuser_magic.graph.nodes import Elementwise, Node, View
from fuser_magic.schedule.auto.gpu_tiling import THREADS, TILE, GpuTiling, choose_gpu_tiling
from fuser_magic.schedule.auto.tiling import apply_tiling
from fuser_magic.schedule.core.propagation import Propagator
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.tensor import Tensor

_MOST_TILES = 3


def schedule_for_gpu(group: Group) -> Schedule:
    flat = len(group.sections) > 1
    tilings = [choose_gpu_tiling(space, flat=flat, may_transpose=True) for space in group.sections]
    if tilings[0].tiling.family == "transpose":
        if schedule := _transposed(group, tilings[0]):
            return schedule
        tilings = [choose_gpu_tiling(group.space, flat=False, may_transpose=False)]
    if tilings[0].held_row and (schedule := _with_rows_held(group, tilings[0])):
        return schedule
    schedule = _new_schedule(group, tilings[0])
    propagator = Propagator(schedule)
    for space, chosen in zip(group.sections, tilings):
        apply_tiling(propagator, space, chosen.tiling)
    if tilings[0].tiling.splits_reduction:
        for stage in group.space.dims:
            _split_reduction(schedule.by_node[stage], group.space, tilings[0])
    return schedule


def _new_schedule(group: Group, chosen: GpuTiling, fixed_dims: tuple[Dim, ...] = ()) -> Schedule:
    schedule = Schedule(group, fixed_dims)
    schedule.scheduler = chosen.tiling.family
    return schedule


def _with_rows_held(group: Group, chosen: GpuTiling) -> Schedule | None:
    """Keeps persistent values in registers, if they fit. Registers have no addresses, so the row's length is fixed."""
    whole = [node for node, _ in _whole_and_read_one_way(group.space)]
    candidates = {node for node in whole if node in group.sources or isinstance(node, Elementwise)}
    held = persistent_values(group.nodes, group.sources, group.stages, candidates)
    if not fits_in_registers(held, chosen.held_per_thread):
        return None
    schedule = _new_schedule(group, chosen, chosen.held_row)
    for tensor in (schedule.by_node[node] for node in whole if node in held):
        (_cached(tensor, "row") if tensor.is_source else tensor).is_stage = True
    apply_tiling(Propagator(schedule), group.space, chosen.tiling)
    return schedule


def _transposed(group: Group, chosen: GpuTiling) -> Schedule | None:
    """Transposed arrays go through a tile in shared memory, which the block reads and writes by rows."""
    schedule, space = _new_schedule(group, chosen), group.space
    down, across = (piece.run[-1] for piece in chosen.tiling.pieces[-2:])
    transposed = [
        schedule.by_node[node]
        for node, dims in _whole_and_read_one_way(space)
        if (strides := dict(zip(dims, map(abs, _strides_in_memory(node, group))))) and strides[down] < strides[across]
    ]
    references = [schedule.by_node[stage] for stage in space.dims]
    transposed = [t for t in transposed if not any(operand in transposed for operand, _ in t.operands)]
    if not transposed:
        return None
    tiles = [_cached(tensor, "tile") for tensor in transposed[:_MOST_TILES]]
    apply_tiling(Propagator(schedule), space, chosen.tiling)  # [I/32 * J/32, 32, 32]
    for tile in tiles:
        tile.reorder({-1: -2})
    for tensor in *tiles, *references:  # [I/32 * J/32, 4, 8, 32]
        tensor.split(-2, THREADS // TILE).parallelize(-2, Parallel.THREAD_Y).parallelize(-1, Parallel.THREAD_X)
    propagator = Propagator(schedule)
    propagator.scheduled.update(tiles)
    propagator.propagate(references)
    return schedule


def _strides_in_memory(node: Node, group: Group) -> tuple[int, ...]:
    if node in group.sources:
        return group.strides[node]
    if not (isinstance(node, View) and node.operands[0] in group.sources):
        return ()
    entries = list(zip(node.view_map, group.strides[node.operands[0]]))
    return tuple(sum(p.step * stride for p, stride in entries if p.axis == axis) for axis in range(len(node.shape)))


def _whole_and_read_one_way(space: LoopSpace) -> Iterator[tuple[Node, tuple[Dim | None, ...]]]:
    """The nodes that span the loops, and whose axes are the same dimensions to every stage that uses them."""
    ways: dict[Node, set[tuple[Dim | None, ...]]] = {}
    for stage, dims in space.dims.items():
        body = space.bodies[stage]
        for node, index_map in (
            *body.reads,
            *((n, index_map) for n, paths in body.inlined.items() for index_map in paths),
        ):
            if node not in space.dims:
                ways.setdefault(node, set()).add(tuple(dims[k.axis] if k and k.whole else None for k in index_map))
    for node, (way, *others) in ways.items():
        real = [dim for dim, extent in zip(way, node.shape) if extent > 1]
        if not others and len(real) == len(space.extents) and set(real) == set(range(len(real))):
            yield node, way


def _cached(tensor: Tensor, suffix: str) -> Tensor:
    """Puts a copy between a tensor and its consumers."""
    schedule, source = tensor.schedule, tensor.node
    node = Elementwise(source.shape, source.dtype, (source,), source.origin, "copy")
    domain = TensorDomain.of([IterDomain(axis.extent, axis.kind) for axis in tensor.result])
    copy = schedule.by_node[node] = Tensor(schedule, node, schedule.unused_name(f"{tensor.name}_{suffix}"), domain)
    for consumer in schedule.tensors:
        consumer.operands = [
            (copy if operand is tensor else operand, index_map) for operand, index_map in consumer.operands
        ]
    copy.set_operand(tensor)
    schedule.tensors.insert(schedule.tensors.index(tensor) + 1, copy)
    return copy


def _split_reduction(tensor: Tensor, space: LoopSpace, chosen: GpuTiling) -> None:
    """Each block reduces one chunk. A second stage then folds their totals, always in the same order."""
    in_grid = sum(piece.run[0] in space.all_dims[tensor.node] for piece in chosen.grid)
    if chosen.grid[0].run[0] not in space.reduced(tensor.node):
        _bind_grid(tensor, in_grid)
        return
    # [R/c, Rc, R256, R4] becomes [I/c, Rc, R256, R4] and [R/c/256, R256]
    domain = tensor.domain
    inner = [axis for axis in domain.loop[1:] if axis.is_reduction]
    sides = [(a.extent.offset, domain.parallel_type(a)) for a in inner if domain.parallel_type(a).is_within_block]
    _bind_grid(tensor.rfactor(list(map(domain.loop.index, inner))), in_grid)
    loop = tensor.domain.loop
    place = max(n for n, axis in enumerate(loop) if tensor.domain.parallel_type(axis) is not Parallel.VECTOR)
    tensor.reorder({0: place})
    for count, side in reversed(sides):
        tensor.split(place, count).parallelize(place + 1, side)
    _bind_grid(tensor, in_grid - 1)


def _bind_grid(tensor: Tensor, axes: int) -> None:
    for _ in range(axes - 1):
        tensor.merge(0, 1)
    if axes:
        tensor.parallelize(0, Parallel.BLOCK)
