"""floor_divide, remainder and fmod, bit for bit as NumPy computes them."""

from __future__ import annotations

import numpy as np

from fuser_magic.cpu.builder import Value
from fuser_magic.cpu.math.arithmetic import fraction_bits, magnitude, with_sign_of
from fuser_magic.cpu.math.error_free import residual
from fuser_magic.cpu.math.integer_quotient import truncated_quotient
from fuser_magic.cpu.math.libm import patch_lanes


def fmod(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return _float_fmod(a, b)
    return b.equals(0).select(0, a - truncated_quotient(a, b) * b)


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    if a.dtype.kind == "u":
        return rest
    rest = _signs_oppose(rest, b).select(rest + b, rest)
    return with_sign_of(rest, b) if a.dtype.kind == "f" else rest


def floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return _float_floor_divide(a, b)
    if a.dtype.kind == "u":
        return truncated_quotient(a, b)
    return truncated_quotient(a, b) - _signs_oppose(fmod(a, b), b).convert(a.dtype)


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
