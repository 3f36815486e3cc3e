"""The slow ways through memory, for processors that cannot mask an access. Each is a small loop kept out of line."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Value
from fuser_magic.backends.cpu.pointers import Pointer

BYTE = np.dtype(np.uint8)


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


def readable(start: Pointer, count: int, low: Value, high: Value) -> Pointer:
    """`start`, if `count` elements from there lie between the addresses. Or else a copy of those that do."""
    function, size = start.function, count * start.dtype.itemsize
    address = function.variable(first := start.address)
    with function.when((first < low) | (first + size > high), rare=True):
        address.set(copy := Pointer.on_stack(function, BYTE, size).address)
        _call(function, "copy_within", _copy_within, source=first, size=first.like(size), low=low, high=high, copy=copy)
    return Pointer.at(address.get(), start.dtype)


def _copy_within(function: Function, source: Value, size: Value, low: Value, high: Value, copy: Value) -> None:
    with function.count(source.intrinsic("smax", low), (source + size).intrinsic("smin", high)) as address:
        Pointer.at(copy + (address - source), BYTE).store(Pointer.at(address, BYTE).load())


def _move_lanes(direction: str, base: Pointer, offsets: Value, mask: Value, value: Value) -> Pointer:
    """LLVM would write out a branch for each lane. Returns where `value` is kept."""
    function, kept = base.function, {}
    for name, vector in {"offsets": offsets, "mask": mask.convert(BYTE), "values": value}.items():
        kept[name] = Pointer.on_stack(function, vector.dtype, vector.lanes)
        kept[name].store(vector)
    addresses = {name: pointer.address for name, pointer in {"base": base, **kept}.items()}
    define = partial(_lane_loop, dtype=base.dtype, loads=direction == "gather")
    _call(
        function, f"{direction}.{base.dtype.name}", define, lanes=function.constant(offsets.lanes, INDEX), **addresses
    )
    return kept["values"]


def _lane_loop(
    function: Function, lanes: Value, base: Value, offsets: Value, mask: Value, values: Value, dtype: DType, loads: bool
) -> None:
    with function.count(lanes.like(0), lanes) as lane, function.when(Pointer.at(mask + lane, BYTE).load().differs(0)):
        element = Pointer.at(base, dtype) + (Pointer.at(offsets) + lane).load()
        kept = Pointer.at(values, dtype) + lane
        source, destination = (element, kept) if loads else (kept, element)
        destination.store(source.load())


def _call(caller: Function, symbol: str, define: Callable[..., None], **words: Value) -> None:
    """A module defines each loop once."""
    if symbol not in caller.module.globals:
        parameters = ", ".join(f"i64 %{name}" for name in words)
        function = Function(caller.module, f"internal void @{symbol}({parameters}) noinline")
        define(function, **{name: function.parameter(name) for name in words})
        function.emit("ret void")
        caller.module.globals[symbol] = str(function)
    caller.call_void(symbol, *words.values())
