"""Takes floats apart into exponent and mantissa, and scales them by powers of two. Exponents are held as floats.

AVX-512 has instructions for both. The portable code gives the same bits, so results do not depend on the lane count.
"""

from __future__ import annotations

import math

import numpy as np

from fuser_magic.backends.cpu.builder import Value
from fuser_magic.backends.cpu.math.arithmetic import bits_of, fraction_bits, integer_shifter, is_single

_CURRENT_ROUNDING = 4
_FROM_THREE_QUARTERS_AND_NAN_IF_NEGATIVE = 0b1111


def power_of_two(exponent: Value) -> Value:
    """2^exponent, which must be a normal number."""
    return _from_biased(bits_of(exponent + (integer_shifter(exponent) + _bias(exponent))), exponent)


def scale(x: Value, exponent: Value) -> Value:
    """x * 2^exponent for x near 1, with gradual underflow. The exponent may exceed the normal range by half."""
    if _fills_avx512_registers(x):
        return _avx512("scalef", x, exponent)
    # Two factors, because one could not be beyond the normal range.
    twice_biased = bits_of(exponent + (integer_shifter(x) + 2 * _bias(x)))
    half = twice_biased >> 1
    return x * _from_biased(half, x) * _from_biased(twice_biased - half, x)


def decompose(x: Value) -> tuple[Value, Value]:
    """The exponent and the mantissa in [3/4, 3/2) of a positive x.

    The exponent is -inf for zero and inf for inf, with a finite mantissa. It is NaN for negative x and NaN.
    """
    if _fills_avx512_registers(x):
        mantissa = _avx512("getmant", x, immediate=_FROM_THREE_QUARTERS_AND_NAN_IF_NEGATIVE)
        return _avx512("getexp", x) - _avx512("getexp", mantissa), mantissa
    width = fraction_bits(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    # Adding a half carries into the exponent exactly for mantissas from 3/2 up.
    carried = bits_of(subnormal.select(x * 2.0**width, x)) + (1 << (width - 1))
    mantissa = ((carried & ((1 << width) - 1)) + bits_of(x.like(0.75))).view(x.dtype)
    shifted = ((carried >> width) | bits_of(x.like(2.0**width))).view(x.dtype)
    exponent = shifted - subnormal.select(x.like(2.0**width + _bias(x) + width), 2.0**width + _bias(x))
    exponent = (x < math.inf).select(exponent, x)
    return (x > 0).select(exponent, x.equals(0).select(x.like(-math.inf), math.nan)), mantissa


def _bias(x: Value) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def _from_biased(biased_exponent: Value, model: Value) -> Value:
    return (biased_exponent << fraction_bits(model)).view(model.dtype)


def _fills_avx512_registers(x: Value) -> bool:
    return x.function.target.vector_bytes == 64 and x.lanes * x.dtype.itemsize >= 64 and x.lanes.bit_count() == 1


def _avx512(instruction: str, *operands: Value, immediate: int | None = None) -> Value:
    x = operands[0]
    if x.lanes * x.dtype.itemsize > 64:
        low, high = (
            _avx512(instruction, *(operand.shuffle(half) for operand in operands), immediate=immediate)
            for half in (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
        )
        return low.shuffle(range(x.lanes), high)
    constant = x.function.constant
    immediates = [] if immediate is None else [constant(immediate, np.int32)]
    every_lane = constant(-1, f"i{x.lanes // 8}")
    arguments = [*operands, *immediates, x, every_lane, constant(_CURRENT_ROUNDING, np.int32)]
    symbol = f"llvm.x86.avx512.mask.{instruction}.{'ps' if is_single(x) else 'pd'}.512"
    return x.function.call(symbol, arguments, x.dtype, x.lanes)
