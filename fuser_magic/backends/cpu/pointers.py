"""Typed pointers, and LLVM's ways to load and store through them. Nothing is assumed to be aligned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Operand, Register, type_name

STREAM_ALIGNMENT = 16  # bytes, which is what `malloc` gives


@dataclass(eq=False, slots=True)
class Pointer:
    function: Function
    name: str
    dtype: DType
    lanes: int = 1  # more than one makes a vector of pointers, which gathers and scatters

    @staticmethod
    def at(address: Register, dtype: DType = INDEX) -> Pointer:
        function = address.function
        return Pointer(function, function.assign(f"inttoptr {address} to {type_name(dtype)}*"), dtype)

    @staticmethod
    def on_stack(function: Function, dtype: DType, count: int) -> Pointer:
        return Pointer(function, function.alloca(type_name(dtype), count), dtype)

    @staticmethod
    def to_constants(function: Function, words: Sequence[int]) -> Pointer:
        symbol, array = f"table.{len(function.module.globals)}", f"[{len(words)} x i64]"
        contents = ", ".join(f"i64 {word}" for word in words)
        function.module.globals[symbol] = f"@{symbol} = private constant {array} [{contents}]"
        return Pointer(function, function.assign(f"bitcast {array}* @{symbol} to i64*"), INDEX)

    def __str__(self) -> str:
        scalar = f"{type_name(self.dtype)}*"
        return f"{scalar if self.lanes == 1 else f'<{self.lanes} x {scalar}>'} {self.name}"

    def __add__(self, offset: Operand) -> Pointer:
        if not isinstance(offset, Register):
            return self + self.function.constant(offset, INDEX) if offset else self
        name = self.function.assign(f"getelementptr {type_name(self.dtype)}, {self}, {offset}")
        return Pointer(self.function, name, self.dtype, offset.lanes)

    @property
    def address(self) -> Register:
        return self.function.value(f"ptrtoint {self} to i64", INDEX)

    def load(self, lanes: int = 1, mask: Register | None = None) -> Register:
        """Masked lanes are zero."""
        function, zero = self.function, self.function.constant(0, self.dtype, lanes)
        if mask is None and self.lanes == 1:
            return function.value(f"load {zero.type}, {self._to(zero)}, align 1", self.dtype, lanes)
        if mask is None and function.target.has_slow_gathers:
            each = (function.assign(f"extractelement {self}, i32 {lane}") for lane in range(self.lanes))
            return function.vector_of([Pointer(function, name, self.dtype).load() for name in each])
        symbol = self._masked("load" if self.lanes == 1 else "gather", zero)
        return function.call(symbol, [self._to(zero), *self._options(mask), zero], self.dtype, lanes)

    def store(self, value: Register, mask: Register | None = None, *, volatile: bool = False) -> None:
        if mask is None and self.lanes == 1:
            self.function.emit(f"store {'volatile ' * volatile}{value}, {self._to(value)}, align 1")
        else:
            symbol = self._masked("store" if self.lanes == 1 else "scatter", value)
            self.function.call_void(symbol, value, self._to(value), *self._options(mask))

    def stream(self, value: Register) -> None:
        """A non-temporal store to an aligned address. A worker's atomic exchange after its tasks orders it."""
        self.function.emit(f"store {value}, {self._to(value)}, align {STREAM_ALIGNMENT}, !nontemporal !{{i32 1}}")

    def prefetch(self) -> None:
        """Any address will do, since it never faults."""
        for_reading, into_every_level, data = (self.function.constant(flag, np.int32) for flag in (0, 3, 1))
        address = f"i8* {self.function.assign(f'bitcast {self} to i8*')}"
        self.function.call_void("llvm.prefetch.p0i8", address, for_reading, into_every_level, data)

    def _to(self, value: Register) -> str:
        if self.lanes == value.lanes:
            return str(self)
        return f"{value.type}* {self.function.assign(f'bitcast {self} to {value.type}*')}"

    def _masked(self, operation: str, value: Register) -> str:
        pointer = f"p0{value.mangled}" if self.lanes == 1 else f"v{self.lanes}p0{replace(value, lanes=1).mangled}"
        return f"llvm.masked.{operation}.{value.mangled}.{pointer}"

    def _options(self, mask: Register | None) -> tuple[Register, Register]:
        constant = self.function.constant
        return constant(1, np.int32), constant(1, bool, self.lanes) if mask is None else mask
