"""Integer division by way of floats, since processors have no vector instruction for it.

Each route multiplies by a reciprocal, which LLVM moves out of the loop if the divisor does not change.
"""

from __future__ import annotations

import numpy as np

from fuser_magic.cpu.builder import Value
from fuser_magic.cpu.math.arithmetic import bits_of


def truncated_quotient(a: Value, b: Value) -> Value:
    """a / b rounded toward zero. As in NumPy, a zero divisor gives zero and MIN / -1 wraps."""
    # Dividing by 0 or -1 is multiplying by it, which cannot trap.
    trivial = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    divisor = trivial.select(1, b)
    if not b.name.startswith("%"):
        quotient = a.truncated_quotient(divisor)  # LLVM turns a literal divisor into multiplications
    elif a.dtype.itemsize < 8:
        quotient = _narrow_quotient(a, divisor)
    elif a.dtype.kind == "u":
        quotient = _long_division(a, divisor)
    else:
        size = _long_division(_absolute(a), _absolute(divisor)).view(a.dtype)
        quotient = ((a ^ divisor) < 0).select(-size, size)
    return trivial.select(-a & b, quotient)


def _absolute(x: Value) -> Value:
    return bits_of((x < 0).select(-x, x))


def _narrow_quotient(a: Value, b: Value) -> Value:
    """The excess outweighs rounding, so no whole quotient falls short, but lifts no other to the next integer."""
    if a.dtype.itemsize == 4:
        return (a.convert(np.float64) * ((1 + 2.0**-40) / b.convert(np.float64))).convert(a.dtype)
    return (a.convert(np.float32) * ((1 + 2.0**-20) / b.convert(np.float32))).convert(np.int32).convert(a.dtype)


def _long_division(a: Value, b: Value) -> Value:
    """A uint64 quotient in two digits, since a float64 cannot hold it. Estimates err low, so no rest is negative."""
    reciprocal = (1 - 2.0**-50) / b.convert(np.float64)
    high = _floor_to_integer(a.convert(np.float64) * (reciprocal * 2.0**-16)) << 16
    rest = a - high * b
    low = _floor_to_integer(rest.convert(np.float64) * reciprocal)
    return high + low + (rest - low * b >= b).convert(a.dtype)


def _floor_to_integer(x: Value) -> Value:
    """For x in [0, 2^52)."""
    if "avx512dq" in x.function.target.features:
        return x.convert(np.uint64)
    return bits_of(x.intrinsic("floor") + 2.0**52) ^ bits_of(x.like(2.0**52))
