"""Sums and products together with their rounding errors, for the steps that need twice the precision."""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import Operand, Value
from fuser_magic.backends.cpu.math.arithmetic import fraction_bits, muladd


def ordered_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum and its error, if `large` is zero or has the larger magnitude."""
    total = large + small
    return total, (large - total) + small


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product and its error. Without FMA, the operands must be well below overflow."""
    product = a * b
    if a.function.target.has_fma:
        return product, muladd(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(a.like(b))
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def residual(x: Value, a: Value, b: Value) -> Value:
    """x - a * b without the product's rounding error, for a product close to x."""
    if x.function.target.has_fma:
        return muladd(-a, b, x)
    product, error = exact_product(a, b)
    return (x - product) - error


def _halves(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split into parts so short that their products are exact."""
    spread = x * (2.0 ** (fraction_bits(x) // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
