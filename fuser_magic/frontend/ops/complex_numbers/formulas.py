"""Complex functions in terms of real and imaginary parts. A `fused` parameter selects a fused multiply-add.

Both sides of a `where` are computed, and either could raise a warning. So each formula selects its operands first,
and then does only the arithmetic that the element needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fuser_magic.frontend.ops.operands import quietly, warns_of
from fuser_magic.frontend.ops.ufuncs import ComplexLowering
from fuser_magic.frontend.trace.values import Parts
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import Node


def partwise(op: str, b: GraphBuilder, *operands: Parts) -> Parts:
    return tuple(b.apply(op, *parts) for parts in zip(*operands))


def predicate(op: str, combine: str, b: GraphBuilder, *operands: Parts) -> Parts:
    return (b.apply(combine, *partwise(op, b, *operands)),)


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


def _swapped_unless(b: GraphBuilder, condition: Node, z: Parts) -> Parts:
    return b.apply("where", condition, *z), b.apply("where", condition, *z[::-1])


def _real_is_larger(b: GraphBuilder, z: Parts) -> Node:
    return b.apply("less_equal", b.apply("absolute", z[1]), b.apply("absolute", z[0]))


def _ratio(b: GraphBuilder, warns_of_nan: bool, small: Node, large: Node) -> Node:
    """Some NumPy builds report comparing NaN as invalid. Dividing zero by zero gives that warning, and NaN."""
    if warns_of_nan:
        has_nan = b.apply("bitwise_or", b.apply("isnan", small), b.apply("isnan", large))
        small, large = b.apply("where", has_nan, 0, small), b.apply("where", has_nan, 0, large)
    return b.apply("divide", small, large)


def quotient(fused: bool, warns_of_nan: bool, b: GraphBuilder, z: Parts, w: Parts) -> Parts:
    """Smith's method, which divides through by the larger part of `w`. A zero `w` divides each part of `z`."""
    real_is_larger = _real_is_larger(b, w)
    (large, small), (first, second) = _swapped_unless(b, real_is_larger, w), _swapped_unless(b, real_is_larger, z)
    is_zero = b.apply("bitwise_and", real_is_larger, b.apply("equal", large, 0))
    ratio = _ratio(b, warns_of_nan, small, b.apply("where", is_zero, 1, large))
    divisor = b.apply("where", is_zero, 0, _multiply_add(b, fused, small, ratio, large))
    # Multiplying by 1 / 0 gives the values of a division by zero. It must warn only of a finite, nonzero part of `z`,
    # and without one the divisor's reciprocal is infinity over zero, which is silent.
    poles = (b.apply("bitwise_and", b.apply("isfinite", part), b.apply("not_equal", part, 0)) for part in z)
    has_pole = b.apply("bitwise_or", *poles)
    is_silent = b.apply("bitwise_and", is_zero, b.apply("invert", has_pole))
    scale = b.apply("divide", b.apply("where", is_silent, np.inf, b.constant(1, ratio.dtype)), divisor)

    def scaled(x: Node, y: Node, own: Node) -> Node:
        total = _multiply_add(b, fused, b.apply("where", is_zero, 0, x), ratio, y)
        return b.apply("multiply", b.apply("where", is_zero, own, total), scale)

    minus_first, minus_second = b.apply("negative", first), b.apply("negative", second)
    terms = b.apply("where", real_is_larger, minus_first, first), b.apply("where", real_is_larger, second, minus_second)
    return scaled(second, first, z[0]), scaled(*terms, z[1])


def reciprocal(fused: bool, warns_of_nan: bool, b: GraphBuilder, z: Parts, *exponent: Parts) -> Parts:
    real_is_larger = _real_is_larger(b, z)
    large, small = _swapped_unless(b, real_is_larger, z)
    ratio = _ratio(b, warns_of_nan, small, large)
    divisor = _multiply_add(b, fused, small, ratio, large)
    real, imaginary = _swapped_unless(b, real_is_larger, (b.constant(1, ratio.dtype), ratio))
    return b.apply("divide", real, divisor), b.apply("divide", b.apply("negative", imaginary), divisor)


def magnitude(fused: bool, b: GraphBuilder, z: Parts) -> Parts:
    """The larger part times sqrt(1 + ratio**2). An infinite part gives infinity, even beside a NaN."""
    sizes = b.apply("absolute", z[0]), b.apply("absolute", z[1])
    large, small = _swapped_unless(b, b.apply("less", *sizes), sizes[::-1])
    is_infinite = b.apply("bitwise_or", *(b.apply("isinf", size) for size in sizes))
    with quietly(b):
        ratio = b.apply("divide", small, b.apply("where", b.apply("equal", large, 0), 1, large))
        size = b.apply("multiply", b.apply("sqrt", _multiply_add(b, fused, ratio, ratio, 1)), large)
    return (b.apply("where", is_infinite, np.inf, size),)


def integer_power(multiply: ComplexLowering, count: int, b: GraphBuilder, z: Parts, *exponent: Parts) -> Parts:
    """Binary exponentiation in NumPy's order, which starts from 1 + 0j except for the first three powers."""
    result: Parts = () if count in (1, 2, 3) else (b.constant(1, z[0].dtype), b.constant(0, z[0].dtype))
    for bit in range(count.bit_length()):
        z = multiply(b, z, z) if bit else z
        if count >> bit & 1:
            result = multiply(b, result, z) if result else z
    return result


def unsigned_at_zero(b: GraphBuilder, base: Parts, result: Parts) -> Parts:
    """NumPy's general complex power drops the signs of a zero base."""
    is_zero = b.apply("bitwise_and", *(b.apply("equal", part, 0) for part in base))
    return tuple(b.apply("where", is_zero, 0, part) for part in result)


def _either(b: GraphBuilder, condition: Node, chosen: float, otherwise: float, like: Node) -> Node:
    return b.apply("where", condition, chosen, b.constant(otherwise, like.dtype))


def exp(b: GraphBuilder, z: Parts) -> Parts:
    x, y = z
    if warns_of("invalid", np.exp, np.full(2, complex(1, np.nan), np.result_type(x.dtype, 1j))):
        # C's `cexp` may report a NaN beside a finite part. The cosine of infinity gives that warning, and NaN.
        angle_is_nan = b.apply("bitwise_and", b.apply("isfinite", x), b.apply("isnan", y))
        size_is_nan = b.apply("bitwise_and", b.apply("isnan", x), b.apply("less", 0, b.apply("absolute", y)))
        y = b.apply("where", b.apply("bitwise_or", angle_is_nan, size_is_nan), np.inf, y)
    has_no_angle = b.apply("invert", b.apply("isfinite", y))  # then only an infinite `x` affects the result
    is_zero, is_inf = (b.apply("bitwise_and", has_no_angle, b.apply("equal", x, end)) for end in (-np.inf, np.inf))
    x = b.apply("where", b.apply("bitwise_and", has_no_angle, b.apply("isfinite", x)), 0, x)
    y = b.apply("where", is_zero, b.apply("copysign", 0, y), y)

    # Where the magnitude overflows, either part may still be finite, so some of it is multiplied in last.
    most = math.floor(math.log(np.finfo(x.dtype).max))
    is_huge = b.apply("less", most, x)
    magnitude = b.apply("exp", b.apply("subtract", x, _either(b, is_huge, most, 0, x)))
    rest = _either(b, is_huge, math.exp(most), 1, x)
    real = b.apply("multiply", magnitude, b.apply("where", is_inf, 1, b.apply("cos", y)))
    imaginary = b.apply("multiply", b.apply("where", b.apply("equal", y, 0), 1, magnitude), b.apply("sin", y))
    return b.apply("multiply", real, rest), b.apply("multiply", imaginary, rest)


def _rescaled(b: GraphBuilder, z: Parts, undo: Callable[[float], float]) -> tuple[Parts, Node]:
    """Scales the parts' absolute values away from overflow and subnormals. Also returns `undo(scale factor)`."""
    sizes, limits = partwise("absolute", b, z), np.finfo(z[0].dtype)
    largest, up, down = b.apply("fmax", *sizes), 4.0**limits.nmant, 1 / 16
    is_tiny = b.apply("less", largest, float(limits.tiny) * 16)
    is_huge = b.apply("less", float(limits.max) / 16, largest)

    def choose(of: Callable[[float], float]) -> Node:
        return b.apply("where", is_tiny, of(up), _either(b, is_huge, of(down), of(1), largest))

    return tuple(b.apply("multiply", size, choose(float)) for size in sizes), choose(undo)


def sqrt(b: GraphBuilder, z: Parts) -> Parts:
    x, y = z
    sizes, factor = _rescaled(b, z, lambda scale: scale**-0.5)
    mean = b.apply("multiply", b.apply("add", sizes[0], b.apply("hypot", *sizes)), 0.5)
    is_infinite = b.apply("isinf", y)
    large = b.apply("where", is_infinite, np.inf, b.apply("multiply", b.apply("sqrt", mean), factor))
    is_plain = b.apply("bitwise_or", is_infinite, b.apply("equal", large, 0))
    small = b.apply("divide", b.apply("absolute", y), b.apply("where", is_plain, 1, b.apply("add", large, large)))
    real, imaginary = _swapped_unless(b, b.apply("less", x, 0), (small, large))
    return real, b.apply("copysign", imaginary, y)


def log(b: GraphBuilder, z: Parts) -> Parts:
    sizes, offset = _rescaled(b, z, lambda scale: -math.log(scale))
    radius = b.apply("hypot", *sizes)
    # Near the unit circle the radius has lost the digits that matter, so its square less one is formed directly.
    is_near = b.apply("bitwise_and", b.apply("less", 0.6, radius), b.apply("less", radius, 2.8))
    large, small = (b.apply("where", is_near, b.apply(op, *sizes), 1) for op in ("maximum", "minimum"))
    product = b.apply("multiply", b.apply("subtract", large, 1), b.apply("add", large, 1))
    near = b.apply("multiply", b.apply("log1p", b.apply("add", product, b.apply("multiply", small, small))), 0.5)
    far = b.apply("add", b.apply("log", radius), offset)
    return b.apply("where", is_near, near, far), b.apply("arctan2", z[1], z[0])
