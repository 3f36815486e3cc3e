"""The float arithmetic that the functions are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fuser_magic.backends.cpu.builder import Operand, Value
from fuser_magic.backends.cpu.math.coefficients import Table


def is_single(x: Value) -> bool:
    return x.dtype.itemsize == 4


def in_double(function: Callable[..., Value], *operands: Value) -> Value:
    return function(*(x.convert(np.float64) for x in operands)).convert(operands[0].dtype)


def fraction_bits(x: Value) -> int:
    return int(np.finfo(x.dtype).nmant)


def bits_of(x: Value) -> Value:
    return x.view(f"u{x.dtype.itemsize}")


def sign_bit(x: Value) -> Value:
    return bits_of(x) & (1 << (8 * x.dtype.itemsize - 1))


def magnitude(x: Value) -> Value:
    return x.intrinsic("fabs")


def with_sign_of(x: Value, model: Value) -> Value:
    return x.intrinsic("copysign", model)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def at_least(x: Value, bound: Operand) -> Value:
    """NaN stays NaN."""
    return (x < bound).select(bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    """NaN stays NaN."""
    return (x > bound).select(bound, x)


def clamp(x: Value, limit: float) -> Value:
    return at_most(at_least(x, -limit), limit)


def muladd(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the processor can."""
    return a.intrinsic("fma", b, c) if a.function.target.has_fma else a * b + c


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a * b + c, rounded once on every processor. Without the instruction, LLVM calls the C library's `fma`."""
    return a.intrinsic("fma", b, c)


def integer_shifter(x: Value) -> float:
    """Adding this rounds a small float to an integer, and leaves that integer in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def rounded_product(x: Value, factor: float) -> Value:
    """The integer nearest to x * factor, as a float. It must be far below the shifter."""
    return muladd(x, factor, integer_shifter(x)) - integer_shifter(x)


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def polynomial(x: Value, table: Table) -> Value:
    coefficients = table[x.dtype.itemsize]
    if len(coefficients) < 10:
        return horner(x, coefficients)
    # Two chains halve the latency. The leading terms stay in one, where the rounding errors count.
    first, second, *rest = coefficients
    square = x * x
    return horner(x, [first, second, muladd(horner(square, rest[1::2]), x, horner(square, rest[::2]))])


def odd_series(x: Value, square: Value, table: Table) -> Value:
    """x + x^3 P(x^2)"""
    return muladd(x * square, polynomial(square, table), x)
