"""Masked gathers, scatters and loads, with outlined scalar loops for processors that lack the instructions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Register
from fuser_magic.backends.cpu.pointers import Pointer

BYTE = np.dtype(np.uint8)


def gather(base: Pointer, offsets: Register, mask: Register) -> Register:
    if base.function.target.masks_gathers(base.dtype.itemsize) and offsets.lanes > 1:
        return (base + offsets).load(offsets.lanes, mask)
    zero = base.function.constant(0, base.dtype, offsets.lanes)
    return _move_lanes("gather", base, offsets, mask, zero).load(offsets.lanes)


def scatter(base: Pointer, offsets: Register, mask: Register, value: Register) -> None:
    if base.function.target.masks_gathers(base.dtype.itemsize) and offsets.lanes > 1:
        (base + offsets).store(value, mask)
    else:
        _move_lanes("scatter", base, offsets, mask, value)


def readable(start: Pointer, count: int, low: Register, high: Register) -> Pointer:
    """A pointer safe for a load of `count` elements: `start`, or a copy of those between `low` and `high`."""
    function, size = start.function, count * start.dtype.itemsize
    address = function.variable(first := start.address)
    with function.when((first < low) | (first + size > high), rare=True):
        address.set(copy := Pointer.on_stack(function, BYTE, size).address)
        _call(function, "copy_within", _copy_within, source=first, size=first.like(size), low=low, high=high, copy=copy)
    return Pointer.at(address.get(), start.dtype)


def _copy_within(
    function: Function, source: Register, size: Register, low: Register, high: Register, copy: Register
) -> None:
    with function.count(source.intrinsic("smax", low), (source + size).intrinsic("smin", high)) as address:
        Pointer.at(copy + (address - source), BYTE).store(Pointer.at(address, BYTE).load())


def _move_lanes(direction: str, base: Pointer, offsets: Register, mask: Register, value: Register) -> Pointer:
    """Loops over the lanes, where LLVM would emit a branch for each. Returns the stack copy of `value`."""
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
    function: Function,
    lanes: Register,
    base: Register,
    offsets: Register,
    mask: Register,
    values: Register,
    dtype: DType,
    loads: bool,
) -> None:
    with function.count(lanes.like(0), lanes) as lane, function.when(Pointer.at(mask + lane, BYTE).load().differs(0)):
        element = Pointer.at(base, dtype) + (Pointer.at(offsets) + lane).load()
        kept = Pointer.at(values, dtype) + lane
        source, destination = (element, kept) if loads else (kept, element)
        destination.store(source.load())


def _call(caller: Function, symbol: str, define: Callable[..., None], **words: Register) -> None:
    """Calls an outlined loop, which the module defines once."""
    if symbol not in caller.module.globals:
        parameters = ", ".join(f"i64 %{name}" for name in words)
        function = Function(caller.module, f"internal void @{symbol}({parameters}) noinline")
        define(function, **{name: function.parameter(name) for name in words})
        function.emit("ret void")
        caller.module.globals[symbol] = str(function)
    caller.call_void(symbol, *words.values())
