"""Loads and stores, each in the cheapest form that its step from lane to lane allows.

A wide load may span elements that it does not need, but only between two that it does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from fuser_magic.cpu.builder import BOOL, INDEX, DType, Function, Value
from fuser_magic.cpu.bundles import Access
from fuser_magic.cpu.indices import Indices, in_lane, lane_slope
from fuser_magic.cpu.pointers import Pointer
from fuser_magic.cpu.shuffles import MOST_WAYS_AT_ONCE, deinterleave, interleave, padded, recut
from fuser_magic.loops.ir import Buffer, Gather, Load, Mask
from fuser_magic.symbolic import ZERO, Index

_BYTE = np.dtype(np.uint8)


def stored_dtype(dtype: DType) -> DType:
    """Bools are bytes in memory, and float16 is only ever moved or converted, which its bits will do for."""
    return _BYTE if dtype == BOOL else np.dtype(np.uint16) if dtype == np.float16 else dtype


def _step(index: Index) -> int | None:
    slope = lane_slope(index)
    return None if slope is None else slope.constant


def _lanes(access: Access) -> int:
    return max(index.lanes for index in (access.index, *access.mask))


def _reversed_if(backwards: bool, value: Value) -> Value:
    return value.shuffle(range(value.lanes)[::-1]) if backwards else value


class Memory:
    """Takes a bundle at a time: accesses at consecutive offsets, lowest first. Most bundles have one."""

    def __init__(self, indices: Indices, pointers: Mapping[Buffer, Pointer]) -> None:
        self._indices, self._pointers, self._function = indices, pointers, indices.function

    def load(self, bundle: Sequence[Access]) -> list[Value]:
        first, lanes = bundle[0], _lanes(bundle[0])
        if not any(access.mask for access in bundle):
            return self._load_every_lane(bundle)
        if len(bundle) == 1 and self._is_maskable(first):
            backwards = _step(first.index) == -1
            return [_reversed_if(backwards, self._lowest(first).load(lanes, self._mask(first, backwards)))]
        zero = self._function.constant(0, self._pointers[first.buffer].dtype, lanes)
        results = [self._function.variable(zero) for _ in bundle]
        if first.index.lanes == 1:
            holds = self._indices.holds(first.mask)
            with self._function.when(holds.any()), self._indices.scope():
                results[0].set(holds.select(self._load_every_lane(bundle)[0].splat(lanes), zero))
        else:

            def keep(load: Callable[[Sequence[Access]], list[Value]]) -> None:
                for result, value in zip(results, load(bundle)):
                    result.set(value)

            self._either(bundle, partial(keep, self._load_every_lane), partial(keep, self._load_some_lanes))
        return [result.get() for result in results]

    def store(self, bundle: Sequence[Access], values: Sequence[Value]) -> None:
        first = bundle[0]
        values = [value.splat(max(_lanes(first), value.lanes)) for value in values]
        if not any(access.mask for access in bundle):
            self._store_every_lane(bundle, values)
        elif len(bundle) == 1 and self._is_maskable(first):
            backwards = _step(first.index) == -1
            self._lowest(first).store(_reversed_if(backwards, values[0]), self._mask(first, backwards))
        elif _lanes(first) == 1:
            with self._function.when(self._indices.holds(first.mask)), self._indices.scope():
                self._store_every_lane(bundle, values)
        else:
            every, some = self._store_every_lane, self._store_some_lanes
            self._either(bundle, partial(every, bundle, values), partial(some, bundle, values))

    def look_up(self, access: Gather, offset: Value, in_range: Value) -> Value:
        function, base, lanes = self._function, self._pointers[access.buffer], access.lanes
        if offset.lanes == in_range.lanes == 1:  # whole rows of a table: an ordinary load, from a start that is data
            row = Load(access.dtype, lanes, access.buffer, access.index, access.mask)
            result = function.variable(function.constant(0, base.dtype, _lanes(row)))
            with function.when(in_range), self._indices.scope():
                result.set(Memory(self._indices, {access.buffer: base + offset}).load([row])[0])
            return result.get()
        mask = (
            in_range.splat(lanes) & self._indices.holds(access.mask).splat(lanes)
            if access.mask
            else in_range.splat(lanes)
        )
        offsets = self._indices.value(access.index).splat(lanes) + offset.splat(lanes)
        if function.target.masks_gathers(base.dtype.itemsize):
            return gather(base, offsets, mask)
        result = function.variable(function.constant(0, base.dtype, lanes))
        every, some = (base + offsets).load, partial(gather, base, offsets, mask)
        function.either(mask.all(), lambda: result.set(every(lanes)), lambda: result.set(some()))
        return result.get()

    def _is_maskable(self, access: Access) -> bool:
        return _step(access.index) in (1, -1) and self._function.target.masks_accesses(access.buffer.dtype.itemsize)

    def _either(self, bundle: Sequence[Access], every_lane: Callable[[], None], some_lanes: Callable[[], None]) -> None:
        def scoped(branch: Callable[[], None]) -> None:
            with self._indices.scope():
                branch()

        guards: Mask = tuple(guard for access in bundle for guard in access.mask)
        whole = self._indices.holds_in_every_lane(guards)
        self._function.either(whole, partial(scoped, every_lane), partial(scoped, some_lanes))

    def _mask(self, access: Access, backwards: bool = False) -> Value:
        holds = self._indices.holds(access.mask) if access.mask else self._function.constant(1, BOOL)
        return _reversed_if(backwards, holds.splat(_lanes(access)))

    def _at(self, buffer: Buffer, index: Index) -> Pointer:
        return self._pointers[buffer] + self._indices.value(index - index.offset) + index.offset

    def _lowest(self, access: Access) -> Pointer:
        backwards = (_step(access.index) or 0) < 0
        return self._at(access.buffer, in_lane(access.index, access.index.lanes - 1 if backwards else 0))

    def _rows(self, access: Access) -> list[Pointer]:
        """Where each lane is."""
        slope, lanes = lane_slope(access.index), access.index.lanes
        assert slope is not None
        rows = [self._at(access.buffer, in_lane(access.index, 0))]
        for _ in range(lanes - 1):
            rows.append(rows[-1] + self._indices.value(slope))
        return rows

    def _spread(self, access: Access) -> tuple[Pointer, Value]:
        """A base, and each lane's offset from it. Accesses with one stride share their offsets."""
        start = ZERO if lane_slope(access.index) is None else in_lane(access.index, 0)
        return self._at(access.buffer, start), self._indices.value(access.index - start).splat(_lanes(access))

    def _load_every_lane(self, bundle: Sequence[Access]) -> list[Value]:
        first, width = bundle[0], len(bundle)
        lanes, step = first.index.lanes, _step(first.index)
        if lanes == 1:
            return [self._lowest(first).load()]
        if step and abs(step) <= max(width, MOST_WAYS_AT_ONCE):
            lowest, ways = self._lowest(first), abs(step)
            if ways <= MOST_WAYS_AT_ONCE:
                parts = [padded(lowest.load((lanes - 1) * ways + width), lanes * ways)]
            else:
                parts = [(lowest + part * lanes).load(lanes) for part in range(ways)]
            return [_reversed_if(step < 0, column) for column in deinterleave(parts, ways)[:width]]
        if width > 1:
            return deinterleave([row.load(width) for row in self._rows(first)], width)
        base, offsets = self._spread(first)
        return [(base + offsets).load(lanes)]

    def _store_every_lane(self, bundle: Sequence[Access], values: Sequence[Value]) -> None:
        first, width = bundle[0], len(bundle)
        step = _step(first.index)
        if first.index.lanes == 1:
            self._lowest(first).store(values[0] if values[0].lanes == 1 else values[0].shuffle([values[0].lanes - 1]))
        elif step and abs(step) == width:
            lowest = self._lowest(first)
            for number, part in enumerate(interleave([_reversed_if(step < 0, value) for value in values])):
                (lowest + number * part.lanes).store(part)
        elif width > 1:
            for row, data in zip(self._rows(first), recut(interleave(values), width)):
                row.store(data)
        else:
            base, offsets = self._spread(first)
            (base + offsets).store(values[0])

    def _load_some_lanes(self, bundle: Sequence[Access]) -> list[Value]:
        return [gather(*self._spread(access), self._mask(access)) for access in bundle]

    def _store_some_lanes(self, bundle: Sequence[Access], values: Sequence[Value]) -> None:
        for access, value in zip(bundle, values):
            scatter(*self._spread(access), self._mask(access), value)


def gather(base: Pointer, offsets: Value, mask: Value) -> Value:
    if base.function.target.masks_gathers(base.dtype.itemsize) and offsets.lanes > 1:
        return (base + offsets).load(offsets.lanes, mask)
    zero = base.function.constant(0, base.dtype, offsets.lanes)
    return _move_lanes("gather", base, offsets, mask, zero).load(offsets.lanes)


def scatter(base: Pointer, offsets: Value, mask: Value, value: Value) -> None:
    if base.function.target.masks_gathers(base.dtype.itemsize) and offsets.lanes > 1:
        (base + offsets).store(value, mask)
    else:
        _move_lanes("scatter", base, offsets, mask, value)


def _move_lanes(direction: str, base: Pointer, offsets: Value, mask: Value, value: Value) -> Pointer:
    """Calls a loop over the lanes, which LLVM would write out as one branch each. Returns where `value` is kept."""
    function, arrays = base.function, []
    for vector in (offsets, mask.convert(_BYTE), value):
        arrays.append(Pointer.on_stack(function, vector.dtype, vector.lanes))
        arrays[-1].store(vector)
    symbol = f"{direction}.{base.dtype.name}"
    if symbol not in function.module.globals:
        function.module.globals[symbol] = str(_lane_loop(function, symbol, base.dtype, direction == "gather"))
    function.call_void(symbol, function.constant(offsets.lanes, INDEX), *map(str, (base, *arrays)))
    return arrays[-1]


def _lane_loop(caller: Function, symbol: str, dtype: DType, loads: bool) -> Function:
    layout = {"%base": dtype, "%offsets": INDEX, "%mask": _BYTE, "%values": dtype}
    parameters = ", ".join(str(Pointer(caller, *entry)) for entry in layout.items())
    function = Function(caller.module, f"internal void @{symbol}(i64 %lanes, {parameters}) noinline")
    base, offsets, mask, values = (Pointer(function, *entry) for entry in layout.items())
    with (
        function.count(function.constant(0, INDEX), function.parameter("lanes")) as lane,
        function.when((mask + lane).load().differs(0)),
    ):
        element, kept = base + (offsets + lane).load(), values + lane
        source, destination = (element, kept) if loads else (kept, element)
        destination.store(source.load())
    function.emit("ret void")
    return function
