"""floor_divide, remainder and fmod, bit for bit as NumPy computes them.

Integers are divided as unsigned magnitudes, so MIN // -1 wraps by itself. A zero divisor gives zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import bits_of, fraction_bits, magnitude, with_sign_of
from fuser_magic.backends.cpu.math.error_free import residual
from fuser_magic.backends.cpu.math.libm import patch_lanes
from fuser_magic.backends.cpu.math.unsigned_quotient import quotient_by, unsigned_quotient

Prepared: TypeAlias = Callable[[Value], Value] | None
"""Divides a magnitude by that of the divisor, if `prepare` has seen it."""


def prepare(b: Value) -> Prepared:
    """Does the work that depends only on a scalar divisor. The caller emits this outside its loop."""
    return quotient_by(_absolute(b)) if b.dtype.kind in "iu" and b.dtype.itemsize <= 4 else None


def floor_divide(a: Value, b: Value, prepared: Prepared = None) -> Value:
    if a.dtype.kind == "f":
        return _float_floor_divide(a, b)
    # For a negative quotient, floor(a / b) = -1 - (|a| - 1) // |b|. The mask is -1 there and 0 elsewhere.
    negative = -bits_of((((a < 0) ^ (b < 0)) & a.differs(0)).convert(a.dtype))
    quotient = _quotient(_absolute(a) + negative, b, prepared) ^ negative
    return b.equals(0).select(0, quotient.view(a.dtype))


def remainder(a: Value, b: Value, prepared: Prepared = None) -> Value:
    if a.dtype.kind == "f":
        rest = _float_fmod(a, b)
        return with_sign_of(_signs_oppose(rest, b).select(rest + b, rest), b)
    return b.equals(0).select(0, a - floor_divide(a, b, prepared) * b)


def fmod(a: Value, b: Value, prepared: Prepared = None) -> Value:
    if a.dtype.kind == "f":
        return _float_fmod(a, b)
    dividend, divisor = _absolute(a), _absolute(b)
    rest = (dividend - _quotient(dividend, b, prepared) * divisor).view(a.dtype)
    return b.equals(0).select(0, (a < 0).select(-rest, rest))


def _quotient(dividend: Value, b: Value, prepared: Prepared) -> Value:
    if prepared:
        return prepared(dividend)
    return unsigned_quotient(dividend, _absolute(b), literal=not b.name.startswith("%"))


def _absolute(x: Value) -> Value:
    return bits_of((x < 0).select(-x, x))


def _signs_oppose(rest: Value, b: Value) -> Value:
    """Where rounding the quotient down differs from truncating it."""
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def _float_fmod(a: Value, b: Value) -> Value:
    dividend, divisor = magnitude(a), magnitude(b)
    quotient = magnitude(a / b).intrinsic("trunc")
    # The division may have rounded up to the next integer. Either way the residual is representable, so exact.
    rest = residual(dividend, quotient, divisor)
    rest = (dividend < divisor).select(dividend, (rest < 0).select(rest + divisor, rest))
    inexact = (quotient > 2.0 ** fraction_bits(a)) & (divisor > 0)
    if not a.function.target.has_fma:
        inexact |= dividend > float(np.finfo(a.dtype).max) / 2.0**30
    return patch_lanes(with_sign_of(rest, a), inexact, "fmod", a, b)


def _float_floor_divide(a: Value, b: Value) -> Value:
    """The same steps as Python's and NumPy's, whose roundings show in large quotients."""
    rest = _float_fmod(a, b)
    quotient = (a - rest) / b
    quotient = _signs_oppose(rest, b).select(quotient - 1, quotient)
    floor = quotient.intrinsic("floor")
    nearest = (quotient - floor > 0.5).select(floor + 1, floor)
    return b.equals(0).select(a / b, with_sign_of(nearest, a / b))
