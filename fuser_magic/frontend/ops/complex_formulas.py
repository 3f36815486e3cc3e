"""The formulas by which NumPy multiplies, divides and measures complex numbers, and probes for the ones in use.

Which products are contracted into a fused multiply-add depends on NumPy's build, on the processor, and on the loop
that NumPy picks for the operands' strides. A probe evaluates each candidate formula on sample values, and keeps the
first that gives NumPy's bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser_magic.frontend.ops.operands import part_dtype, quietly
from fuser_magic.frontend.ops.ufuncs import ComplexLowering
from fuser_magic.frontend.trace.values import Parts
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import Constant, DType, Input, Node, Origin
from fuser_magic.loops.interpreter import reference_function

_SAMPLES = 96  # enough for every two candidates to round some sample differently


def _multiply_add(b: GraphBuilder, fused: bool, x: Node, y: Node, z: Node | float) -> Node:
    return b.apply("multiply_add", x, y, z) if fused else b.apply("add", b.apply("multiply", x, y), z)


def _sum_of_products(b: GraphBuilder, fused: int | None, *terms: Parts) -> Node:
    """Adds two products. `fused` is the index of the one that is not rounded first, if any."""
    inner, outer = terms[::-1] if fused == 0 else terms
    return _multiply_add(b, fused is not None, outer[0], outer[1], b.apply("multiply", *inner))


def product(fused: tuple[int | None, int | None], b: GraphBuilder, z: Parts, w: Parts) -> Parts:
    return (
        _sum_of_products(b, fused[0], (z[0], w[0]), (b.apply("negative", z[1]), w[1])),
        _sum_of_products(b, fused[1], (z[0], w[1]), (z[1], w[0])),
    )


PLAIN_PRODUCT: ComplexLowering = partial(product, (None, None))
PRODUCTS: list[ComplexLowering] = [
    partial(product, (real, imaginary)) for real, imaginary in itertools.product((0, None, 1), repeat=2)
]


def squared(multiply: ComplexLowering, b: GraphBuilder, z: Parts, *exponent: Parts) -> Parts:
    return multiply(b, z, z)


def oriented(b: GraphBuilder, is_flat: Node, z: Parts) -> Parts:
    """The parts of `z`, swapped where `is_flat` does not hold."""
    return b.apply("where", is_flat, *z), b.apply("where", is_flat, *z[::-1])


def _is_flat(b: GraphBuilder, z: Parts) -> Node:
    """Whether the real part is the larger."""
    return b.apply("less_equal", b.apply("absolute", z[1]), b.apply("absolute", z[0]))


def _ratio(b: GraphBuilder, warns_of_nan: bool, small: Node, large: Node) -> Node:
    """Some builds report their comparison with NaN as invalid. Dividing zero by zero gives that warning, and NaN."""
    if warns_of_nan:
        has_nan = b.apply("bitwise_or", b.apply("isnan", small), b.apply("isnan", large))
        small, large = b.apply("where", has_nan, 0, small), b.apply("where", has_nan, 0, large)
    return b.apply("divide", small, large)


def quotient(fused: bool, warns_of_nan: bool, b: GraphBuilder, z: Parts, w: Parts) -> Parts:
    """Smith's method, which divides through by the larger part of `w`. A zero `w` divides each part of `z`."""
    is_flat = _is_flat(b, w)
    (large, small), (first, second) = oriented(b, is_flat, w), oriented(b, is_flat, z)
    is_zero = b.apply("bitwise_and", is_flat, b.apply("equal", large, 0))
    ratio = _ratio(b, warns_of_nan, small, b.apply("where", is_zero, 1, large))
    divisor = b.apply("where", is_zero, 0, _multiply_add(b, fused, small, ratio, large))
    # Multiplying by 1 / 0 gives the values of a division by zero. It must warn only of a finite, nonzero part of `z`,
    # and without one the divisor's reciprocal is infinity over zero, which is silent.
    has_pole = b.apply("bitwise_or", *(_is_finite_and_nonzero(b, part) for part in z))
    is_silent = b.apply("bitwise_and", is_zero, b.apply("invert", has_pole))
    scale = b.apply("divide", b.apply("where", is_silent, np.inf, b.constant(1, ratio.dtype)), divisor)

    def scaled(x: Node, y: Node, own: Node) -> Node:
        total = _multiply_add(b, fused, b.apply("where", is_zero, 0, x), ratio, y)
        return b.apply("multiply", b.apply("where", is_zero, own, total), scale)

    minus_first, minus_second = b.apply("negative", first), b.apply("negative", second)
    terms = b.apply("where", is_flat, minus_first, first), b.apply("where", is_flat, second, minus_second)
    return scaled(second, first, z[0]), scaled(*terms, z[1])


def _is_finite_and_nonzero(b: GraphBuilder, x: Node) -> Node:
    return b.apply("bitwise_and", b.apply("isfinite", x), b.apply("not_equal", x, 0))


def reciprocal(fused: bool, warns_of_nan: bool, b: GraphBuilder, z: Parts, *exponent: Parts) -> Parts:
    is_flat = _is_flat(b, z)
    large, small = oriented(b, is_flat, z)
    ratio = _ratio(b, warns_of_nan, small, large)
    divisor = _multiply_add(b, fused, small, ratio, large)
    real, imaginary = oriented(b, is_flat, (b.constant(1, ratio.dtype), ratio))
    return b.apply("divide", real, divisor), b.apply("divide", b.apply("negative", imaginary), divisor)


def magnitude(fused: bool, b: GraphBuilder, z: Parts) -> Parts:
    """The larger part times sqrt(1 + ratio**2). An infinite part outranks a NaN."""
    sizes = b.apply("absolute", z[0]), b.apply("absolute", z[1])
    large, small = oriented(b, b.apply("less", *sizes), sizes[::-1])
    is_infinite = b.apply("bitwise_or", *(b.apply("isinf", size) for size in sizes))
    with quietly(b):
        ratio = b.apply("divide", small, b.apply("where", b.apply("equal", large, 0), 1, large))
        size = b.apply("multiply", b.apply("sqrt", _multiply_add(b, fused, ratio, ratio, 1)), large)
    return (b.apply("where", is_infinite, np.inf, size),)


@functools.cache
def samples(dtype: DType) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two arrays of numbers that use every bit of their parts."""
    parts = (np.arange(1, 4 * _SAMPLES + 1) ** 2 * 0.6180339887498949 % 1 - 0.5) * np.pi
    first, second = parts.view(np.complex128).astype(dtype).reshape(2, -1)
    return first, second


def matching(
    candidates: Iterable[ComplexLowering], function: Callable[..., Any], *operands: NDArray[Any]
) -> ComplexLowering | None:
    """The first candidate that agrees with NumPy's `function` on the operands."""
    b = GraphBuilder()
    inputs = [tuple(Input(z.shape, part_dtype(z.dtype), (), Origin(), (1,)) for _ in range(2)) for z in operands]
    values: dict[Node, Any] = {}
    for nodes, z in zip(inputs, operands):
        values.update(zip(nodes, (z.real, z.imag)))

    def evaluate(node: Node) -> Any:
        if isinstance(node, Constant):
            return node.value
        if node not in values:
            values[node] = reference_function(node.label)(*map(evaluate, node.operands))
        return values[node]

    with np.errstate(all="ignore"):
        expected = np.asarray(function(*(z.copy() for z in operands)))
        for candidate in candidates:
            parts = zip(candidate(b, *inputs), (expected.real, expected.imag))
            if all((evaluate(node) == part).all() for node, part in parts):
                return candidate
    return None
