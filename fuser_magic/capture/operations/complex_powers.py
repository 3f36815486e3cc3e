"""Powers of complex numbers."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.values import Parts, Stop
from fuser_magic.capture.operations import complex_numbers
from fuser_magic.capture.operations.ufuncs import ComplexLowering
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import DType

_MOST_COMPLEX_FACTORS = 16  # multiplied in NumPy's order, and so with its roundings


def peeks_at_scalars() -> bool:
    """Whether this NumPy has the older shortcuts, which look at the value of any scalar exponent."""
    return bool((np.zeros(0, np.float32) ** np.float64(2)).dtype == np.float32)


def complex_lowering(spelling: Any, dtype: DType, number: Any) -> ComplexLowering:
    if number in range(_MOST_COMPLEX_FACTORS + 1):
        count = int(number.real)
        is_short = count <= 2 and np.isrealobj(number) if peeks_at_scalars() else type(number) is int and count == 2
        if not count or (spelling is operator.pow and is_short):
            return lambda b, z, _: _complex_multiplied(b, z, count)
        return lambda b, z, _: _unsigned_at_zero(b, z, _complex_multiplied(b, z, count))
    if spelling is operator.pow and (type(number), number) == (int, -1):
        return lambda b, z, _: complex_numbers.reciprocal(b, z)
    if spelling is operator.pow and (type(number), number) == (float, 0.5):
        return lambda b, z, _: complex_numbers.sqrt(b, z)
    raise Stop(f"powers of {dtype} fuse for whole exponents up to {_MOST_COMPLEX_FACTORS}, `** -1` and `** 0.5`")


def _complex_multiplied(b: GraphBuilder, z: Parts, count: int) -> Parts:
    one: Parts = b.constant(1, z[0].dtype), b.constant(0, z[0].dtype)
    product = one if count not in (1, 2, 3) else None
    for bit in range(count.bit_length()):
        z = complex_numbers.square(b, z) if bit else z
        if count >> bit & 1:
            product = complex_numbers.multiply(b, product, z) if product else z
    return product or one


def _unsigned_at_zero(b: GraphBuilder, base: Parts, result: Parts) -> Parts:
    """NumPy's general complex power drops the signs of a zero base."""
    is_zero = b.apply("bitwise_and", *(b.apply("equal", part, 0) for part in base))
    return tuple(b.apply("where", is_zero, 0, part) for part in result)
