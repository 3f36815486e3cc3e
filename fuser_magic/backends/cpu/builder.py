"""Writes LLVM IR as text. Registers overload Python's operators, so that vector code reads as arithmetic.

Pointers are written with their pointee (`float*`), the one spelling that every supported LLVM parses.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fuser_magic.backends.cpu.target import Target

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Register | float"

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)
_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    scalar = _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else f"i{_bits(dtype)}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _bits(dtype: DType) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def _literal(number: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return str(int(number))
    if dtype.itemsize == 8:
        return f"0x{struct.pack('>d', number).hex().upper()}"
    with np.errstate(over="ignore"):
        rounded = dtype.type(number)
    if dtype.itemsize == 2:
        return f"0xH{int(rounded.view(np.uint16)):04X}"
    return f"0x{int(np.float64(rounded).view(np.uint64)):016X}"


def _operator(
    floating: str, signed: str, unsigned: str, *, flip: bool = False
) -> Callable[[Register, Operand], Register]:
    def apply(self: Register, other: Operand) -> Register:
        opcode = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned)
        left, right = (self.like(other), self) if flip else (self, self.like(other))
        assert opcode and left.type == right.type, f"{left.type} {floating or signed} {right.type}"
        dtype = BOOL if "cmp" in opcode else self.dtype
        return self.function.value(f"{opcode} {left}, {right.name}", dtype, self.lanes)

    return apply


@dataclass(eq=False, slots=True)
class Register:
    """An SSA value or a constant, scalar or vector. The dtype carries the signedness that LLVM's types lack."""

    function: Function
    name: str
    dtype: DType
    lanes: int

    __add__ = __radd__ = _operator("fadd", "add", "add")
    __sub__ = _operator("fsub", "sub", "sub")
    __rsub__ = _operator("fsub", "sub", "sub", flip=True)
    __mul__ = __rmul__ = _operator("fmul", "mul", "mul")
    __truediv__ = _operator("fdiv", "", "")
    __rtruediv__ = _operator("fdiv", "", "", flip=True)
    __and__ = __rand__ = _operator("", "and", "and")
    __or__ = __ror__ = _operator("", "or", "or")
    __xor__ = __rxor__ = _operator("", "xor", "xor")
    __lshift__ = _operator("", "shl", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne", "icmp ne")
    truncated_quotient = _operator("", "sdiv", "udiv")

    def __neg__(self) -> Register:
        return self.function.value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self ^ (1 if self.dtype.kind == "b" else -1)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def mangled(self) -> str:
        """The suffix that selects an intrinsic's overload for this type."""
        scalar = f"{'f' if self.dtype.kind == 'f' else 'i'}{_bits(self.dtype)}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def like(self, other: Operand) -> Register:
        return other if isinstance(other, Register) else self.function.constant(other, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Calls `llvm.<name>`, whose operands and result all have this value's type."""
        operands = [self, *map(self.like, others)]
        return self.function.call(f"llvm.{name}.{self.mangled}", operands, self.dtype, self.lanes)

    def view(self, dtype: DTypeLike) -> Register:
        """The same bits as another dtype of the same size."""
        return self._cast("bitcast", np.dtype(dtype))

    def convert(self, dtype: DTypeLike) -> Register:
        """LLVM's plain numeric conversion: a float that does not fit an integer gives poison."""
        source, result = self.dtype, np.dtype(dtype)
        if result.kind == "b":
            return self if source.kind == "b" else self.differs(0)
        if source.kind == "f" and result.kind == "f":
            opcode = "fpext" if result.itemsize > source.itemsize else "fptrunc"
        elif source.kind == "f":
            opcode = "fptosi" if result.kind == "i" else "fptoui"
        elif result.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if _bits(result) < _bits(source) else "sext" if source.kind == "i" else "zext"
        return self._cast(opcode, result)

    def _cast(self, opcode: str, dtype: DType) -> Register:
        result = type_name(dtype, self.lanes)
        if result == self.type:
            return Register(self.function, self.name, dtype, self.lanes)
        return self.function.value(f"{opcode} {self} to {result}", dtype, self.lanes)

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        model = if_true if isinstance(if_true, Register) else if_false
        assert isinstance(model, Register), "one side must give the type"
        text = f"select {self}, {model.like(if_true)}, {model.like(if_false)}"
        return self.function.value(text, model.dtype, model.lanes)

    def opaque(self) -> Register:
        """The same integer, by way of an empty instruction that LLVM cannot see through."""
        return self.function.value(f'call {self.type} asm "", "=r,0"({self}) nounwind readnone', self.dtype)

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.{self.mangled}", [self], self.dtype, 1)

    def all(self) -> Register:
        return ~(~self).any()

    def splat(self, lanes: int) -> Register:
        return self if lanes == self.lanes else self.shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], second: Register | None = None) -> Register:
        """Selects lanes from this value followed by `second`."""
        first = self._as_vector()
        other = second._as_vector() if second is not None else first
        if len(indices) == 1:
            text = f"extractelement {first if indices[0] < self.lanes else other}, i32 {indices[0] % self.lanes}"
        else:
            order = f"<i32 {', i32 '.join(map(str, indices))}>" if any(indices) else "zeroinitializer"
            text = f"shufflevector {first}, {other}, <{len(indices)} x i32> {order}"
        return self.function.value(text, self.dtype, len(indices))

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        vector = f"<1 x {self.type}>"
        return f"{vector} {self.function.assign(f'insertelement {vector} undef, {self}, i32 0')}"


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: list[Function] = []
        self.globals: dict[str, str] = {}  # declarations and constant tables, by symbol
        self.results: dict[str, Register] = {}  # of the outlined functions

    def function(self, signature: str) -> Function:
        self.functions.append(Function(self, signature))
        return self.functions[-1]

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.functions), "\n".join(self.globals.values())]) + "\n"


class Function:
    """A function under construction. Instructions go at the end of its last block."""

    def __init__(self, module: Module, signature: str) -> None:
        self.module = module
        self.target = module.target
        self.block = "entry"
        self._signature = signature
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def __str__(self) -> str:
        return "\n".join([f"define {self._signature} nounwind {{", "entry:", *self._allocas, *self._lines, "}"])

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}.{self._names}"

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.emit(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        return Register(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: float, dtype: DTypeLike, lanes: int = 1) -> Register:
        dtype = np.dtype(dtype)
        literal = _literal(number, dtype)
        if lanes > 1 and not literal.strip("0xH"):
            literal = "zeroinitializer"
        elif lanes > 1:
            literal = f"<{', '.join([f'{type_name(dtype)} {literal}'] * lanes)}>"
        return Register(self, literal, dtype, lanes)

    def constants(self, numbers: Sequence[float], dtype: DTypeLike) -> Register:
        dtype = np.dtype(dtype)
        elements = ", ".join(f"{type_name(dtype)} {_literal(number, dtype)}" for number in numbers)
        return Register(self, f"<{elements}>", dtype, len(numbers))

    def vector_of(self, lanes: Sequence[Register]) -> Register:
        vector = self.constant(0, lanes[0].dtype, len(lanes))
        for place, lane in enumerate(lanes):
            vector = self.value(f"insertelement {vector}, {lane}, i32 {place}", vector.dtype, vector.lanes)
        return vector

    def parameter(self, name: str) -> Register:
        return Register(self, f"%{name}", INDEX, 1)

    def call(self, symbol: str, operands: Sequence[Register | str], dtype: DType, lanes: int = 1) -> Register:
        return self.value(self._declared_call(type_name(dtype, lanes), symbol, operands), dtype, lanes)

    def call_void(self, symbol: str, *operands: Register | str) -> None:
        self.emit(self._declared_call("void", symbol, operands))

    def _declared_call(self, result: str, symbol: str, operands: Sequence[Register | str]) -> str:
        """An operand given as text is a type and then a name."""
        types = (v.type if isinstance(v, Register) else v.rpartition(" ")[0] for v in operands)
        self.module.globals.setdefault(symbol, f"declare {result} @{symbol}({', '.join(types)})")
        return f"call {result} @{symbol}({', '.join(map(str, operands))})"

    def call_outlined(
        self, symbol: str, compute: Callable[[list[Register]], Register], operands: Sequence[Register]
    ) -> Register:
        """Calls `compute` as an outlined function, which the module defines once."""
        if symbol not in self.module.results:
            callee = Function(self.module, "")
            parameters = [Register(callee, f"%p{n}", v.dtype, v.lanes) for n, v in enumerate(operands)]
            result = self.module.results[symbol] = compute(parameters)
            callee.emit(f"ret {result}")
            callee._signature = f"internal {result.type} @{symbol}({', '.join(map(str, parameters))}) noinline"
            self.module.globals[symbol] = str(callee)
        result = self.module.results[symbol]
        return self.call(symbol, operands, result.dtype, result.lanes)

    def alloca(self, element: str, count: int = 1) -> str:
        """A pointer to stack memory for `count` elements."""
        array, first = self.fresh("%stack"), self.fresh("%first")
        if count == 1:
            self._allocas.append(f"  {first} = alloca {element}")
            return first
        self._allocas.append(f"  {array} = alloca [{count} x {element}], align 64")
        self._allocas.append(f"  {first} = bitcast [{count} x {element}]* {array} to {element}*")
        return first

    def start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def variable(self, initial: Register) -> StackSlot:
        variable = StackSlot(self.alloca(initial.type), initial)
        variable.set(initial)
        return variable

    @contextmanager
    def when(self, condition: Register, *, rare: bool = False) -> Iterator[None]:
        """Runs the enclosed code only if the scalar `condition` holds."""
        then, after = self.fresh("then"), self.fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.emit(f"br {condition}, label %{then}, label %{after}{weights}")
        self.start_block(then)
        yield
        self.emit(f"br label %{after}")
        self.start_block(after)

    def either(self, condition: Register, usually: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Runs `usually` if the scalar `condition` holds, and else `otherwise`."""
        then, other, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.emit(f'br {condition}, label %{then}, label %{other}, !prof !{{!"branch_weights", i32 30, i32 1}}')
        for label, branch in ((then, usually), (other, otherwise)):
            self.start_block(label)
            branch()
            self.emit(f"br label %{after}")
        self.start_block(after)

    @contextmanager
    def loop_while(self, condition: Callable[[], Register], stem: str = "loop") -> Iterator[None]:
        head, body, after = self.fresh(stem), self.fresh(f"{stem}.body"), self.fresh(f"{stem}.end")
        self.emit(f"br label %{head}")
        self.start_block(head)
        self.emit(f"br {condition()}, label %{body}, label %{after}")
        self.start_block(body)
        yield
        self.emit(f"br label %{head}")
        self.start_block(after)

    @contextmanager
    def count(self, start: Register, stop: Operand, stem: str = "loop") -> Iterator[Register]:
        """A counted loop, emitted already rotated (its test at the bottom) to save LLVM that work."""
        counter, body, after = self.variable(start), self.fresh(stem), self.fresh(f"{stem}.end")
        self.emit(f"br {start < stop}, label %{body}, label %{after}")
        self.start_block(body)
        yield (position := counter.get())
        counter.set(following := self.value(f"add nsw {position}, 1", start.dtype))
        self.emit(f"br {following < stop}, label %{body}, label %{after}")
        self.start_block(after)


@dataclass(frozen=True)
class StackSlot:
    """A mutable variable: an `alloca`, which LLVM's SROA promotes to registers."""

    pointer: str
    model: Register

    def get(self) -> Register:
        model = self.model
        return model.function.value(f"load {model.type}, {model.type}* {self.pointer}", model.dtype, model.lanes)

    def set(self, value: Register) -> None:
        value.function.emit(f"store {value}, {value.type}* {self.pointer}")
