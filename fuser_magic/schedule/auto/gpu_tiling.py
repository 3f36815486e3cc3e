"""Chooses the loops of a GPU kernel: which dimensions the sides of a block take, and what is left to the grid."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from fuser_magic.domains import Parallel
from fuser_magic.fusion.space import LoopSpace
from fuser_magic.graph.nodes import TINY
from fuser_magic.schedule.auto.tiling import Piece, Run, Tiler, Tiling

WARP = 32
TILE = 32  # the side of the square that a block transposes
THREADS = 256  # in a block
_MOST_THREADS = 512  # a larger block would leave each thread too few registers
_WIDEST_LOAD = 16  # bytes
_ENOUGH_BLOCKS = 512  # a few for each multiprocessor of a large GPU
_VECTORS_PER_THREAD, _MOST_VECTORS_PER_THREAD = 4, 8  # of one row
_MOST_UNROLLED_COST = 400


@dataclass(frozen=True)
class GpuTiling:
    tiling: Tiling
    grid: tuple[Piece, ...]  # the leading pieces, which merge into the block axis
    held_row: Run = ()  # the run that a block keeps in its registers, to read it again after a reduction
    held_per_thread: int = 0


def choose_gpu_tiling(space: LoopSpace, *, flat: bool, may_transpose: bool) -> GpuTiling:
    """`flat` tilings all have one shape of block, so that any number can share a kernel."""
    tiler = _GpuTiler(space)
    if not tiler.runs:
        return GpuTiling(Tiling("pointwise", (), 0, splits_reduction=False), ())
    if not tiler.space.reductions and space.outer == set(range(len(space.extents))):
        if may_transpose and not flat and (tiling := tiler.transposed()):
            return tiling
        if flat or all(map(tiler.is_tiny, tiler.runs[-2:])):
            return tiler.flattened()
    return tiler.in_blocks()


def _power_of_two(at_least: float, low: int, high: int) -> int:
    return max(low, min(high, 1 << (max(math.ceil(at_least), 1) - 1).bit_length()))


class _GpuTiler(Tiler):
    def __init__(self, space: LoopSpace) -> None:
        super().__init__(space)
        self.cost = sum(space.bodies[stage].cost + 1 for stage in space.dims)

    def flattened(self) -> GpuTiling:
        # [I, J] -> [I*J/256, 256]
        everything = tuple(dim for run in self.runs for dim in run)
        lanes = self._lanes(everything) if len(self.runs) == 1 else 1
        pieces = _cut(everything, (THREADS, Parallel.THREAD_X), (lanes, Parallel.VECTOR))
        return self._finished(self.family, pieces[:1], pieces[1:])

    def transposed(self) -> GpuTiling | None:
        # [I, J] -> [I/32 * J/32, 32, 32]
        along = self._across_the_warp()
        whole = self.space.volume(self.space.outer)
        for access in self.space.accesses:
            for run in self.runs:
                if self.is_transposed(access, run, along) and self.space.volume(access.strides) == whole:
                    (down, rows), (across, columns) = (_cut(r, (TILE, Parallel.SERIAL)) for r in (run, along))
                    others = [Piece(other, 0, None) for other in self.runs if other not in (run, along)]
                    return self._finished("transpose", [*others, down, across], [rows, columns])
        return None

    def in_blocks(self) -> GpuTiling:
        # Rows: [I, R] -> [I/4, 4, R/256, 64, 4]. Columns: [R, J] -> [R/128 * J/128, 16, 8, 32, 4]
        space, x = self.space, self._across_the_warp()
        unrolled = self._unrolled(x)
        lanes = 1 if self.is_tiny(x) else self._lanes(x)
        y = self._down_the_block(x, lanes, unrolled)
        vectors = math.ceil(space.volume(x) / lanes)
        wide = self._width(x, y, vectors)
        tall = _power_of_two(space.volume(y), max(1, WARP // wide), max(1, THREADS // wide)) if y else 1
        tall = 1 << tall.bit_length() - 1
        factors: dict[Run, list[tuple[int, Parallel]]] = {run: [] for run in self.runs}
        factors[x] = [(wide, Parallel.THREAD_X), (lanes, Parallel.VECTOR)]
        if y:
            factors[y] = [(tall, Parallel.THREAD_Y)]

        def trips(run: Run) -> int:
            return math.ceil(space.volume(run) / math.prod(factor for factor, _ in factors[run]))

        rolled = sorted((run for run in self.runs if run not in unrolled), key=self.depth)
        blocks = math.prod(trips(run) for run in rolled if self.is_outer(run))
        split = max((run for run in rolled if run[0] in space.split_dims), key=trips, default=None)
        if split and blocks < _ENOUGH_BLOCKS // 2 and trips(split) > 16:
            chunk = _power_of_two(trips(split) * blocks / (2 * _ENOUGH_BLOCKS), 8, 64)
            factors[split].insert(0, (chunk, Parallel.SERIAL))
        else:
            split = None
            if (
                self.is_outer(x)
                and len(rolled) == 1 + bool(y)
                and lanes == 1
                and not unrolled
                and not self.space.reductions
            ):
                several = y if y and trips(x) < 8 else x  # unroll narrow loads, to keep enough in flight
                if self.is_outer(several) and blocks >= 4 * _ENOUGH_BLOCKS and trips(several) >= 8 and self.cost < 60:
                    factors[several].insert(0, (4, Parallel.UNROLL))

        pieces = {run: _cut(run, *factors[run]) for run in self.runs}
        lane = [pieces[x].pop()] if lanes > 1 else []
        grid = [pieces[run].pop(0) for run in ([split] if split else []) + list(filter(self.is_outer, rolled))]
        inner = [piece for run in rolled for piece in pieces[run]]
        inner += [pieces[run][0]._replace(parallel=Parallel.UNROLL) for run in unrolled]
        found = self._finished(self.family, grid, inner + lane, splits_reduction=bool(split))
        inside = {dim for dim in range(len(space.extents)) if dim not in space.outer}
        if space.persistent_dims == inside == set(x) and not split and trips(x) <= _MOST_VECTORS_PER_THREAD:
            return GpuTiling(found.tiling, found.grid, x, trips(x) * lanes * math.prod(map(space.volume, unrolled)))
        return found

    @staticmethod
    def _finished(family: str, grid: list[Piece], inner: list[Piece], *, splits_reduction: bool = False) -> GpuTiling:
        """A split reduction's grid merges only after rfactor has made its chunks an iteration axis."""
        return GpuTiling(
            Tiling(family, (*grid, *inner), 0 if splits_reduction else len(grid), splits_reduction, Parallel.BLOCK),
            (*grid,),
        )

    def _across_the_warp(self) -> Run:
        """The run for thread.x: the one that coalesces most of the traffic."""
        long = [run for run in self.runs if not self.is_tiny(run)]
        last = self.runs[-1]
        if not long:
            return next((run for run in reversed(self.runs) if self.is_outer(run)), last)
        if self.is_tiny(last) and self.is_outer(last) and last[0] not in self.space.discontinuous_dims:
            return last
        votes: Counter[Run] = Counter()
        for access in self.space.accesses:
            if moving := [run for run in long if access.stride(run)]:
                weight = 16 if access.is_store and not self.space.reductions else 1  # only loads can be tiled
                votes[min(moving, key=lambda run: access.stride(run))] += weight * self.space.bytes_of(access)
        return max(reversed(long), key=votes.__getitem__)

    def _down_the_block(self, x: Run, lanes: int, unrolled: list[Run]) -> Run | None:
        """The run for thread.y: an independent one, unless the results are too few to fill the GPU."""
        others = [run for run in self.runs if run != x and run not in unrolled]
        outer, inner = [run for run in others if self.is_outer(run)], [r for r in others if not self.is_outer(r)]
        are_few = self.space.volume(self.space.outer) < lanes * THREADS * _ENOUGH_BLOCKS // 4
        long_inner = [run for run in inner if not self.is_tiny(run)]
        if long_inner and (not (outer or self.is_outer(x)) or (self.is_outer(x) and are_few)):
            return max(long_inner, key=self.space.volume)
        return next((run for run in reversed(outer) if not self.is_tiny(run)), outer[-1] if outer else None)

    def _width(self, x: Run, y: Run | None, vectors: int) -> int:
        if self.is_tiny(x):
            return vectors
        if not self.is_outer(x):
            rows = self.space.volume(self.space.outer)
            each = _VECTORS_PER_THREAD if rows >= _ENOUGH_BLOCKS else 1
            must_grow = self.space.persistent_dims and vectors > THREADS * _VECTORS_PER_THREAD
            return _power_of_two(vectors / each, 8 if y else WARP, _MOST_THREADS if must_grow else THREADS)
        if y is None:
            return THREADS
        if vectors <= WARP:
            return _power_of_two(vectors, 1, WARP)
        widths = (THREADS, 128, 64, WARP) if self.is_outer(y) else (WARP,)
        return next((width for width in widths if -vectors % width <= vectors // 16), WARP)

    def _lanes(self, x: Run) -> int:
        """The lanes that fill the widest load, if every row then starts on a whole vector."""
        moving = [access for access in self.space.accesses if access.stride(x)]
        if not moving or x[-1] in self.space.discontinuous_dims or any(access.strides[x[-1]] != 1 for access in moving):
            return 1
        lanes = _WIDEST_LOAD // max(access.node.dtype.itemsize for access in moving)
        lanes = min(lanes, 4) if self.cost > 40 or self.space.reductions else lanes
        steps = [stride for access in moving for dim, stride in access.strides.items() if dim not in x]
        shifts = [
            entry.start
            for stage, dims in self.space.dims.items()
            for _, index_map in self.space.bodies[stage].reads
            for entry in index_map
            if entry and dims[entry.axis] == x[-1]
        ]
        return math.gcd(lanes, *steps, *shifts)

    def _unrolled(self, x: Run) -> list[Run]:
        """Tiny runs stay inside one thread, which then loads each of their elements once."""
        chosen: list[Run] = []
        for run in reversed(self.runs):
            copies = math.prod(map(self.space.volume, (run, *chosen)))
            fits = copies <= 4 or (copies <= TINY and copies * self.cost <= _MOST_UNROLLED_COST)
            if run != x and fits and self.is_inside(run, x):
                chosen.insert(0, run)
        return sorted(chosen, key=self.depth)


def _cut(run: Run, *factors: tuple[int, Parallel]) -> list[Piece]:
    inner = [factor for factor in factors if factor[0] > 1]
    return [Piece(run, 0, None), *(Piece(run, level, *factor) for level, factor in enumerate(inner, 1))]
