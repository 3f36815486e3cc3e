"""Time tiling, for a stencil, where a task depends only on what the tasks near it did an iteration before.

    for each iteration:            for each tile of tasks:
        for each task: ...             for each of several iterations: the tile, moved back by the reach

The *reach* is the dependence distance, in tasks. It is found from the bytes that each task reads and writes. A tile
stays in the cache for all its iterations, so arrays beyond the cache are fetched once for several.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser_magic.domains import Parallel
from fuser_magic.loops.ir import Block, IndexedLoad, IndexedStore, Load, Loop, Sample, Store, When
from fuser_magic.program.ir import For, Program, walk
from fuser_magic.program.kernels import Reach
from fuser_magic.program.passes.interchange import may_be_reordered
from fuser_magic.symbolic import ONE, Compound, Index, Variable

_Access = Load | Store | IndexedLoad | IndexedStore


class _Footprint(NamedTuple):
    """A task stays between the bytes `first` and `last` of an array, moved on by a step for each plane and each row."""

    first: int
    last: int
    steps: tuple[int, int]


def tile_in_time(program: Program) -> Program:
    program = program.with_loops(lambda loop: [loop._replace(reach=None if loop.is_interchanged else _reach_of(loop))])
    loops = (each for each in walk(program.body) if isinstance(each, For) and (each.reach or each.is_interchanged))
    tiled = {loop.body[0].kernel for loop in loops}
    return program.with_kernels(
        {each: replace(each, kernel=replace(each.kernel, is_tiled_in_time=True)) for each in tiled}
    )


def _reach_of(loop: For) -> Reach | None:
    planned, placements, _ = loop.body[0]
    kernel, phase = planned.kernel, planned.kernel.phases[0]
    if not may_be_reordered(loop) or phase.overlap or any(type(s) is Sample for s in kernel.statements()):
        return None
    partners: dict[Hashable, Hashable] = {second: first for first, second in loop.carried}
    accesses = [(access, loops) for access, loops in _accesses(phase.body, ()) if access.buffer.node]
    height = _height_of(accesses, phase.tasks)
    footprints = defaultdict[Hashable, list[tuple[_Footprint | None, bool]]](list)
    for access, loops in accesses:
        array, offset = placements.get(access.buffer.node, (access.buffer.node, 0))  # type: ignore[arg-type]
        found = _footprint(access, loops, offset, height) if isinstance(access, Load | Store) else None
        footprints[partners.get(array, array)].append((found, isinstance(access, Store | IndexedStore)))
    distances = [(1, 0)]
    for of_one_array in footprints.values():
        for written in {footprint for footprint, is_write in of_one_array if is_write}:
            for other in {footprint for footprint, _ in of_one_array}:
                if not (written and other and written.steps == other.steps and min(written.steps) > 0):
                    return None
                distances += _distances(written, other, height.value)
    return Reach(max(planes for planes, _ in distances), max(rows for _, rows in distances), height.value)


def _distances(written: _Footprint, other: _Footprint, height: int) -> Iterator[tuple[int, int]]:
    """For each number of planes by which two tasks may be apart and still share a byte, the most rows."""
    (plane, row), least, most = written.steps, written.first - other.last, written.last - other.first
    within = (height - 1) * row
    for planes in range(-((within - least) // plane), (most + within) // plane + 1):
        fewest, furthest = -((planes * plane - least) // row), (most - planes * plane) // row
        if rows := range(max(fewest, 1 - height), min(furthest, height - 1) + 1):
            yield abs(planes), max(-rows[0], rows[-1])


def _accesses(block: Block, loops: tuple[Loop, ...]) -> Iterator[tuple[_Access, tuple[Loop, ...]]]:
    """Each with the loops around it."""
    for statement in block:
        if isinstance(statement, Loop | When):
            yield from _accesses(statement.body, (*loops, statement) if isinstance(statement, Loop) else loops)
        elif isinstance(statement, _Access):
            yield statement, loops


def _task_of(loops: Sequence[Loop]) -> Variable | None:
    return next((loop.variable for loop in loops if loop.parallel is Parallel.THREADS), None)


def _height_of(accesses: Sequence[tuple[_Access, Sequence[Loop]]], tasks: Index) -> Index:
    """The extent of the inner one of two axes that are merged for the threads, or else 1."""
    divisors = (
        atom.right
        for access, loops in accesses
        if isinstance(access, Load | Store) and (task := _task_of(loops))
        for atom in access.index.atoms()
        if isinstance(atom, Compound) and atom.operator == "//" and atom.left == task.index
    )
    return next((each for each in divisors if not each.variables and tasks.value % each.value == 0), ONE)


def _footprint(access: Load | Store, loops: Sequence[Loop], offset: int, height: Index) -> _Footprint | None:
    if (task := _task_of(loops)) is None:
        return None
    plane, row = Variable("plane", task.extent), Variable("row", height)
    unmerged = {task: plane.index * height + row.index * (height != 1), (task.index // height).atom: plane.index}
    index = access.index.rewritten(unmerged.get)
    across, within = index.slope(plane), index.slope(row) if height != 1 else ONE
    if across is None or within is None or across.variables or within.variables:
        return None
    stops = {loop.variable: loop.stop for loop in loops if not loop.stop.variables}
    if (bounds := _bounds(start := index.substitute({plane: 0, row: 0}), stops)) is None:
        return None
    # A guard is at least 1 where the access is made. Adding it cancels the lanes past the end of a row.
    tighter = (_bounds(start + guard - 1, stops) for guard in access.mask if task not in guard.variables)
    last, size = min(each[1] for each in (bounds, *tighter) if each), access.buffer.dtype.itemsize
    steps = across.value * size, within.value * size
    return _Footprint(offset + bounds[0] * size, offset + (last + 1) * size - 1, steps)


def _bounds(index: Index, stops: Mapping[Variable, Index]) -> tuple[int, int] | None:
    """For the sizes of this launch. None unless the index is affine in its variables."""
    spans = []
    for variable in index.variables:
        slope, stop = index.slope(variable), stops.get(variable, variable.extent)
        if slope is None or slope.variables or stop.variables:
            return None
        spans.append(slope.value * max(stop.value - 1, 0))
    origin = index.substitute(dict.fromkeys(index.variables, 0)).value
    return origin + sum(min(span, 0) for span in spans), origin + sum(max(span, 0) for span in spans)
