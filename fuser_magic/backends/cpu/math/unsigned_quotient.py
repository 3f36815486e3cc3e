"""Integer division by way of floats, since processors have no vector instruction for it.

Each route multiplies by a reciprocal. A narrow divisor that many vectors share gets an integer one instead.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import bits_of, integer_shifter, muladd

# Scaling a reciprocal by this much outweighs every rounding, so that an estimate errs to a known side.
_MARGIN = 2.0**-50
# Below this dividend, an estimate that errs high still stays under the next integer.
_SMALL = 2**49


def unsigned_quotient(a: Value, b: Value, *, literal: bool) -> Value:
    """a // b, or any value if b is zero. `literal` tells that LLVM will fold b to a constant."""
    b = b.equals(0).select(1, b)
    if not literal:
        return {4: _quotient_32, 8: _quotient_64}.get(a.dtype.itemsize, _quotient_16)(a, b)
    if a.dtype.itemsize < 8:
        return a.truncated_quotient(b)  # LLVM turns this into multiplications
    # At 64 bits those multiplications are scalar, and only its shifts are quicker than floats.
    return (b & (b - 1)).equals(0).select(a.truncated_quotient(b), _quotient_64(a, b))


def quotient_by(b: Value) -> Callable[[Value], Value]:
    """Prepares to divide many vectors by one scalar of at most 32 bits, with Granlund and Montgomery's multiplier."""
    narrow = np.dtype(np.uint16 if b.dtype.itemsize <= 2 else np.uint32)  # vector units do not multiply bytes
    bits, divisor = 8 * narrow.itemsize, b.intrinsic("umax", 1).convert(np.uint64)
    log = 64 - b.function.call("llvm.ctlz.i64", [divisor - 1, b.function.constant(0, bool)], divisor.dtype)
    multiplier = (((divisor.like(1) << log) - divisor) << bits).truncated_quotient(divisor) + 1
    first_shift = log.intrinsic("umin", 1)
    constants = [number.convert(narrow) for number in (multiplier, first_shift, log - first_shift)]

    def quotient(a: Value) -> Value:
        dividend, wide = a.convert(narrow), f"u{2 * narrow.itemsize}"
        multiplier, first_shift, second_shift = (constant.splat(a.lanes) for constant in constants)
        high = (dividend.convert(wide) * multiplier.convert(wide) >> bits).convert(narrow)
        return (high + (dividend - high >> first_shift) >> second_shift).convert(a.dtype)

    return quotient


def _quotient_16(a: Value, b: Value) -> Value:
    reciprocal = (1 + 2.0**-20) / b.convert(np.float32)  # the same margin, for float32
    return (a.convert(np.float32) * reciprocal).convert(np.int32).convert(a.dtype)


def _quotient_32(a: Value, b: Value) -> Value:
    return _small_quotient(a.convert(np.uint64), b).convert(a.dtype)


def _quotient_64(a: Value, b: Value) -> Value:
    quotient = a.function.variable(_small_quotient(a, b))
    with a.function.when((a >= _SMALL).any()):
        quotient.set(_long_division(a, b))
    return quotient.get()


def _small_quotient(a: Value, b: Value) -> Value:
    reciprocal = (1 + _MARGIN) / b.convert(np.float64)
    shifter = reciprocal.like(integer_shifter(reciprocal))
    return _floor_of_product((a | bits_of(shifter)).view(np.float64) - shifter, reciprocal)


def _long_division(a: Value, b: Value) -> Value:
    """A quotient in two digits, since a float64 cannot hold it. The estimates err low, so no rest is negative."""
    reciprocal = (1 - _MARGIN) / b.convert(np.float64)
    high = _floor_of_product(a.convert(np.float64), reciprocal * 2.0**-16) << 16
    rest = a - high * b
    low = _floor_of_product(rest.convert(np.float64), reciprocal)
    return high + low + (rest - low * b >= b).convert(a.dtype)


def _floor_of_product(x: Value, y: Value) -> Value:
    """As a uint64. A product that is exactly a positive integer may give the integer below."""
    shifter = x.like(integer_shifter(x))
    return bits_of(muladd(x, y, -0.5) + shifter) - bits_of(shifter)
