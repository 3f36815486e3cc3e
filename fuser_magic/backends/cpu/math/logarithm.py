"""Logarithms, from log(2^k m) = k log(2) + log(m). Zero, infinity and NaN reach the result through k."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import in_double, is_single, magnitude, muladd, polynomial, with_sign_of
from fuser_magic.backends.cpu.math.coefficients import LN2, LOG1P, LOG10_2, LOG_RATIO, LOG_RATIO_EXTENDED, TWO_THIRDS
from fuser_magic.backends.cpu.math.error_free import exact_product, exact_sum, ordered_sum, residual
from fuser_magic.backends.cpu.math.exponential import precise_exp
from fuser_magic.backends.cpu.math.exponents import decompose


def log(x: Value) -> Value:
    k, m = decompose(x)
    return muladd(k, math.log(2), _log_near_one(m))


def log2(x: Value) -> Value:
    k, m = decompose(x)
    return muladd(_log_near_one(m), 1 / math.log(2), k)


def log10(x: Value) -> Value:
    k, m = decompose(x)
    # The split constant makes powers of ten come out as integers, which code that counts digits relies on.
    high, low = LOG10_2[x.dtype.itemsize]
    result = muladd(k, high, muladd(_log_near_one(m), math.log10(math.e), k * low))
    return (magnitude(k) < math.inf).select(result, k)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return with_sign_of(log(rounded) + (magnitude(lost) < 1).select(lost, 0), x)


def logaddexp(x: Value, y: Value) -> Value:
    if is_single(x):
        return in_double(logaddexp, x, y)
    larger, smaller = (x > y).select(x, y), (x > y).select(y, x)
    gap, gap_error = exact_sum(smaller, -larger)
    # Equal infinities have no difference.
    return larger + x.equals(y).select(math.log(2), log1p(precise_exp(gap, gap_error)))


def extended_log(x: Value) -> tuple[Value, Value]:
    """The logarithm to about ten more bits than the format has, as a rounded value and the remainder."""
    ln2, two_thirds = LN2[x.dtype.itemsize], TWO_THIRDS[x.dtype.itemsize]
    k, m = decompose(x)
    # log(m) = 2 s + 2/3 s^3 + ..., for s = (m - 1) / (m + 1). The first two terms need their rounding errors.
    divisor, divisor_error = ordered_sum(m.like(1), m)
    reciprocal = 1 / divisor
    s = (m - 1) * reciprocal
    s_error = muladd(-s, divisor_error, residual(m - 1, s, divisor)) * reciprocal
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    cube_error = muladd(square_error, s, cube_error)
    cubic, cubic_error = exact_product(cube, two_thirds[0])
    cubic_error = muladd(cube, two_thirds[1], muladd(cube_error, two_thirds[0], cubic_error))
    slope = 2 * muladd(square, square + 1, 1)

    total, first_error = ordered_sum(k * ln2[0], s + s)
    total, second_error = ordered_sum(total, cubic)
    errors = muladd(k, ln2[1], muladd(s_error, slope, cubic_error)) + (first_error + second_error)
    total, remainder = ordered_sum(total, muladd(cube * square, polynomial(square, LOG_RATIO_EXTENDED), errors))
    return (magnitude(k) < math.inf).select(total, k), remainder


def _log_near_one(m: Value) -> Value:
    f = m - 1
    if is_single(m):
        return muladd(f * f, polynomial(f, LOG1P), f)
    # A division buys a series with a third of the terms. Writing its 2 s as f - s f keeps the leading term exact.
    s = f / (m + 1)
    square = s * s
    return muladd(-s, muladd(-square, polynomial(square, LOG_RATIO), f), f)
