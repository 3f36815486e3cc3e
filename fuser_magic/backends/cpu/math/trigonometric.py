"""Sine, cosine and tangent, from |x| = k pi/2 + r with polynomials for the small r."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import (
    bits_of,
    in_double,
    integer_shifter,
    is_single,
    magnitude,
    muladd,
    odd_series,
    polynomial,
    sign_bit,
)
from fuser_magic.backends.cpu.math.coefficients import COS, HALF_PI, HALF_PI_SHORT, SIN, TAN
from fuser_magic.backends.cpu.math.libm import patch_lanes


def sin(x: Value) -> Value:
    quadrant, r = _reduce(magnitude(x))
    return patch_lanes(_flip(_sine(quadrant, r), sign_bit(x)), _too_large(x), "sin", x)


def cos(x: Value) -> Value:
    quadrant, r = _reduce(magnitude(x))
    return patch_lanes(_sine(quadrant + 1, r), _too_large(x), "cos", x)


def tan(x: Value) -> Value:
    quadrant, r = _reduce(magnitude(x))
    tangent = odd_series(r, r * r, TAN)
    result = (quadrant & 1).equals(0).select(tangent, -1 / tangent)
    return patch_lanes(_flip(result, sign_bit(x)), _too_large(x), "tan", x)


def _too_large(x: Value) -> Value:
    """Where `_reduce` runs out of the digits of pi."""
    return magnitude(x) > (2.0**17 if is_single(x) else 2.0**40 if x.function.target.has_fma else 2.0**21)


def _reduce(x: Value) -> tuple[Value, Value]:
    """An integer whose low bits are those of k, and r."""
    shifted = muladd(x, 2 / math.pi, integer_shifter(x))
    return bits_of(shifted), _subtract_quarter_turns(x, shifted - integer_shifter(x))


def _subtract_quarter_turns(x: Value, k: Value) -> Value:
    """Nearly everything can cancel, so the products must be exact: by FMA, or else by being short."""
    has_fma = x.function.target.has_fma
    if is_single(x) and not has_fma:
        return in_double(_subtract_quarter_turns, x, k)
    for part in (HALF_PI if has_fma else HALF_PI_SHORT)[x.dtype.itemsize]:
        x = muladd(k, -part, x)
    return x


def _sine(quadrant: Value, r: Value) -> Value:
    square = r * r
    cosine = muladd(square, polynomial(square, COS), 1)
    result = (quadrant & 1).equals(0).select(odd_series(r, square, SIN), cosine)
    return _flip(result, sign_bit(quadrant << (8 * r.dtype.itemsize - 2)))


def _flip(x: Value, sign: Value) -> Value:
    return (bits_of(x) ^ sign).view(x.dtype)
