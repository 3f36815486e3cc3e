"""Hyperbolic functions and their inverses, arranged so that nothing cancels near zero or overflows early."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.backends.cpu.math.arithmetic import (
    at_most,
    horner,
    magnitude,
    muladd,
    power_of_two,
    scale,
    sqrt,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import EXPM1
from fuser_magic.backends.cpu.math.exp_log import NEGLIGIBLE, log1p, reduce_by_ln2, saturating_expm1, saturation


def sinh(x: Register) -> Register:
    return with_sign_of(_mean_of_exponentials(magnitude(x), sign=-1), x)


def cosh(x: Register) -> Register:
    return _mean_of_exponentials(magnitude(x), sign=1)


def tanh(x: Register) -> Register:
    size = magnitude(x)
    growth = saturating_expm1(at_most(size + size, NEGLIGIBLE))
    return with_sign_of(growth / (growth + 2), x)


def arcsinh(x: Register) -> Register:
    size = magnitude(x)
    excess = muladd(size, size / (1 + sqrt(muladd(size, size, 1))), size)
    return with_sign_of(_log1p_unless_huge(excess, size), x)


def arccosh(x: Register) -> Register:
    t = x - 1
    return (x < 1).select(math.nan, _log1p_unless_huge(t + sqrt(muladd(t, t, t + t)), x))


def arctanh(x: Register) -> Register:
    size = magnitude(x)
    return with_sign_of(0.5 * log1p((size + size) / (1 - size)), x)


def _mean_of_exponentials(x: Register, sign: int) -> Register:
    """(exp(x) + sign exp(-x)) / 2, by the addition theorem for x = k log(2) + r."""
    k, r = reduce_by_ln2(at_most(x, saturation(x)))
    square, coefficients = r * r, EXPM1[x.dtype.itemsize]
    cosh_minus_one = square * horner(square, coefficients[::2])
    sine = muladd(r * square, horner(square, coefficients[1::2]), r)
    decay = sign * power_of_two(-at_most(k + k, NEGLIGIBLE))
    return scale(muladd(1 - decay, sine, (1 + decay) * cosh_minus_one) + (1 + decay), k - 1)


def _log1p_unless_huge(excess: Register, x: Register) -> Register:
    """log1p(excess), or its limit log(2 x) where the square in `excess` may have overflowed."""
    huge = x > 2.0**NEGLIGIBLE
    return log1p(huge.select(x, excess)) + huge.select(x.like(math.log(2)), 0)
