"""Powers of complex numbers."""

from __future__ import annotations

import functools
import operator
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops import complex_numbers
from fuser_magic.frontend.ops.complex_formulas import PLAIN_PRODUCT, PRODUCTS, matching, samples
from fuser_magic.frontend.ops.complex_loops import UNKNOWN_FORMULA
from fuser_magic.frontend.ops.ufuncs import COMPLEX_LOWERINGS, ComplexLowering, Probed
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Parts
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import DType

_MOST_COMPLEX_FACTORS = 16  # multiplied in NumPy's order, and so with its roundings


def peeks_at_scalars() -> bool:
    """Whether this NumPy has the older shortcuts, which look at the value of any scalar exponent."""
    return bool((np.zeros(0, np.float32) ** np.float64(2)).dtype == np.float32)


def complex_lowering(spelling: Any, dtype: DType, number: Any) -> ComplexLowering | Probed:
    if number in range(_MOST_COMPLEX_FACTORS + 1):
        count = int(number.real)
        is_short = count <= 2 and np.isrealobj(number) if peeks_at_scalars() else type(number) is int and count == 2
        if not count or (spelling is operator.pow and is_short):
            return COMPLEX_LOWERINGS[np.square] if count == 2 else partial(_multiplied, PLAIN_PRODUCT, count)
        if (multiply := _product_in_powers(dtype)) is None:
            raise GraphBreak(UNKNOWN_FORMULA)
        return lambda b, z, _: _unsigned_at_zero(b, z, _multiplied(multiply, count, b, z))
    if spelling is operator.pow and (type(number), number) == (int, -1):
        return COMPLEX_LOWERINGS[np.reciprocal]
    if spelling is operator.pow and (type(number), number) == (float, 0.5):
        return lambda b, z, _: complex_numbers.sqrt(b, z)
    raise GraphBreak(f"powers of {dtype} fuse for whole exponents up to {_MOST_COMPLEX_FACTORS}, `** -1` and `** 0.5`")


@functools.cache
def _product_in_powers(dtype: DType) -> ComplexLowering | None:
    """NumPy's general power has a product of its own, which only its C compiler may have contracted."""
    cubes: dict[Any, ComplexLowering] = {partial(_multiplied, p, 3): p for p in (PLAIN_PRODUCT, *PRODUCTS)}
    return cubes.get(matching(cubes, lambda z: np.power(z, 3), samples(dtype)[0]))


def _multiplied(multiply: ComplexLowering, count: int, b: GraphBuilder, z: Parts, *exponent: Parts) -> Parts:
    one: Parts = b.constant(1, z[0].dtype), b.constant(0, z[0].dtype)
    product = one if count not in (1, 2, 3) else None
    for bit in range(count.bit_length()):
        z = multiply(b, z, z) if bit else z
        if count >> bit & 1:
            product = multiply(b, product, z) if product else z
    return product or one


def _unsigned_at_zero(b: GraphBuilder, base: Parts, result: Parts) -> Parts:
    """NumPy's general complex power drops the signs of a zero base."""
    is_zero = b.apply("bitwise_and", *(b.apply("equal", part, 0) for part in base))
    return tuple(b.apply("where", is_zero, 0, part) for part in result)
