"""From a stage's loop counters back to its indices and guards, and on to addresses in its buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fuser_magic.domains import IterDomain, Merge, Resize, Split, Transform
from fuser_magic.domains.axes import leaves_after, sources_of, steps_leading_to
from fuser_magic.schedule.core.stages import Stage
from fuser_magic.symbolic import ONE, ZERO, Compound, Index, Indicator, Lane, Thread, Variable, lanes_of, product

NO_GUARDS: frozenset[Index] = frozenset()


class Coordinate(NamedTuple):
    """An index along one axis. It is in range wherever all its guards are positive."""

    position: Index
    guards: frozenset[Index] = NO_GUARDS


Point: TypeAlias = tuple[Coordinate, ...]


class Address(NamedTuple):
    """An element of a buffer."""

    offset: Index
    guards: frozenset[Index]
    inside: bool = False  # the offset is in bounds, and no other element's, even where the guards fail
    repeats: bool = False  # the loops come to this offset more than once, and the guards let one visit through


def guards_of(coordinates: Iterable[Coordinate]) -> frozenset[Index]:
    return NO_GUARDS.union(*(coordinate.guards for coordinate in coordinates))


def address_in_array(coordinates: Sequence[Coordinate], strides: Sequence[Index]) -> Address:
    offset = sum((coordinate.position * stride for coordinate, stride in zip(coordinates, strides)), ZERO)
    return Address(offset, guards_of(coordinates))


def address_in_box(coordinates: Sequence[Coordinate], sizes: Sequence[Index]) -> Address:
    strides = [product(sizes[axis + 1 :]) for axis in range(len(sizes))]
    bounds = [(coordinate.position.bounds, size.bounds[0]) for coordinate, size in zip(coordinates, sizes)]
    return address_in_array(coordinates, strides)._replace(inside=all(a >= 0 and b < size for (a, b), size in bounds))


class Indexing:
    def __init__(self, stage: Stage, counters: Sequence[Variable]) -> None:
        self.stage, self.tensor, self.counters = stage, stage.tensor, counters
        domain = stage.tensor.domain
        self.at: dict[IterDomain, Coordinate] = dict.fromkeys(domain.loop, Coordinate(ZERO))
        self.at.update((axis, Coordinate(counter.index)) for axis, counter in zip(stage.loops, counters))
        self.lane = Lane(lanes) if stage.lane and (lanes := stage.size(stage.lane).offset) > 1 else None
        if stage.lane and self.lane:
            self.at[stage.lane] = Coordinate(self.lane.index)
        self.threads = {axis: Thread(stage.parallel_type(axis)[-1], stage.size(axis).offset) for axis in stage.threads}
        self.at.update((axis, Coordinate(thread.index)) for axis, thread in self.threads.items())
        self.is_tile = bool(stage.position) and stage.crosses_threads  # its buffer serves a whole GPU block
        for step in reversed(domain.history):
            self._undo(step)
        self._windows: dict[IterDomain, tuple[int, Index]] = {}  # which result axis each is on, and where it starts
        for axis, (low, _, window) in stage.halos.items():
            is_extra_loop = window is not None and window.definition is None
            extra = self.at[window].position if window and is_extra_loop else ZERO
            self.at[axis] = Coordinate(self.at[axis].position + extra + low, self.at[axis].guards)
            if window:
                start = self.at[axis].position - self.at[window].position
                self._windows[window] = stage.tensor.result.index(axis), start

    def _undo(self, step: Transform) -> None:
        """Works out the coordinates of a step's inputs from those of its outputs."""
        outputs, first = [self.at[axis] for axis in step.outputs], step.inputs[0]
        guards, size = guards_of(outputs), self.stage.size(first)
        match step:
            case Split():
                outer, inner = (self.stage.extents.get(axis, axis.extent) for axis in step.outputs)
                position = outputs[0].position * inner + outputs[1].position
                divides = outer * inner == size - self.stage.widening.get(step.outputs[1], 0)
                if not (divides or first in self.stage.widening):
                    guards -= {outer - outputs[0].position}  # the new guard implies it
                self.at[first] = Coordinate(position, guards if divides else guards | {size - position})
            case Merge():
                inner = self.stage.size(step.inputs[1])
                whole = outputs[0].position
                self.at[first] = Coordinate(whole // inner if size != 1 else ZERO, guards)
                self.at[step.inputs[1]] = Coordinate(whole % inner if size != 1 else whole, guards)
            case Resize():
                position = outputs[0].position - step.left
                self.at[first] = Coordinate(position, guards | {position + 1, size - position})

    def coordinates(self, axes: Sequence[IterDomain]) -> list[Coordinate]:
        """Broadcast axes are always at 0."""
        return [self.at[axis]._replace(position=ZERO) if axis.is_broadcast else self.at[axis] for axis in axes]

    @cached_property
    def result_guards(self) -> frozenset[Index]:
        return guards_of(self.coordinates(self.tensor.domain.result))

    @cached_property
    def all_guards(self) -> frozenset[Index]:
        return guards_of(self.coordinates(self.tensor.axes)) | self.result_guards

    @cached_property
    def rolling(self) -> IterDomain | None:
        """The halo loop of a rolling buffer, of which only the last row is new in each iteration."""
        stage = self.stage
        if not stage.rolls or any(isinstance(step, Resize) for step in stage.tensor.domain.transforms):
            return None
        counter = self.counters[stage.position - 1]
        moving = [axis for axis in stage.tensor.domain.result if counter in self.at[axis].position.variables]
        if len(moving) != 1 or moving[0] not in stage.halos or self.at[moving[0]].position.slope(counter) != ONE:
            return None
        window = stage.halos[moving[0]].window
        return window if window in stage.loops and window and window.definition is None else None

    @cached_property
    def buffer_axes(self) -> list[IterDomain]:
        """The axes of the result that the shared loops leave open, in the order of the private loops."""
        stage, domain = self.stage, self.tensor.domain
        shared = stage.loops[: stage.position]
        if shared and not self.is_tile:  # each thread keeps its own part
            shared += [axis for axis in stage.threads if not axis.is_reduction]
        left = leaves_after(domain.result, steps_leading_to(shared, domain.transforms))
        axes = [axis for axis in dict.fromkeys((*left, *self._windows)) if axis not in shared and not axis.is_broadcast]
        walk = [sources_of([axis], domain.transforms) for axis in (*stage.loops, *stage.threads, stage.lane) if axis]
        return sorted(axes, key=lambda axis: max(depth for depth, sources in enumerate(walk) if axis in sources))

    @cached_property
    def buffer_shape(self) -> list[Index]:
        shape = [self.stage.size(axis) for axis in self.buffer_axes]
        if self.is_tile and len(shape) > 1 and shape[-1].value % 2 == 0:
            shape[-1] += 1  # so that a column's elements lie in different banks of shared memory
        return shape

    @cached_property
    def address_in_result(self) -> Address:
        offset = address_in_array(self.coordinates(self.tensor.result), self.tensor.strides or ()).offset
        return Address(offset + self.tensor.offset, self.result_guards, repeats=self._repeats)

    @cached_property
    def address_in_buffer(self) -> Address:
        result = self.coordinates(self.tensor.result)
        address = self._address(result, {axis: self.at[axis] for axis in self.buffer_axes})
        inside = address.inside and not (self.rolling or self._repeats)
        return Address(address.offset, self.result_guards, inside, self._repeats)

    @cached_property
    def _repeats(self) -> bool:
        """Whether a broadcast axis was split or resized, and then given a loop."""
        return any(axis.is_broadcast and self.at[axis].position.variables for axis in self.tensor.result)

    def address_read_by(self, reader: Indexing, coordinates: Sequence[Coordinate]) -> Address:
        """Where `reader` finds our result at `coordinates`."""
        index_map = next(index_map for stage, index_map in self.stage.readers if stage is reader.stage)
        _, matched = self.stage.match(reader.stage, index_map, self.stage.position)
        address = self._address(
            coordinates, {axis: reader.at[matched[axis]] for axis in self.buffer_axes if axis in matched}
        )
        # No coordinate carries the guards of a broadcast axis, yet nothing was stored where they fail.
        shared = set(self.counters[: self.stage.position])
        skipped = {guard for guard in self.result_guards if guard.variables <= shared}
        broadcasts = [axis for axis in self.tensor.domain.result if axis.is_broadcast]
        if any(self.at[axis].position.variables - shared for axis in broadcasts):
            skipped |= reader.all_guards
        return address._replace(guards=address.guards | skipped)

    def _address(self, result: Sequence[Coordinate], pieces: Mapping[IterDomain, Coordinate]) -> Address:
        found = []
        for axis, size in zip(self.buffer_axes, self.buffer_shape):
            if axis in self._windows:
                result_axis, start = self._windows[axis]
                position, guards = result[result_axis]
                found.append(Coordinate(position % size if axis is self.rolling else position - start, guards))
            elif axis in self.tensor.result:
                found.append(result[self.tensor.result.index(axis)])
            else:
                found.append(pieces[axis])
        address = address_in_box(found, self.buffer_shape)
        return address._replace(guards=address.guards | guards_of(result))


class WrapPoint(NamedTuple):
    guard: Index
    before: Index  # the index in the lanes where the guard holds
    after: Index


def wrap_point_of(index: Index) -> WrapPoint | None:
    """Where a vector passes the end of a rolled axis or a reshaped row. Two masked loads then replace a gather."""
    if index.lanes == 1:
        return None
    wraps = {atom for atom in index.atoms() if isinstance(atom, Compound) and _is_discontinuous(atom)}
    if len(wraps) != 1:
        return None
    (wrap,) = wraps
    if isinstance(wrap, Indicator):
        guard, before, after = wrap.guard, Index.of(1), Index.of(0)
    else:
        lane = next(variable for variable in wrap.variables if isinstance(variable, Lane))
        if wrap.left.slope(lane) != 1 or wrap.right.value < lane.count:
            return None
        before = wrap.left.substitute({lane: 0}) // wrap.right
        guard, after = (before + 1) * wrap.right - wrap.left, before + 1
    return WrapPoint(guard, *(index.rewritten({wrap: side}.get) for side in (before, after)))  # type: ignore[arg-type]


def _is_discontinuous(atom: Compound) -> bool:
    """Whether the atom itself, and nothing inside it, keeps an index from growing evenly along the lanes."""
    if lanes_of(atom.variables) == 1 or not (isinstance(atom, Indicator) or atom.operator == "//"):
        return False
    inner = (atom.guard if isinstance(atom, Indicator) else atom.left).atoms()
    return not any(isinstance(other, Compound) and lanes_of(other.variables) > 1 for other in inner)
