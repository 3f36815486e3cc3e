"""Chooses the loops of a CPU kernel: which dimension fills the vectors, and how the rest nest around it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fuser_magic.domains import Parallel
from fuser_magic.fusion.costs import ACCUMULATOR_COST, CACHED_BYTES, FOLD_COST, cost_strided
from fuser_magic.fusion.space import ArrayAccess, Dim, LoopSpace
from fuser_magic.graph.nodes import TINY, Node, Reduce
from fuser_magic.schedule.auto.families import family_of
from fuser_magic.schedule.core.rules import LONGEST_PLAIN_SUM

Run: TypeAlias = tuple[Dim, ...]
"""Dimensions that follow each other in every array, outermost first, and so merge into one."""

BLOCK = 32  # terms that a float sum adds plainly, before the compensated level above takes their total
_CHUNK = 32  # blocks in one thread's share of a long contiguous reduction
_CHUNK_OF_ROWS = 8  # the same, when each term is a row
_ENOUGH_TASKS = 64
_MOST_UNROLLED_COST = 700
_MANY_ACCESSES = 12
_STRIP_BYTES = 8192  # of the columns whose totals stay in the first-level cache
_PERSISTENT_BYTES = 1 << 19
_TRANSPOSED_ROWS = 8
_TILE_ROWS, _TILE_COLUMNS = 128, 512


class Piece(NamedTuple):
    """One loop. A run is split into pieces; `extent` is None for the outermost, which takes what is left."""

    run: Run
    level: int
    extent: int | None
    parallel: Parallel = Parallel.SERIAL


@dataclass(frozen=True)
class Tiling:
    family: str
    pieces: tuple[Piece, ...]  # outermost first
    threaded: int  # how many leading pieces merge into the axis that threads divide
    splits_reduction: bool  # that axis cuts a reduction into chunks, whose totals a second phase combines
    tasks: Parallel = Parallel.THREADS  # the type of that axis


def choose_tiling(space: LoopSpace, vector_bytes: int) -> Tiling:
    return _CpuTiler(space, vector_bytes).tiling()


def coalesce(space: LoopSpace) -> list[Run]:
    def follows(outer: Dim, inner: Dim) -> bool:
        roles = ({dim in space.kept(s) for dim in (outer, inner) if dim in space.all_dims(s)} for s in space.dims)
        together = all((outer in space.all_dims(s)) == (inner in space.all_dims(s)) for s in space.dims)
        contiguous = all(
            inner not in access.partial
            and access.strides.get(outer, 0) == access.strides.get(inner, 0) * space.extents[inner]
            for access in space.accesses
        )
        continuous = space.discontinuous_dims.isdisjoint((outer, inner)) and outer != space.rows
        return together and contiguous and continuous and all(len(role) <= 1 for role in roles)

    runs: list[Run] = []
    for dim in sorted(range(len(space.extents)), key=lambda dim: -space.log_strides[dim]):
        if runs and follows(runs[-1][-1], dim):
            runs[-1] += (dim,)
        else:
            runs.append((dim,))
    return runs


class _CpuTiler:
    def __init__(self, space: LoopSpace, vector_bytes: int) -> None:
        self.space = space
        self.runs = coalesce(space)
        self.stages = list(space.dims)
        self.reductions = [stage for stage in self.stages if isinstance(stage, Reduce)]
        computed = [node for stage in self.stages for node in space.bodies[stage].inlined]
        self.itemsize = max(max(node.dtype.itemsize for node in (stage, *stage.operands)) for stage in computed)
        self.itemsize = max(self.itemsize, 4 if any(node.dtype.kind == "f" for node in computed) else 1)
        self.register_lanes = vector_bytes // self.itemsize

    def tiling(self) -> Tiling:
        if not self.runs:
            return Tiling("pointwise", (), 0, splits_reduction=False)
        vector = min(reversed(self.runs), key=self._cost_of_vectorising) if self.runs[1:] else self.runs[0]
        transposed = self._transposed_run(vector)
        if transposed and not self.reductions and self._is_outer(transposed) and self._is_outer(vector):
            return self._transposed(vector, transposed)
        unrolled = self._unrolled(vector)
        order = self._order(vector, unrolled)
        transposed = None if unrolled else transposed
        lanes = min(self.register_lanes, 16) if transposed else self._lanes(vector, unrolled)
        strip = self._strip(vector, order, lanes)
        split = self._run_to_split(order, vector, lanes * strip)

        factors: dict[Run, list[int]] = {run: [] for run in self.runs}
        for run in self._blocked_runs(order, vector, lanes):
            factors[run] = [BLOCK]
        if split:
            factors[split] = self._chunk_of(split, order, vector, lanes)
        if transposed:  # a few of its rows go inside the vector loop, and use up each cache line of a transposed array
            factors[transposed].append(_TRANSPOSED_ROWS)
        is_one_strip = split and self._extent(vector) <= strip * lanes
        factors[vector] += [strip, lanes] if strip > 1 and not is_one_strip else [lanes]
        pieces = {run: _pieces(run, factors[run]) for run in self.runs}
        lane = pieces[vector].pop()._replace(parallel=Parallel.VECTOR)
        within_strip = [pieces[vector].pop()] if strip > 1 else []
        together = [pieces[transposed].pop()] if transposed else [pieces[run][0] for run in unrolled]
        chunks = [pieces[split].pop(0)] if split else []
        loops = [*chunks, *(piece for run in order for piece in pieces[run]), *within_strip]
        loops += [piece._replace(parallel=Parallel.UNROLL) for piece in together]
        threaded = 1 if split else self._threaded(order, vector, strip)
        return Tiling(family_of(self.space, self.runs), (*loops, lane), threaded, splits_reduction=bool(split))

    def _extent(self, run: Run) -> int:
        return self.space.volume(run)

    def _is_tiny(self, run: Run) -> bool:
        return self._extent(run) <= TINY

    def _is_outer(self, run: Run) -> bool:
        return run[0] in self.space.outer

    def _stride(self, access: ArrayAccess, run: Run) -> int:
        return abs(access.strides.get(run[-1], 0))

    def _unrolled(self, vector: Run) -> list[Run]:
        """Tiny runs go inside the vector loop, where their elements can be loaded together."""
        chosen: list[Run] = []
        for run in reversed(self.runs):
            inside = not self._is_outer(run) or self.runs.index(run) > self.runs.index(vector)
            copies = max(self._copies(stage, (run, *chosen)) for stage in self.stages)
            fits = copies <= 64 and (copies <= 4 or self._added_code((run, *chosen)) <= _MOST_UNROLLED_COST)
            chooses = (
                run[0] in self.space.discontinuous_dims and copies <= 64
            )  # unrolled, each copy computes only its own piece
            if run != vector and self._is_tiny(run) and ((inside and fits) or chooses):
                chosen.insert(0, run)
        return sorted(chosen, key=self._rank)

    def _copies(self, stage: Node, unrolled: Iterable[Run]) -> int:
        return math.prod(self._extent(run) for run in unrolled if run[0] in self.space.dims[stage])

    def _added_code(self, unrolled: Sequence[Run]) -> int:
        """Each copy of a long reduction has totals of its own to clear, carry and combine."""
        total = 0
        for stage in self.stages:
            totals = ACCUMULATOR_COST if self.space.volume(self.space.reduced(stage)) > LONGEST_PLAIN_SUM else 0
            kept = [run for run in unrolled if run[0] in self.space.kept(stage)]
            total += (self._copies(stage, unrolled) - 1) * (self.space.bodies[stage].cost + 1)
            total += (self._copies(stage, kept) - 1) * totals
        return total

    def _rank(self, run: Run) -> int:
        """The more stages iterate a run, the further out it goes, so that what they hand on stays small."""
        body = [
            stage for stage in self.stages if self.space.outer or self.space.split_dims <= self.space.all_dims(stage)
        ]
        present = sum(run[0] in self.space.all_dims(stage) for stage in body)
        return -present - sum(run[0] in self.space.kept(stage) for stage in body)

    def _order(self, vector: Run, unrolled: Sequence[Run]) -> list[Run]:
        rolled = [run for run in self.runs if run not in unrolled]
        return sorted(rolled, key=lambda run: (self._rank(run), run == vector))

    def _lanes(self, vector: Run, unrolled: Sequence[Run]) -> int:
        """Two registers at a time hide latency, unless a long body does that already or the run is short."""
        if self._is_tiny(vector):
            return self._extent(vector)
        is_long = unrolled or len(self.space.accesses) > _MANY_ACCESSES
        doubled = not is_long and self.itemsize > 1 and self._extent(vector) >= 8 * self.register_lanes
        return min(64, self.register_lanes * (2 if doubled else 1))

    def _cost_of_vectorising(self, vector: Run) -> float:
        """An estimate, in instructions, of the whole kernel."""
        unrolled = self._unrolled(vector)
        order = self._order(vector, unrolled)
        trips = {run: self._extent(run) for run in self.runs}
        lanes = min(self.register_lanes, self._extent(vector))
        trips[vector] = math.ceil(trips[vector] / lanes)
        total = math.inf if self._is_tiny(vector) and vector[0] in self.space.discontinuous_dims else 0.0
        for stage in self.stages:
            own = [run for run in self.runs if run[0] in self.space.all_dims(stage)]
            total += math.prod(trips[run] for run in own) * (self.space.bodies[stage].cost + 1)
            if vector[0] in self.space.reduced(stage):
                total += self.space.volume(self.space.kept(stage)) * FOLD_COST
        for access in self.space.accesses:
            own = [run for run in order if run[0] in self.space.all_dims(access.stage)]
            moving = [place for place, run in enumerate(own) if self._stride(access, run)]
            loops = [*own[: max(moving, default=-1) + 1], *(run for run in unrolled if self._stride(access, run))]
            together = math.prod(self._extent(run) for run in unrolled if self._stride(access, run))
            each = cost_strided(self._stride(access, vector), lanes, together, access.is_store)
            total += math.prod(trips[run] for run in loops) * each
        return total

    def _transposed_run(self, vector: Run) -> Run | None:
        """The run that a large array is contiguous along, where that is not the vector run."""
        if self._is_tiny(vector):
            return None
        for access in self.space.accesses:
            for run in self.runs:
                crosses = self._stride(access, run) == 1 and self._stride(access, vector) > TINY
                if crosses and not self._is_tiny(run) and not (self.reductions and self._fits_cache(access)):
                    return run
        return None

    def _fits_cache(self, access: ArrayAccess) -> bool:
        return self.space.volume(access.strides) * access.node.dtype.itemsize <= CACHED_BYTES

    def _transposed(self, vector: Run, transposed: Run) -> Tiling:
        """Tiles that fit the cache, walked a few rows at a time, which are transposed in registers."""
        lanes = min(self.register_lanes, 16)
        rows = min(lanes, 8, max(2, 16 // self.itemsize))  # more rows are more streams than the prefetcher follows
        tall = _TILE_ROWS if self._extent(transposed) >= 16 * _TILE_ROWS else _TILE_ROWS // 2
        down, across = _pieces(transposed, [tall // rows, rows]), _pieces(vector, [_TILE_COLUMNS // lanes, lanes])
        others = [Piece(run, 0, None) for run in self._order(vector, ()) if run not in (vector, transposed)]
        outer = [piece for piece in others if self._is_outer(piece.run)]
        square = down[2]._replace(parallel=Parallel.UNROLL), across[2]._replace(parallel=Parallel.VECTOR)
        pieces = (*outer, down[0], across[0], *others[len(outer) :], down[1], across[1], *square)
        return Tiling("transpose", pieces, len(outer) + 1, splits_reduction=False)

    def _strip(self, vector: Run, order: Sequence[Run], lanes: int) -> int:
        """How many vectors wide the strip of columns is that the inner loops stream through."""
        inner = order[order.index(vector) + 1 :]
        if self._is_tiny(vector) or not all(vector[0] in self.space.kept(stage) for stage in self.stages):
            return 1
        streams = any(
            self._stride(a, vector) == 1 and self._stride(a, run) > TINY for a in self.space.accesses for run in inner
        )
        outside = math.prod(map(self._extent, order[: order.index(vector)]))
        few_long_rows = 1 < outside < _ENOUGH_TASKS // 4 and self._extent(vector) > 1 << 16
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
        longest = max(reduced, key=self._extent) if self._extent(reduced[0]) < _ENOUGH_TASKS else reduced[0]
        if not self.space.outer:
            return None if self._is_tiny(longest) else longest
        tasks = self.space.volume(self.space.outer) / (width if self._is_outer(vector) else 1)
        chunk = BLOCK * (_CHUNK * width if longest == vector else _CHUNK_OF_ROWS)
        return longest if tasks < _ENOUGH_TASKS and self._extent(longest) > 2 * chunk * max(1, tasks / 8) else None

    def _chunk_of(self, split: Run, order: Sequence[Run], vector: Run, lanes: int) -> list[int]:
        """The more work lies behind each term, the fewer make a task."""
        within = [run for run in order if run != split and not self._is_outer(run)]
        vectors = math.prod(map(self._extent, within)) / (lanes if vector in within else 1)
        if vectors >= _CHUNK_OF_ROWS * BLOCK:
            return []
        return [BLOCK] if vectors >= _CHUNK_OF_ROWS else [_CHUNK if split == vector else _CHUNK_OF_ROWS, BLOCK]

    def _blocked_runs(self, order: Sequence[Run], vector: Run, lanes: int) -> Iterable[Run]:
        for stage in filter(is_float_sum, self.reductions):
            reduced = [run for run in order if run[0] in self.space.reduced(stage)]
            terms = math.prod(math.ceil(self._extent(run) / (lanes if run == vector else 1)) for run in reduced)
            if terms > LONGEST_PLAIN_SUM and not self._is_tiny(reduced[-1]):
                yield reduced[-1]

    def _threaded(self, order: Sequence[Run], vector: Run, strip: int) -> int:
        """Leading independent loops merge, short of the vector loop: a division per vector would cost too much."""
        leading = next((place for place, run in enumerate(order) if not self._is_outer(run)), len(order))
        count = 0
        while count < leading and math.prod(map(self._extent, order[:count])) < _ENOUGH_TASKS:
            if order[count] == vector and count and strip == 1:
                break
            count += 1
        return count


def is_float_sum(node: Node) -> bool:
    return isinstance(node, Reduce) and node.op == "add" and node.dtype.kind == "f"


def _pieces(run: Run, factors: Sequence[int]) -> list[Piece]:
    return [Piece(run, level, extent) for level, extent in enumerate((None, *factors))]


def by_run(pieces: Iterable[Piece]) -> Mapping[Run, list[Piece]]:
    runs: dict[Run, list[Piece]] = {}
    for piece in sorted(pieces, key=lambda piece: piece.level):
        runs.setdefault(piece.run, []).append(piece)
    return runs
