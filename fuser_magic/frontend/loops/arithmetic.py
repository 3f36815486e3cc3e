"""Casts and NumPy's exact primitives, on scalars and vectors. Each exits wherever NumPy would raise or warn."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuser_magic.backends.cpu import operations
from fuser_magic.backends.cpu.builder import BOOL, INDEX, DType, Register, type_name
from fuser_magic.frontend.loops.function import Cause, LoopFunction
from fuser_magic.frontend.loops.memory import NOT_FINITE, checked, in_registers
from fuser_magic.frontend.loops.values import ANY_INT, Number
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.graph.primitives import PRIMITIVES
from fuser_magic.runtime import c_api

OVERFLOW, BY_ZERO = "an integer overflows", "it divides by zero"
_DOES_NOT_FIT = "a number does not fit its new type"
_FLOAT_FLAGS = 1 | 2 | 8  # NumPy's bits for division by zero, overflow and an invalid value

_ANY_REAL = "less less_equal greater greater_equal equal not_equal minimum maximum absolute isnan isinf isfinite"
_BITS = "bitwise_and bitwise_or bitwise_xor invert"
_SUMS = "add subtract multiply negative square"
INLINE = {
    "b": {*f"{_ANY_REAL} {_BITS}".split()} - {"minimum", "maximum"},
    **{kind: {*f"{_ANY_REAL} {_BITS} {_SUMS} left_shift right_shift floor_divide remainder".split()} for kind in "iu"},
    "f": {*f"{_ANY_REAL} {_SUMS} divide sqrt floor ceil trunc rint copysign fmin fmax".split()},
    "c": {"add", "subtract", "negative"},
}
"""The ufuncs that are emitted in place, by the kind of their loop. Any other calls NumPy's own inner loop."""


def constant(f: LoopFunction, literal: Any) -> Number:
    kind = type(literal)
    if kind is int and not -(1 << 63) <= literal < 1 << 63:
        raise GraphBreak("an int outgrows 64 bits")
    if kind is complex:
        return Number(kind, f.constants([literal.real, literal.imag], np.float64), literal)
    if kind is int:
        return Number(int, f.constant(literal, INDEX), literal, literal, (literal, literal))
    return Number(kind, f.constant(literal, kind), literal)


def is_finite(register: Register) -> Register:
    return register.intrinsic("fabs") < np.inf


def warning_if_not_finite(f: LoopFunction, result: Number, operands: Sequence[Number]) -> Number:
    """In the fast variant the test is put off, since the next operation may spread the result to its own."""
    if f.checks != "precise":
        return replace(result, is_unchecked=f.checks == "fast")
    value, given = result.register, [operand.register for operand in operands]
    had_nan = functools.reduce(operator.or_, (each.differs(each) for each in given))
    were_finite = functools.reduce(operator.and_, map(is_finite, given))
    f.exit_if((value.differs(value) & ~had_nan) | (~is_finite(value) & were_finite), NOT_FINITE)
    return result


def converted(f: LoopFunction, number: Number, dtype: DType, wraps: bool = False) -> Number:
    """A NumPy number of that dtype. Unless it `wraps`, an integer must keep its value."""
    source = number.dtype
    if source == dtype:
        return replace(number, kind=dtype.type, literal=None)
    number = checked(f, number)
    register, (part, _) = number.register, in_registers(dtype)
    if dtype == BOOL:
        return Number(np.bool, register.differs(0).any() if source.kind == "c" else register.differs(0))
    if source.kind == "c" and dtype.kind != "c":
        raise GraphBreak("it discards an imaginary part")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if source.kind == "f":
            wide = register.convert(np.float64)
            f.exit_if(~((wide > float(limits.min - 1)) & (wide < float(limits.max + 1))), _DOES_NOT_FIT)
        elif not (wraps or np.can_cast(source, dtype)):
            fits = register.convert(dtype).convert(source).equals(register)
            f.exit_if(~fits | (register < 0).differs(register.convert(dtype) < 0), _DOES_NOT_FIT)
        if type(number.literal) is int and limits.min <= number.literal <= limits.max:
            return Number(dtype.type, f.constant(number.literal, dtype, register.lanes), hint=number.hint)
        return Number(dtype.type, register.convert(dtype), hint=number.hint)
    if number.kind is int:  # NumPy takes it by way of a Python float
        register = register.convert(np.float64)
    narrow = register.convert(part)
    if register.dtype.kind == "f" and part.itemsize < register.dtype.itemsize and source.kind in "fc":
        f.exit_if(~is_finite(narrow) & is_finite(register), _DOES_NOT_FIT)
    is_widened = dtype.kind == "c" and source.kind != "c"
    return Number(dtype.type, f.vector_of([narrow, narrow.like(0)]) if is_widened else narrow)


def with_overflow(name: str, first: Register, second: Register) -> Register:
    """`name` is add, sub or mul."""
    f: Any = first.function
    symbol = f"llvm.{'u' if first.dtype.kind == 'u' else 's'}{name}.with.overflow.{first.mangled}"
    pair = f"{{{first.type}, {type_name(BOOL, first.lanes)}}}"
    f.module.globals.setdefault(symbol, f"declare {pair} @{symbol}({first.type}, {first.type})")
    both = f.assign(f"call {pair} @{symbol}({first}, {second})")
    f.exit_if(f.value(f"extractvalue {pair} {both}, 1", BOOL, first.lanes), OVERFLOW)
    result: Register = f.value(f"extractvalue {pair} {both}, 0", first.dtype, first.lanes)
    return result


def floored(name: str, dividend: Register, divisor: Register) -> Register:
    """Python's `floor_divide` or `remainder`, of integers."""
    f: Any = dividend.function
    f.exit_if(divisor.equals(0), BY_ZERO)
    if dividend.dtype.kind == "i":
        f.exit_if(divisor.equals(-1) & dividend.equals(np.iinfo(dividend.dtype).min), OVERFLOW)
    if divisor.name.isdigit() and (power := int(divisor.name)).bit_count() == 1:
        return dividend & (power - 1) if name == "remainder" else dividend >> power.bit_length() - 1
    quotient = dividend.truncated_quotient(divisor)
    rest = dividend - quotient * divisor
    rounds_up = rest.differs(0) & ((rest ^ divisor) < 0)
    return rounds_up.select(rest + divisor, rest) if name == "remainder" else rounds_up.select(quotient - 1, quotient)


def exit_if_zeros_tie(f: LoopFunction, first: Number, second: Number) -> None:
    """Which of 0.0 and -0.0 NumPy takes for the larger depends on the processor, and on their places in the array."""
    if first.dtype.kind == "f":
        a, b, bits = first.register, second.register, np.dtype(f"u{first.dtype.itemsize}")
        f.exit_if(a.equals(b) & a.view(bits).differs(b.view(bits)), "zeros of both signs tie")


def primitive(f: LoopFunction, name: str, operands: Sequence[Number], wraps: bool) -> Number:
    """One of `INLINE`, on NumPy numbers of one dtype. Integers in arrays wrap silently, and scalars warn."""
    if name == "square":
        name, operands = "multiply", [*operands] * 2
    if name.startswith("greater"):
        name, operands = name.replace("greater", "less"), operands[::-1]
    dtype, rule = operands[0].dtype, PRIMITIVES[name]
    spreads = rule.spreads if rule.warns else ()
    operands = [operand if place in spreads else checked(f, operand) for place, operand in enumerate(operands)]
    registers = [operand.register for operand in operands]
    if name in ("fmin", "fmax") or (name in ("minimum", "maximum") and f.target.is_arm):
        exit_if_zeros_tie(f, *operands)
    elif name in ("minimum", "maximum"):
        registers.reverse()  # of two zeros, NumPy gives the second, as x86 does
    if name in ("floor_divide", "remainder"):
        return Number(dtype.type, floored(name, *registers))
    if dtype.kind in "iu" and not wraps and f.checks != "none":
        if name in ("add", "subtract", "multiply"):
            return Number(dtype.type, with_overflow(name[:3], *registers))
        if name == "negative" or (name == "absolute" and dtype.kind == "i"):
            with_overflow("sub", registers[0].like(0), registers[0])
    part = registers[0].dtype
    result = Number(np.bool if rule.predicate else dtype.type, operations.apply(name, registers, part, part))
    return warning_if_not_finite(f, result, operands) if rule.warns and dtype.kind in "fc" else result


def run_inner_loop(
    f: LoopFunction, loop: c_api.InnerLoop, *arrays: Sequence[Any], is_spread: bool = False, raises: bool = False
) -> None:
    """The arrays are its pointers, its extents and its strides. The processor's flags say whether NumPy would warn.

    Where any fault `is_spread` to one result, the fast variant tests that instead, which costs less. For a loop that
    `raises`, a flag means an error whatever `np.errstate` says.
    """
    pointers, extents, strides = map(f.on_stack, arrays)
    if reads_flags := raises or f.checks == "precise" or (f.checks == "fast" and not is_spread):
        f.call_c("PyUFunc_getfperr")
    f.call_c(loop.function, pointers, extents, strides, f.external(loop.data), is_void=True)
    if reads_flags:
        f.exit_if((f.call_c("PyUFunc_getfperr") & _FLOAT_FLAGS).differs(0), NOT_FINITE)


def exit_if_raised(f: LoopFunction) -> None:
    with f.when(has_raised := f.call_c("PyErr_Occurred").differs(0), rare=True):
        f.call_c("PyErr_Clear", is_void=True)
    f.exit_if(has_raised, "NumPy raises", Cause.CHECK)


def as_index(f: LoopFunction, number: object) -> Number:
    if not isinstance(number, Number) or number.dtype.kind not in "iu":
        raise GraphBreak("an index or a count is not an integer")
    return Number(
        int,
        converted(f, number, INDEX).register,
        number.literal,
        number.hint,
        number.bounds if number.kind is int else ANY_INT,
    )
