"""Exponentials, from exp(k log(2) + r) = 2^k exp(r) with a polynomial for the small r."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import (
    at_least,
    at_most,
    clamp,
    is_single,
    magnitude,
    muladd,
    polynomial,
    rounded_product,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import EXP, EXPM1, LN2
from fuser_magic.backends.cpu.math.exponents import power_of_two, scale

# Next to 1, neither 2^-NEGLIGIBLE nor exp(-NEGLIGIBLE) shows in any format, yet both are normal numbers.
NEGLIGIBLE = 60


def exp(x: Value) -> Value:
    k, r = reduce_by_ln2(clamp(x, saturation(x)))
    # An underflow takes some processors a hundred cycles, and masks and Gaussians are full of them. Scaling 0 is quick.
    return scale((x < -saturation(x)).select(x.like(0), muladd(polynomial(r, EXP), r, 1)), k)


def exp2(x: Value) -> Value:
    x = clamp(x, saturation(x) / math.log(2))
    k = rounded_product(x, 1)
    return scale(_expm1_near_zero((x - k) * math.log(2)) + 1, k)


def expm1(x: Value) -> Value:
    k, r = reduce_by_ln2(at_most(at_least(x, -NEGLIGIBLE), saturation(x)))
    # 2^k stays outside the sum because it can overflow where the result does not.
    unscaled = _expm1_near_zero(r) + (1 - power_of_two(-at_most(k, NEGLIGIBLE)))
    return with_sign_of(scale(unscaled, k), x)


def precise_exp(x: Value, correction: Value | None = None) -> Value:
    """exp(x + correction) to about 1 ULP, for callers that have errors of their own to add."""
    k, r = reduce_by_ln2(clamp(x, saturation(x)))
    if correction is not None:
        r = r + (magnitude(x) < saturation(x)).select(correction, 0)
    return scale(_expm1_near_zero(r) + 1, k)


def saturating_expm1(x: Value) -> Value:
    """A quicker expm1 for |x| <= NEGLIGIBLE, whose error grows with x: for functions that flatten out faster."""
    k = rounded_product(x, 1 / math.log(2))
    power = power_of_two(k)
    return muladd(_expm1_near_zero(muladd(k, -math.log(2), x)), power, power - 1)


def saturation(x: Value) -> float:
    """A magnitude beyond which exp is zero or infinite."""
    return 110 if is_single(x) else 750


def reduce_by_ln2(x: Value) -> tuple[Value, Value]:
    """The integer k and the r within log(2) / 2 of zero for which x = k log(2) + r."""
    high, low = LN2[x.dtype.itemsize]
    k = rounded_product(x, 1 / math.log(2))
    return k, muladd(k, -low, muladd(k, -high, x))


def _expm1_near_zero(r: Value) -> Value:
    return muladd(r * r, polynomial(r, EXPM1), r)
