"""The CPU scheduler: tiles the loops, marks the values to keep in cache, and splits reductions with rfactor.

Before: y = exp(x) + b, with loops y[I, J]
After:  y[I:threads, J/16, 16:vector]
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fuser_magic.domains import Parallel
from fuser_magic.fusion.costs import ACCUMULATOR_COST, CACHED_BYTES, FOLD_COST, SERIAL_LANE_COST, cost_strided
from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.materialize import cached_values, rolling_values
from fuser_magic.fusion.space import LoopSpace
from fuser_magic.graph.nodes import TINY, Node, Update, is_float_sum
from fuser_magic.graph.primitives import is_inner_loop
from fuser_magic.schedule.auto.tiling import Piece, Run, Tiler, Tiling, apply_tiling
from fuser_magic.schedule.core.nesting import LONGEST_PLAIN_SUM
from fuser_magic.schedule.core.propagation import Propagator
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.tensor import Tensor

_BAND_ROWS = 32  # in one task of a stencil; the first also computes the halo rows above it
_ROW_BYTES = 1 << 14  # longer rows are cut into strips, so that a rolling buffer stays in cache
_BLOCK = 32  # terms that a float sum adds plainly, before the compensated level above takes their total
_CHUNK = 32  # blocks in one thread's share of a long contiguous reduction
_CHUNK_OF_ROWS = 8  # the same, when each term is a row
_ENOUGH_TASKS = 64
_LARGE_PLANE, _SHORTEST_ROW_TASK = 1 << 17, 512  # bytes
_MOST_UNROLLED_COST = 700
_MANY_ACCESSES = 12
_LANES_OF_A_CALL = 16  # over which a call of a ufunc's inner loop spreads its overhead
_STRIP_BYTES = 8192  # of the columns whose totals stay in the first-level cache
_PERSISTENT_BYTES = 1 << 19
_TRANSPOSED_ROWS = 8
_TILE_ROWS, _TILE_COLUMNS = 128, 512


def schedule_for_cpu(group: Group, vector_bytes: int) -> Schedule:
    if group.draw:
        return Schedule(group, "draw")
    tilings = [_CpuTiler(space, vector_bytes).tiling() for space in group.sections]
    schedule = Schedule(group, tilings[-1].family)
    stencil = _lone_stencil(group, tilings[0])
    if stencil and (kept := rolling_values(group.space, stencil)):
        _roll_buffers(schedule, stencil, kept, tilings[0])
        return schedule
    propagator = Propagator(schedule)
    for space, tiling in zip(group.sections, tilings):
        vector = tiling.pieces[-1].run if tiling.pieces else ()
        schedule.mark_stages(cached_values(space, group.nodes, group.sources, vector))
        apply_tiling(propagator, space, tiling)
    tiling = tilings[0]  # a group with a reduction has only one section
    for stage in group.space.dims:
        tensor = schedule.by_node[stage]
        iterates_chunks = tiling.splits_reduction and tiling.pieces[0].run[0] in group.space.kept[stage]
        if iterates_chunks and tensor.domain.parallel_type(tensor.domain.loop[0]) is Parallel.SERIAL:
            tensor.parallelize(0, Parallel.THREADS)  # replay from a reduction left the chunks serial
        if tensor.is_reduction:
            _reduce_in_levels(tensor, tiling)
    return schedule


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
    if is_float_sum(tensor.node) and serial and levels[-1].domain.loop[serial[-1]].extent == _BLOCK:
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


class _CpuTiler(Tiler):
    """Chooses which run fills the vectors, and how the others nest around it."""

    def __init__(self, space: LoopSpace, vector_bytes: int) -> None:
        super().__init__(space)
        self.stages = list(space.dims)
        computed = [node for stage in self.stages for node in space.bodies[stage].inlined]
        self.itemsize = max(max(node.dtype.itemsize for node in (stage, *stage.operands)) for stage in computed)
        self.itemsize = max(self.itemsize, 4 if any(node.dtype.kind == "f" for node in computed) else 1)
        self.calls_a_library = any(is_inner_loop(node.label) for node in computed)
        self.register_lanes = vector_bytes // self.itemsize

    def tiling(self) -> Tiling:
        if not self.runs:
            return Tiling("pointwise", (), 0, splits_reduction=False)
        vector = min(reversed(self.runs), key=self._cost_of_vectorising) if self.runs[1:] else self.runs[0]
        transposed = self._transposed_run(vector)
        if transposed and not self.space.reductions and self.is_outer(transposed) and self.is_outer(vector):
            return self._transposed(vector, transposed)
        unrolled = self._unrolled(vector)
        order = self._order(vector, unrolled)
        transposed = None if unrolled else transposed
        lanes = min(self.register_lanes, 16) if transposed else self._lanes(vector, unrolled)
        strip = self._strip(vector, order, lanes)
        split = self._run_to_split(order, vector, lanes * strip)

        factors: dict[Run, list[int]] = {run: [] for run in self.runs}
        for run in self._blocked_runs(order, vector, lanes):
            factors[run] = [_BLOCK]
        if split:
            factors[split] = self._chunk_of(split, order, vector, lanes)
        if transposed:  # unroll a few rows, to use all of each cache line of the transposed array
            factors[transposed].append(_TRANSPOSED_ROWS)
        is_one_strip = split and self.extent(vector) <= strip * lanes
        factors[vector] += [strip, lanes] if strip > 1 and not is_one_strip else [lanes]
        pieces = {run: _pieces(run, factors[run]) for run in self.runs}
        lane = pieces[vector].pop()._replace(parallel=Parallel.VECTOR)
        within_strip = [pieces[vector].pop()] if strip > 1 else []
        together = [pieces[transposed].pop()] if transposed else [pieces[run][0] for run in unrolled]
        chunks = [pieces[split].pop(0)] if split else []
        loops = [*chunks, *(piece for run in order for piece in pieces[run]), *within_strip]
        loops += [piece._replace(parallel=Parallel.UNROLL) for piece in together]
        threaded = 1 if split else self._threaded(order, vector, strip)
        return Tiling(self.family, (*loops, lane), threaded, splits_reduction=bool(split))

    def _unrolled(self, vector: Run) -> list[Run]:
        """Tiny runs go inside the vector loop, where their elements can be loaded together."""
        chosen: list[Run] = []
        for run in reversed(self.runs):
            copies = max(self._copies(stage, (run, *chosen)) for stage in self.stages)
            fits = copies <= 64 and (copies <= 4 or self._added_code((run, *chosen)) <= _MOST_UNROLLED_COST)
            chooses = (
                run[0] in self.space.discontinuous_dims and copies <= 64
            )  # unrolled, each copy computes only its own piece
            if run != vector and self.is_tiny(run) and ((self.is_inside(run, vector) and fits) or chooses):
                chosen.insert(0, run)
        return sorted(chosen, key=self.depth)

    def _copies(self, stage: Node, unrolled: Iterable[Run]) -> int:
        return math.prod(self.extent(run) for run in unrolled if run[0] in self.space.dims[stage])

    def _added_code(self, unrolled: Sequence[Run]) -> int:
        """The instructions that unrolling adds. Each copy of a long reduction has its own accumulators."""
        total = 0
        for stage in self.stages:
            totals = ACCUMULATOR_COST if self.space.volume(self.space.reduced(stage)) > LONGEST_PLAIN_SUM else 0
            kept = [run for run in unrolled if run[0] in self.space.kept[stage]]
            total += (self._copies(stage, unrolled) - 1) * (self.space.bodies[stage].cost + 1)
            total += (self._copies(stage, kept) - 1) * totals
        return total

    def _order(self, vector: Run, unrolled: Sequence[Run]) -> list[Run]:
        rolled = [run for run in self.runs if run not in unrolled]
        return sorted(rolled, key=lambda run: (self.depth(run), run == vector))

    def _lanes(self, vector: Run, unrolled: Sequence[Run]) -> int:
        """Vectors are two registers wide, to hide latency, unless the body is long or the run short."""
        if self.is_tiny(vector):
            return self.extent(vector)
        if self.calls_a_library and not unrolled and self.extent(vector) >= 4 * _LANES_OF_A_CALL:
            return max(_LANES_OF_A_CALL, self.register_lanes)
        is_long = unrolled or len(self.space.accesses) > _MANY_ACCESSES
        doubled = not is_long and self.itemsize > 1 and self.extent(vector) >= 8 * self.register_lanes
        return min(64, self.register_lanes * (2 if doubled else 1))

    def _cost_of_vectorising(self, vector: Run) -> float:
        """An estimate, in instructions, of the whole kernel."""
        unrolled = self._unrolled(vector)
        order = self._order(vector, unrolled)
        trips = {run: self.extent(run) for run in self.runs}
        lanes = min(self.register_lanes, self.extent(vector))
        trips[vector] = math.ceil(trips[vector] / lanes)
        total = math.inf if self.is_tiny(vector) and vector[0] in self.space.discontinuous_dims else 0.0
        for stage in self.stages:
            own = [run for run in self.runs if run[0] in self.space.all_dims[stage]]
            total += math.prod(trips[run] for run in own) * (self.space.bodies[stage].cost + 1)
            if self._goes_lane_by_lane(stage, vector):
                total += self.space.volume(self.space.all_dims[stage]) * SERIAL_LANE_COST
            if vector[0] in self.space.reduced(stage):
                total += self.space.volume(self.space.kept[stage]) * FOLD_COST
        for access in self.space.accesses:
            own = [run for run in order if run[0] in self.space.all_dims[access.stage]]
            moving = [place for place, run in enumerate(own) if access.stride(run)]
            loops = [*own[: max(moving, default=-1) + 1], *(run for run in unrolled if access.stride(run))]
            together = math.prod(self.extent(run) for run in unrolled if access.stride(run))
            each = cost_strided(access.stride(vector), lanes, together, access.is_store)
            total += math.prod(trips[run] for run in loops) * each
        return total

    def _goes_lane_by_lane(self, stage: Node, vector: Run) -> bool:
        if isinstance(stage, Update):
            return vector[0] in self.space.dims[stage][: stage.trailing.start]
        return vector[0] == self.space.serial.get(stage)

    def _transposed_run(self, vector: Run) -> Run | None:
        """The run that a large array is contiguous along, where that is not the vector run."""
        for access in self.space.accesses:
            stays_in_cache = self.space.reductions and self.space.bytes_of(access) <= CACHED_BYTES
            for run in self.runs:
                if self.is_transposed(access, run, vector) and not stays_in_cache:
                    return run
        return None

    def _transposed(self, vector: Run, transposed: Run) -> Tiling:
        """Cache tiles, of which a few rows at a time are transposed in registers."""
        lanes = min(self.register_lanes, 16)
        rows = min(lanes, 8, max(2, 16 // self.itemsize))  # more rows are more streams than the prefetcher follows
        tall = _TILE_ROWS if self.extent(transposed) >= 16 * _TILE_ROWS else _TILE_ROWS // 2
        down, across = _pieces(transposed, [tall // rows, rows]), _pieces(vector, [_TILE_COLUMNS // lanes, lanes])
        others = [Piece(run, 0, None) for run in self._order(vector, ()) if run not in (vector, transposed)]
        outer = [piece for piece in others if self.is_outer(piece.run)]
        square = down[2]._replace(parallel=Parallel.UNROLL), across[2]._replace(parallel=Parallel.VECTOR)
        pieces = (*outer, down[0], across[0], *others[len(outer) :], down[1], across[1], *square)
        return Tiling("transpose", pieces, len(outer) + 1, splits_reduction=False)

    def _strip(self, vector: Run, order: Sequence[Run], lanes: int) -> int:
        """How many vectors wide the strip of columns is that the inner loops stream through."""
        inner = order[order.index(vector) + 1 :]
        if self.is_tiny(vector) or not self.is_outer(vector):
            return 1
        if inner and any(a.stride(vector) > 4 and not any(map(a.stride, inner)) for a in self.space.accesses):
            return 1  # a load with a long stride is costly, and so is to stay outside the inner loops
        streams = any(a.stride(vector) == 1 and a.stride(run) > TINY for a in self.space.accesses for run in inner)
        outside = math.prod(map(self.extent, order[: order.index(vector)]))
        few_long_rows = 1 < outside < _ENOUGH_TASKS // 4 and self.extent(vector) > 1 << 16
        if not (streams or few_long_rows):
            return 1
        rows = self.space.volume(self.space.persistent_dims)
        strip_bytes = 256 if rows * _STRIP_BYTES > _PERSISTENT_BYTES * 8 else 1024 if rows > 64 else _STRIP_BYTES
        return max(1, strip_bytes // (lanes * self.itemsize))

    def _run_to_split(self, order: Sequence[Run], vector: Run, width: int) -> Run | None:
        """The reduced run to cut into chunks, where the results alone are too few to keep threads busy."""
        reduced = [run for run in order if run[0] in self.space.split_dims]
        if not reduced:
            return None
        longest = max(reduced, key=self.extent) if self.extent(reduced[0]) < _ENOUGH_TASKS else reduced[0]
        if not self.space.outer:
            return None if self.is_tiny(longest) else longest
        tasks = self.space.volume(self.space.outer) / (width if self.is_outer(vector) else 1)
        chunk = _BLOCK * (_CHUNK * width if longest == vector else _CHUNK_OF_ROWS)
        return longest if tasks < _ENOUGH_TASKS and self.extent(longest) > 2 * chunk * max(1, tasks / 8) else None

    def _chunk_of(self, split: Run, order: Sequence[Run], vector: Run, lanes: int) -> list[int]:
        """The split factors of a chunk. The more work each term takes, the fewer terms make a task."""
        within = [run for run in order if run != split and not self.is_outer(run)]
        vectors = math.prod(map(self.extent, within)) / (lanes if vector in within else 1)
        if vectors >= _CHUNK_OF_ROWS * _BLOCK:
            return []
        return [_BLOCK] if vectors >= _CHUNK_OF_ROWS else [_CHUNK if split == vector else _CHUNK_OF_ROWS, _BLOCK]

    def _blocked_runs(self, order: Sequence[Run], vector: Run, lanes: int) -> Iterable[Run]:
        for stage in filter(is_float_sum, self.space.reductions):
            reduced = [run for run in order if run[0] in self.space.reduced(stage)]
            terms = math.prod(math.ceil(self.extent(run) / (lanes if run == vector else 1)) for run in reduced)
            if terms > LONGEST_PLAIN_SUM and not self.is_tiny(reduced[-1]):
                yield reduced[-1]

    def _threaded(self, order: Sequence[Run], vector: Run, strip: int) -> int:
        """How many leading loops merge for the threads. The vector loop does not: each vector would need a division."""
        leading = next((place for place, run in enumerate(order) if not self.is_outer(run)), len(order))
        count = 0
        while count < leading and math.prod(map(self.extent, order[:count])) < _ENOUGH_TASKS:
            if order[count] == vector and count and strip == 1:
                break
            count += 1
        return 2 if count == 1 < leading and self._has_large_planes(order, vector) else count

    def _has_large_planes(self, order: Sequence[Run], vector: Run) -> bool:
        """Then each row is a task, so that time tiling can cut a stencil's planes to fit the cache."""
        if len(order) != 3 or order[2] != vector or self.space.reductions or self.space.discontinuous_dims:
            return False
        rows, row = map(self.extent, order[1:])
        whole_arrays = sum(all(map(access.stride, order)) for access in self.space.accesses)
        has_long_rows = row * self.itemsize >= _SHORTEST_ROW_TASK
        return has_long_rows and whole_arrays > 3 and rows * row * self.itemsize >= _LARGE_PLANE


def _pieces(run: Run, factors: Sequence[int]) -> list[Piece]:
    return [Piece(run, level, extent) for level, extent in enumerate((None, *factors))]
