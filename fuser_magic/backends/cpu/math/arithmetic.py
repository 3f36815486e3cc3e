"""The math functions' building blocks: polynomials, error-free sums and products, and exponents, held as floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fuser_magic.backends.cpu.builder import Operand, Register
from fuser_magic.backends.cpu.math.coefficients import Table

_CURRENT_ROUNDING = 4
_FROM_THREE_QUARTERS_AND_NAN_IF_NEGATIVE = 0b1111


def is_single(x: Register) -> bool:
    return x.dtype.itemsize == 4


def in_double(function: Callable[..., Register], *operands: Register) -> Register:
    return function(*(x.convert(np.float64) for x in operands)).convert(operands[0].dtype)


def fraction_bits(x: Register) -> int:
    return int(np.finfo(x.dtype).nmant)


def bits_of(x: Register) -> Register:
    return x.view(f"u{x.dtype.itemsize}")


def sign_bit(x: Register) -> Register:
    return bits_of(x) & (1 << (8 * x.dtype.itemsize - 1))


def magnitude(x: Register) -> Register:
    return x.intrinsic("fabs")


def with_sign_of(x: Register, model: Register) -> Register:
    return x.intrinsic("copysign", model)


def sqrt(x: Register) -> Register:
    return x.intrinsic("sqrt")


def at_least(x: Register, bound: Operand) -> Register:
    """NaN stays NaN."""
    return (x < bound).select(bound, x)


def at_most(x: Register, bound: Operand) -> Register:
    """NaN stays NaN."""
    return (x > bound).select(bound, x)


def clamp(x: Register, limit: float) -> Register:
    return at_most(at_least(x, -limit), limit)


def muladd(a: Register, b: Operand, c: Operand) -> Register:
    """a * b + c, rounded once where the processor can."""
    return a.intrinsic("fma", b, c) if a.function.target.has_fma else a * b + c


def multiply_add(a: Register, b: Register, c: Register) -> Register:
    """a * b + c, rounded once on every processor. Without the instruction, LLVM calls the C library's `fma`."""
    return a.intrinsic("fma", b, c)


def integer_shifter(x: Register) -> float:
    """Adding this rounds a small float to an integer, and leaves that integer in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def rounded_product(x: Register, factor: float) -> Register:
    """The integer nearest to x * factor, as a float. It must be far below the shifter."""
    return muladd(x, factor, integer_shifter(x)) - integer_shifter(x)


def horner(x: Register, coefficients: Sequence[Operand]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def polynomial(x: Register, table: Table) -> Register:
    coefficients = table[x.dtype.itemsize]
    if len(coefficients) < 10:
        return horner(x, coefficients)
    # Second-order Horner halves the latency. The leading terms, whose rounding matters most, stay in one chain.
    first, second, *rest = coefficients
    square = x * x
    return horner(x, [first, second, muladd(horner(square, rest[1::2]), x, horner(square, rest[::2]))])


def odd_series(x: Register, square: Register, table: Table) -> Register:
    """x + x^3 P(x^2)"""
    return muladd(x * square, polynomial(square, table), x)


def ordered_sum(large: Register, small: Register) -> tuple[Register, Register]:
    """Fast2Sum: the rounded sum and its error, if `large` is zero or has the larger magnitude."""
    total = large + small
    return total, (large - total) + small


def exact_sum(a: Register, b: Register) -> tuple[Register, Register]:
    """2Sum: the rounded sum and its error."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def exact_product(a: Register, b: Operand) -> tuple[Register, Register]:
    """The rounded product and its error. Without FMA, the operands must be well below overflow."""
    product = a * b
    if a.function.target.has_fma:
        return product, muladd(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(a.like(b))
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def residual(x: Register, a: Register, b: Register) -> Register:
    """x - a * b without the product's rounding error, for a product close to x."""
    if x.function.target.has_fma:
        return muladd(-a, b, x)
    product, error = exact_product(a, b)
    return (x - product) - error


def _halves(x: Register) -> tuple[Register, Register]:
    """Veltkamp's split into parts so short that their products are exact."""
    spread = x * (2.0 ** (fraction_bits(x) // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def power_of_two(exponent: Register) -> Register:
    """2^exponent, which must be a normal number."""
    return _from_biased(bits_of(exponent + (integer_shifter(exponent) + _bias(exponent))), exponent)


def scale(x: Register, exponent: Register) -> Register:
    """x * 2^exponent for x near 1, with gradual underflow. The exponent may exceed the normal range by half.

    Here and in `decompose`, AVX-512 and the portable code give the same bits, so the lane count does not matter.
    """
    if _fills_avx512_registers(x):
        return _avx512("scalef", x, exponent)
    # Two factors, because one could not be beyond the normal range.
    twice_biased = bits_of(exponent + (integer_shifter(x) + 2 * _bias(x)))
    half = twice_biased >> 1
    return x * _from_biased(half, x) * _from_biased(twice_biased - half, x)


def decompose(x: Register) -> tuple[Register, Register]:
    """The exponent and the mantissa in [3/4, 3/2) of a positive x.

    The exponent is -inf for zero and inf for inf, with a finite mantissa. It is NaN for negative x and NaN.
    """
    if _fills_avx512_registers(x):
        mantissa = _avx512("getmant", x, immediate=_FROM_THREE_QUARTERS_AND_NAN_IF_NEGATIVE)
        return _avx512("getexp", x) - _avx512("getexp", mantissa), mantissa
    width = fraction_bits(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    # Adding a half carries into the exponent exactly for mantissas from 3/2 up.
    carried = bits_of(subnormal.select(x * 2.0**width, x)) + (1 << (width - 1))
    mantissa = ((carried & ((1 << width) - 1)) + bits_of(x.like(0.75))).view(x.dtype)
    shifted = ((carried >> width) | bits_of(x.like(2.0**width))).view(x.dtype)
    exponent = shifted - subnormal.select(x.like(2.0**width + _bias(x) + width), 2.0**width + _bias(x))
    exponent = (x < math.inf).select(exponent, x)
    return (x > 0).select(exponent, x.equals(0).select(x.like(-math.inf), math.nan)), mantissa


def _bias(x: Register) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def _from_biased(biased_exponent: Register, model: Register) -> Register:
    return (biased_exponent << fraction_bits(model)).view(model.dtype)


def _fills_avx512_registers(x: Register) -> bool:
    return x.function.target.vector_bytes == 64 and x.lanes * x.dtype.itemsize >= 64 and x.lanes.bit_count() == 1


def _avx512(instruction: str, *operands: Register, immediate: int | None = None) -> Register:
    x = operands[0]
    if x.lanes * x.dtype.itemsize > 64:
        low, high = (
            _avx512(instruction, *(operand.shuffle(half) for operand in operands), immediate=immediate)
            for half in (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
        )
        return low.shuffle(range(x.lanes), high)
    constant = x.function.constant
    immediates = [] if immediate is None else [constant(immediate, np.int32)]
    every_lane = constant(-1, f"i{x.lanes // 8}")
    arguments = [*operands, *immediates, x, every_lane, constant(_CURRENT_ROUNDING, np.int32)]
    symbol = f"llvm.x86.avx512.mask.{instruction}.{'ps' if is_single(x) else 'pd'}.512"
    return x.function.call(symbol, arguments, x.dtype, x.lanes)
