"""Exponentials and logarithms, by range reduction and a polynomial.

exp(k log(2) + r) = 2^k exp(r), and log(2^k m) = k log(2) + log(m). Zero, infinity and NaN reach a logarithm through k.
"""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.backends.cpu.math.arithmetic import (
    at_least,
    at_most,
    clamp,
    decompose,
    exact_product,
    exact_sum,
    in_double,
    is_single,
    magnitude,
    muladd,
    ordered_sum,
    polynomial,
    power_of_two,
    residual,
    rounded_product,
    scale,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import (
    EXP,
    EXPM1,
    LN2,
    LOG1P,
    LOG10_2,
    LOG_RATIO,
    LOG_RATIO_EXTENDED,
    TWO_THIRDS,
)

# Next to 1, neither 2^-NEGLIGIBLE nor exp(-NEGLIGIBLE) shows in any format, yet both are normal numbers.
NEGLIGIBLE = 60


def exp(x: Register) -> Register:
    k, r = reduce_by_ln2(clamp(x, saturation(x)))
    # An underflow takes some processors a hundred cycles, and masks and Gaussians are full of them. Scaling 0 is quick.
    return scale((x < -saturation(x)).select(x.like(0), muladd(polynomial(r, EXP), r, 1)), k)


def exp2(x: Register) -> Register:
    x = clamp(x, saturation(x) / math.log(2))
    k = rounded_product(x, 1)
    return scale(_expm1_near_zero((x - k) * math.log(2)) + 1, k)


def expm1(x: Register) -> Register:
    k, r = reduce_by_ln2(at_most(at_least(x, -NEGLIGIBLE), saturation(x)))
    # 2^k stays outside the sum because it can overflow where the result does not.
    unscaled = _expm1_near_zero(r) + (1 - power_of_two(-at_most(k, NEGLIGIBLE)))
    return with_sign_of(scale(unscaled, k), x)


def precise_exp(x: Register, correction: Register | None = None) -> Register:
    """exp(x + correction) to about 1 ULP, for callers that have errors of their own to add."""
    k, r = reduce_by_ln2(clamp(x, saturation(x)))
    if correction is not None:
        r = r + (magnitude(x) < saturation(x)).select(correction, 0)
    return scale(_expm1_near_zero(r) + 1, k)


def saturating_expm1(x: Register) -> Register:
    """A quicker expm1 for |x| <= NEGLIGIBLE, whose error grows with x: for functions that flatten out faster."""
    k = rounded_product(x, 1 / math.log(2))
    power = power_of_two(k)
    return muladd(_expm1_near_zero(muladd(k, -math.log(2), x)), power, power - 1)


def saturation(x: Register) -> float:
    """A magnitude beyond which exp is zero or infinite."""
    return 110 if is_single(x) else 750


def reduce_by_ln2(x: Register) -> tuple[Register, Register]:
    """The integer k and the r within log(2) / 2 of zero for which x = k log(2) + r."""
    high, low = LN2[x.dtype.itemsize]
    k = rounded_product(x, 1 / math.log(2))
    return k, muladd(k, -low, muladd(k, -high, x))


def _expm1_near_zero(r: Register) -> Register:
    return muladd(r * r, polynomial(r, EXPM1), r)


def log(x: Register) -> Register:
    k, m = decompose(x)
    return muladd(k, math.log(2), _log_near_one(m))


def log2(x: Register) -> Register:
    k, m = decompose(x)
    return muladd(_log_near_one(m), 1 / math.log(2), k)


def log10(x: Register) -> Register:
    k, m = decompose(x)
    # The split constant makes powers of ten come out as integers, which code that counts digits relies on.
    high, low = LOG10_2[x.dtype.itemsize]
    result = muladd(k, high, muladd(_log_near_one(m), math.log10(math.e), k * low))
    return (magnitude(k) < math.inf).select(result, k)


def log1p(x: Register) -> Register:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return with_sign_of(log(rounded) + (magnitude(lost) < 1).select(lost, 0), x)


def logaddexp(x: Register, y: Register) -> Register:
    if is_single(x):
        return in_double(logaddexp, x, y)
    larger, smaller = (x > y).select(x, y), (x > y).select(y, x)
    difference, difference_error = exact_sum(smaller, -larger)
    # Equal infinities have no difference.
    return larger + x.equals(y).select(math.log(2), log1p(precise_exp(difference, difference_error)))


def extended_log(x: Register) -> tuple[Register, Register]:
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


def _log_near_one(m: Register) -> Register:
    f = m - 1
    if is_single(m):
        return muladd(f * f, polynomial(f, LOG1P), f)
    # The series in s needs a third of the terms. Writing its 2 s as f - s f keeps the leading term exact.
    s = f / (m + 1)
    square = s * s
    return muladd(-s, muladd(-square, polynomial(square, LOG_RATIO), f), f)
