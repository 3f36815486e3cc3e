"""Trigonometric functions, by Cody-Waite reduction of |x| to k pi/2 + r, and their inverses, by reflection."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Register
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
    sqrt,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import ARCSIN, ARCTAN, COS, HALF_PI, HALF_PI_SHORT, SIN, TAN
from fuser_magic.backends.cpu.math.libm import patch_lanes


def sin(x: Register) -> Register:
    quadrant, r = _reduce(magnitude(x))
    return patch_lanes(_flip(_sine(quadrant, r), sign_bit(x)), _too_large(x), "sin", x)


def cos(x: Register) -> Register:
    quadrant, r = _reduce(magnitude(x))
    return patch_lanes(_sine(quadrant + 1, r), _too_large(x), "cos", x)


def tan(x: Register) -> Register:
    quadrant, r = _reduce(magnitude(x))
    tangent = odd_series(r, r * r, TAN)
    result = (quadrant & 1).equals(0).select(tangent, -1 / tangent)
    return patch_lanes(_flip(result, sign_bit(x)), _too_large(x), "tan", x)


def _too_large(x: Register) -> Register:
    """Where `_reduce` runs out of the digits of pi."""
    return magnitude(x) > (2.0**17 if is_single(x) else 2.0**40 if x.function.target.has_fma else 2.0**21)


def _reduce(x: Register) -> tuple[Register, Register]:
    """An integer whose low bits are those of k, and r."""
    shifted = muladd(x, 2 / math.pi, integer_shifter(x))
    return bits_of(shifted), _subtract_half_pis(x, shifted - integer_shifter(x))


def _subtract_half_pis(x: Register, k: Register) -> Register:
    """Nearly everything can cancel, so the products must be exact: by FMA, or else by being short."""
    has_fma = x.function.target.has_fma
    if is_single(x) and not has_fma:
        return in_double(_subtract_half_pis, x, k)
    for part in (HALF_PI if has_fma else HALF_PI_SHORT)[x.dtype.itemsize]:
        x = muladd(k, -part, x)
    return x


def _sine(quadrant: Register, r: Register) -> Register:
    square = r * r
    cosine = muladd(square, polynomial(square, COS), 1)
    result = (quadrant & 1).equals(0).select(odd_series(r, square, SIN), cosine)
    return _flip(result, sign_bit(quadrant << (8 * r.dtype.itemsize - 2)))


def _flip(x: Register, sign: Register) -> Register:
    return (bits_of(x) ^ sign).view(x.dtype)


def arcsin(x: Register) -> Register:
    near_one, angle = _reduced_arcsin(magnitude(x))
    return with_sign_of(near_one.select(muladd(angle, -2, math.pi / 2), angle), x)


def arccos(x: Register) -> Register:
    near_one, angle = _reduced_arcsin(magnitude(x))
    from_the_ends = (x < 0).select(muladd(angle, -2, math.pi), angle + angle)
    return near_one.select(from_the_ends, math.pi / 2 - with_sign_of(angle, x))


def arctan(x: Register) -> Register:
    size = magnitude(x)
    steep = size > 1
    return with_sign_of(_first_quadrant(steep.select(1 / size, size), steep), x)


def arctan2(y: Register, x: Register) -> Register:
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = rise.equals(run).select((rise > 0).select(x.like(1), 0), slope)  # 0 / 0 and inf / inf
    angle = _first_quadrant(slope, steep)
    return with_sign_of(sign_bit(x).equals(0).select(angle, math.pi - angle), y)


def _reduced_arcsin(x: Register) -> tuple[Register, Register]:
    """Whether x > 1/2; and arcsin(x), or if so arccos(x) / 2, which is arcsin(sqrt((1 - x) / 2))."""
    near_one = x > 0.5
    reflected = muladd(x, -0.5, 0.5)
    return near_one, odd_series(near_one.select(sqrt(reflected), x), near_one.select(reflected, x * x), ARCSIN)


def _first_quadrant(slope: Register, steep: Register) -> Register:
    """The angle of a slope in [0, 1], which is taken from the y axis where `steep`."""
    angle = odd_series(slope, slope * slope, ARCTAN)
    return steep.select(math.pi / 2 - angle, angle)
