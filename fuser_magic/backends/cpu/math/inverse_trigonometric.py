"""Inverse trigonometric functions, by reflecting the argument into the range of one polynomial."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import magnitude, muladd, odd_series, sign_bit, sqrt, with_sign_of
from fuser_magic.backends.cpu.math.coefficients import ARCSIN, ARCTAN


def arcsin(x: Value) -> Value:
    near_one, angle = _reduced_arcsin(magnitude(x))
    return with_sign_of(near_one.select(muladd(angle, -2, math.pi / 2), angle), x)


def arccos(x: Value) -> Value:
    near_one, angle = _reduced_arcsin(magnitude(x))
    from_the_ends = (x < 0).select(muladd(angle, -2, math.pi), angle + angle)
    return near_one.select(from_the_ends, math.pi / 2 - with_sign_of(angle, x))


def arctan(x: Value) -> Value:
    size = magnitude(x)
    steep = size > 1
    return with_sign_of(_first_quadrant(steep.select(1 / size, size), steep), x)


def arctan2(y: Value, x: Value) -> Value:
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = rise.equals(run).select((rise > 0).select(x.like(1), 0), slope)  # 0 / 0 and inf / inf
    angle = _first_quadrant(slope, steep)
    return with_sign_of(sign_bit(x).equals(0).select(angle, math.pi - angle), y)


def _reduced_arcsin(x: Value) -> tuple[Value, Value]:
    """Whether x > 1/2; and arcsin(x), or if so arccos(x) / 2, which is arcsin(sqrt((1 - x) / 2))."""
    near_one = x > 0.5
    reflected = muladd(x, -0.5, 0.5)
    return near_one, odd_series(near_one.select(sqrt(reflected), x), near_one.select(reflected, x * x), ARCSIN)


def _first_quadrant(slope: Value, steep: Value) -> Value:
    """The angle of a slope in [0, 1], which is taken from the y axis where `steep`."""
    angle = odd_series(slope, slope * slope, ARCTAN)
    return steep.select(math.pi / 2 - angle, angle)
