"""Loads and stores, each in the cheapest form that its stride across the lanes allows.

A wide load may span elements that it does not need, but never reaches past the ends of its array.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fuser_magic.backends.cpu.builder import BOOL, DType, Register
from fuser_magic.backends.cpu.indices import Indices, fixed_offsets
from fuser_magic.backends.cpu.interleaved import (
    MOST_WAYS_AT_ONCE,
    Access,
    deinterleave,
    interleave,
    padded,
    recut,
)
from fuser_magic.backends.cpu.pointers import STREAM_ALIGNMENT, Pointer
from fuser_magic.backends.cpu.scattered import BYTE, gather, readable, scatter
from fuser_magic.backends.lanes import in_lane, lane_slope, lane_step
from fuser_magic.loops.ir import Buffer, IndexedLoad, Load
from fuser_magic.symbolic import ZERO, Index


class Allocation(NamedTuple):
    """A buffer in memory."""

    origin: Pointer
    low: Register  # the offset of its lowest element
    high: Register  # the offset just past its highest element


def stored_dtype(dtype: DType) -> DType:
    """Bools are bytes in memory, and float16, which is only moved or converted, is held as its bits."""
    return BYTE if dtype == BOOL else np.dtype(np.uint16) if dtype == np.float16 else dtype


def from_stored(value: Register, dtype: DType) -> Register:
    return value.convert(BOOL) if dtype == BOOL else value


def _lanes(access: Access) -> int:
    return max(index.lanes for index in (access.index, *access.mask))


def _reversed_if(backwards: bool, value: Register) -> Register:
    return value.shuffle(range(value.lanes)[::-1]) if backwards else value


class MemoryEmitter:
    """Emits one interleaved group at a time, lowest offset first. Most groups are a single access."""

    def __init__(
        self, indices: Indices, buffers: Mapping[Buffer, Allocation], streamed: Container[Buffer] = ()
    ) -> None:
        self.indices, self.buffers, self.function, self._streamed = indices, buffers, indices.function, streamed

    def at(self, buffer: Buffer, index: Index) -> Pointer:
        return self.buffers[buffer].origin + self.indices.value(index - index.offset) + index.offset

    def load(self, group: Sequence[Access]) -> list[Register]:
        return _Transfer(self, group).load()

    def store(self, group: Sequence[Access], values: Sequence[Register]) -> None:
        transfer, values = _Transfer(self, group), [x.splat(max(_lanes(group[0]), x.lanes)) for x in values]
        (transfer.stream if group[0].buffer in self._streamed else transfer.store)(values)

    def indexed_load(self, access: IndexedLoad, offset: Register, in_range: Register) -> Register:
        function, memory, lanes = self.function, self.buffers[access.buffer], access.lanes
        if offset.lanes == in_range.lanes == 1:  # a gather of whole rows is a plain load at a computed base
            row = Load(access.dtype, lanes, access.buffer, access.index, access.mask)
            result = function.variable(function.constant(0, memory.origin.dtype, _lanes(row)))
            with function.when(in_range), self.indices.scope():
                moved = Allocation(memory.origin + offset, memory.low - offset, memory.high - offset)
                result.set(MemoryEmitter(self.indices, {access.buffer: moved}).load([row])[0])
            return result.get()
        mask = in_range.splat(lanes) & self.indices.holds(access.mask).splat(lanes)
        offsets = self.indices.value(access.index).splat(lanes) + offset.splat(lanes)
        if function.target.masks_gathers(memory.origin.dtype.itemsize) and not function.target.has_slow_gathers:
            return gather(memory.origin, offsets, mask)
        # Masked lanes read the first element instead, which every array has.
        return mask.select((memory.origin + mask.select(offsets, 0)).load(lanes), 0)


class _Transfer:
    """The load or the store of one group."""

    def __init__(self, emitter: MemoryEmitter, group: Sequence[Access]) -> None:
        self.function, self.indices, self.memory = emitter.function, emitter.indices, emitter.buffers[group[0].buffer]
        self._at = partial(emitter.at, group[0].buffer)
        self.group, self.index, self.width = group, group[0].index, len(group)
        self.lanes, self.slope = _lanes(group[0]), lane_slope(self.index)
        step = lane_step(self.index)
        self.backwards = step < 0
        self.ways = abs(step) if abs(step) <= max(self.width, MOST_WAYS_AT_ONCE) else 0  # the interleave factor, or 0
        self.guards = tuple(guard for access in group for guard in access.mask)
        self.can_mask = self.function.target.masks_accesses(self.memory.origin.dtype.itemsize)

    def load(self) -> list[Register]:
        if not self.guards:
            return self._load_every_lane()
        if self.ways == 1 and self.can_mask:
            mask = _reversed_if(self.backwards, self._mask(self.group[0]))
            return [_reversed_if(self.backwards, self._lowest().load(self.lanes, mask))]
        if self.ways:
            low, high = ((self.memory.origin + offset).address for offset in (self.memory.low, self.memory.high))
            columns = self._load_span(readable(self._lowest(), self._span, low, high))
            return [self._mask(access).select(column, 0) for access, column in zip(self.group, columns)]
        if self.index.lanes == 1:  # a masked broadcast
            holds, origin = self.indices.holds(self.guards), self.memory.origin
            element = (origin + holds.any().select(self.indices.value(self.index), self.memory.low)).load()
            return [holds.select(element.splat(self.lanes), 0)]
        zero = self.function.constant(0, self.memory.origin.dtype, self.lanes)
        results = [self.function.variable(zero) for _ in self.group]

        def keep(load: Callable[[], list[Register]]) -> None:
            for result, value in zip(results, load()):
                result.set(value)

        self._either(partial(keep, self._load_every_lane), partial(keep, self._load_some_lanes))
        return [result.get() for result in results]

    def store(self, values: Sequence[Register]) -> None:
        if not self.guards:
            self._store_every_lane(values)
        elif self.ways == 1 and self.function.target.vector_bytes == 64:  # AVX2's masked store can be very slow
            self._store_some_lanes(values)
        elif self.lanes == 1:
            with self.function.when(self.indices.holds(self.guards)), self.indices.scope():
                self._store_every_lane(values)
        else:
            self._either(partial(self._store_every_lane, values), partial(self._store_some_lanes, values))

    def stream(self, values: Sequence[Register]) -> None:
        lowest = self._lowest()
        can_stream = (lowest.address & (STREAM_ALIGNMENT - 1)).equals(0)
        can_stream = can_stream & self.indices.holds_in_every_lane(self.guards) if self.guards else can_stream
        self._branch(can_stream, partial(lowest.stream, *values), partial(self.store, values))

    def _either(self, every_lane: Callable[[], None], some_lanes: Callable[[], None]) -> None:
        self._branch(self.indices.holds_in_every_lane(self.guards), every_lane, some_lanes)

    def _branch(self, condition: Register, usually: Callable[[], None], otherwise: Callable[[], None]) -> None:
        def scoped(branch: Callable[[], None]) -> None:
            with self.indices.scope():
                branch()

        self.function.either(condition, partial(scoped, usually), partial(scoped, otherwise))

    def _mask(self, access: Access) -> Register:
        return self.indices.holds(access.mask).splat(self.lanes)

    def _lowest(self) -> Pointer:
        return self._at(in_lane(self.index, self.index.lanes - 1 if self.backwards else 0))

    @property
    def _span(self) -> int:
        return (self.lanes - 1) * self.ways + self.width

    def _rows(self) -> list[Pointer]:
        """The address of each lane."""
        assert self.slope is not None
        rows = [self._at(in_lane(self.index, 0))]
        for _ in range(self.lanes - 1):
            rows.append(rows[-1] + self.indices.value(self.slope))
        return rows

    def _spread(self, index: Index) -> tuple[Pointer, Register]:
        """A base, and each lane's offset from it. Accesses with one stride share their offsets."""
        start = ZERO if self.slope is None else in_lane(index, 0)
        return self._at(start), self.indices.value(index - start).splat(self.lanes)

    def _load_span(self, lowest: Pointer) -> list[Register]:
        if self.ways <= MOST_WAYS_AT_ONCE:
            parts = [padded(lowest.load(self._span), self.lanes * self.ways)]
        else:
            parts = [(lowest + part * self.lanes).load(self.lanes) for part in range(self.ways)]
        return [_reversed_if(self.backwards, column) for column in deinterleave(parts, self.ways)[: self.width]]

    def _load_every_lane(self) -> list[Register]:
        if self.index.lanes == 1:
            return [self._lowest().load()]
        if self.ways:
            return self._load_span(self._lowest())
        if self.width > 1:
            return deinterleave([row.load(self.width) for row in self._rows()], self.width)
        if distances := fixed_offsets(self.index):  # as in `repeat` and `tile`
            span = (self._lowest() + min(distances)).load(max(distances) - min(distances) + 1)
            return [span.shuffle([distance - min(distances) for distance in distances])]
        base, offsets = self._spread(self.index)
        return [(base + offsets).load(self.lanes)]

    def _load_some_lanes(self) -> list[Register]:
        return [gather(*self._spread(access.index), self._mask(access)) for access in self.group]

    def _store_every_lane(self, values: Sequence[Register]) -> None:
        if self.index.lanes == 1:
            self._lowest().store(values[0] if values[0].lanes == 1 else values[0].shuffle([values[0].lanes - 1]))
        elif self.ways == self.width:
            self._store_span(values, None)
        elif self.ways and self.function.target.vector_bytes == 64:
            self._store_span(values, [self.function.constant(1, BOOL, self.lanes)] * self.width)
        elif self.width > 1:
            for row, data in zip(self._rows(), recut(interleave(values), self.width)):
                row.store(data)
        else:
            base, offsets = self._spread(self.index)
            (base + offsets).store(values[0])

    def _store_some_lanes(self, values: Sequence[Register]) -> None:
        if self.ways and self.can_mask:
            self._store_span(values, list(map(self._mask, self.group)))
        else:
            for access, value in zip(self.group, values):
                scatter(*self._spread(access.index), self._mask(access), value)

    def _store_span(self, values: Sequence[Register], masks: Sequence[Register] | None) -> None:
        def in_memory_order(columns: Sequence[Register]) -> list[Register]:
            padding = [columns[0].like(0)] * (self.ways - self.width)
            return interleave([*(_reversed_if(self.backwards, column) for column in columns), *padding])

        lowest, parts = self._lowest(), in_memory_order(values)
        for number, (part, mask) in enumerate(zip(parts, in_memory_order(masks) if masks else [None] * len(parts))):
            (lowest + number * part.lanes).store(part, mask)
