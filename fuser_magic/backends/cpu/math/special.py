"""The functions of scipy.special."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.backends.cpu.math.arithmetic import (
    at_most,
    exact_product,
    in_double,
    is_single,
    magnitude,
    muladd,
    polynomial,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import (
    ERF,
    ERF_RATIONAL_P,
    ERF_RATIONAL_Q,
    ERFC_P,
    ERFC_Q,
    GAMMALN_NEAR_TWO,
    ONE_MINUS_EULER,
    SQRT_PI,
    STIRLING,
    STIRLING_CONSTANT,
)
from fuser_magic.backends.cpu.math.exp_log import extended_log, precise_exp, saturating_expm1
from fuser_magic.backends.cpu.math.libm import patch_lanes


def expit(x: Register) -> Register:
    decay = precise_exp(-magnitude(x))
    return (x < 0).select(decay, 1) / (1 + decay)


def erf(x: Register) -> Register:
    """Through log(erfc(x)), which is smooth enough for one formula to serve from zero to saturation."""
    if is_single(x):
        size = at_most(magnitude(x), 4)
        excess = polynomial(size, ERF)
    else:
        size = at_most(magnitude(x), 6)
        excess = polynomial(size, ERF_RATIONAL_P) / polynomial(size, ERF_RATIONAL_Q)
    return with_sign_of(saturating_expm1(-muladd(size, excess, size)), x)


def erfc(x: Register) -> Register:
    if is_single(x):
        return in_double(erfc, x)
    size = at_most(magnitude(x), 28)
    square, square_error = exact_product(size, size)
    jump = SQRT_PI[8][1] - polynomial(size, ERFC_P) / polynomial(size, ERFC_Q)
    tail = precise_exp(-square, -square_error) / muladd(size, SQRT_PI[8][0], muladd(size, jump, 1))
    return (x < 0).select(2 - tail, tail)


def gammaln(x: Register) -> Register:
    if is_single(x):
        return in_double(gammaln, x)
    # gamma(x + 1) = x gamma(x) moves a small x next to 2, in two steps, one or none.
    two_steps, one_step, small = x < 0.5, x < 1.5, x < 3
    offset = two_steps.select(x, one_step.select(x - 1, x - 2))
    factors = two_steps.select(muladd(x, x, x), one_step.select(x, 1))
    logarithm, remainder = extended_log(small.select(factors, x))
    result = small.select(_gammaln_near_two(offset, logarithm, remainder), _stirling(x, logarithm, remainder))
    result = x.equals(0).select(math.inf, (magnitude(x) < math.inf).select(result, x))
    return patch_lanes(result, (x < 0) & (x > -math.inf), "lgamma", x)


def _gammaln_near_two(t: Register, logarithm: Register, remainder: Register) -> Register:
    """gammaln(2 + t) - (logarithm + remainder). The leading terms cancel, so they are subtracted first."""
    slope, slope_error = ONE_MINUS_EULER[8]
    linear, linear_error = exact_product(t, slope)
    curve = muladd(t, muladd(t, polynomial(t, GAMMALN_NEAR_TWO), slope_error), linear_error - remainder)
    return (linear - logarithm) + curve


def _stirling(x: Register, logarithm: Register, remainder: Register) -> Register:
    reciprocal = 1 / x
    series = muladd(reciprocal, polynomial(reciprocal * reciprocal, STIRLING), STIRLING_CONSTANT[8][0])
    return muladd(x - 0.5, logarithm - 1, muladd(x - 0.5, remainder, series))
