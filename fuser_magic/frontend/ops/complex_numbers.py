"""The ufuncs on complex numbers, in terms of their real and imaginary parts.

Both sides of a `where` are computed, and either could raise a warning. So each formula chooses its operands first,
and then does only the arithmetic that the element needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fuser_magic.frontend.ops.complex_formulas import oriented
from fuser_magic.frontend.ops.complex_loops import choose_division, choose_simd_loop
from fuser_magic.frontend.ops.operands import warns_of
from fuser_magic.frontend.ops.ufuncs import COMPLEX_LOWERINGS, ComplexLowering, Probed
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Parts, Value
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import Node


def _lowers(ufunc: np.ufunc) -> Callable[[ComplexLowering], ComplexLowering]:
    def declare(lowering: ComplexLowering) -> ComplexLowering:
        COMPLEX_LOWERINGS[ufunc] = lowering
        return lowering

    return declare


def _partwise(op: str, b: GraphBuilder, *operands: Parts) -> Parts:
    return tuple(b.apply(op, *parts) for parts in zip(*operands))


def _tested(op: str, combine: str, b: GraphBuilder, *operands: Parts) -> Parts:
    return (b.apply(combine, *_partwise(op, b, *operands)),)


COMPLEX_LOWERINGS.update(
    {
        np.add: partial(_partwise, "add"),
        np.subtract: partial(_partwise, "subtract"),
        np.negative: partial(_partwise, "negative"),
        np.positive: partial(_partwise, "copy"),
        np.rint: partial(_partwise, "rint"),
        np.conjugate: lambda b, z: (z[0], b.apply("negative", z[1])),
        np.equal: partial(_tested, "equal", "bitwise_and"),
        np.not_equal: partial(_tested, "not_equal", "bitwise_or"),
        np.isnan: partial(_tested, "isnan", "bitwise_or"),
        np.isinf: partial(_tested, "isinf", "bitwise_or"),
        np.isfinite: partial(_tested, "isfinite", "bitwise_and"),
        np.multiply: Probed(partial(choose_simd_loop, np.multiply)),
        np.square: Probed(partial(choose_simd_loop, np.square)),
        np.absolute: Probed(partial(choose_simd_loop, np.absolute)),
        np.divide: Probed(partial(choose_division, np.divide)),
        np.reciprocal: Probed(partial(choose_division, np.reciprocal)),
    }
)


def _either(b: GraphBuilder, condition: Node, chosen: float, otherwise: float, like: Node) -> Node:
    return b.apply("where", condition, chosen, b.constant(otherwise, like.dtype))


@_lowers(np.exp)
def _exp(b: GraphBuilder, z: Parts) -> Parts:
    x, y = z
    if warns_of("invalid", np.exp, np.full(2, complex(1, np.nan), np.result_type(x.dtype, 1j))):
        # C's `cexp` may report a NaN beside a finite part. The cosine of infinity gives that warning, and NaN.
        angle_is_nan = b.apply("bitwise_and", b.apply("isfinite", x), b.apply("isnan", y))
        size_is_nan = b.apply("bitwise_and", b.apply("isnan", x), b.apply("less", 0, b.apply("absolute", y)))
        y = b.apply("where", b.apply("bitwise_or", angle_is_nan, size_is_nan), np.inf, y)
    is_lost = b.apply("invert", b.apply("isfinite", y))  # the direction is, and only an infinite `x` still matters
    vanishes, explodes = (b.apply("bitwise_and", is_lost, b.apply("equal", x, end)) for end in (-np.inf, np.inf))
    x = b.apply("where", b.apply("bitwise_and", is_lost, b.apply("isfinite", x)), 0, x)
    y = b.apply("where", vanishes, b.apply("copysign", 0, y), y)

    # Where the magnitude overflows, either part may still be finite, so some of it is multiplied in last.
    most = math.floor(math.log(np.finfo(x.dtype).max))
    is_huge = b.apply("less", most, x)
    magnitude = b.apply("exp", b.apply("subtract", x, _either(b, is_huge, most, 0, x)))
    rest = _either(b, is_huge, math.exp(most), 1, x)
    real = b.apply("multiply", magnitude, b.apply("where", explodes, 1, b.apply("cos", y)))
    imaginary = b.apply("multiply", b.apply("where", b.apply("equal", y, 0), 1, magnitude), b.apply("sin", y))
    return b.apply("multiply", real, rest), b.apply("multiply", imaginary, rest)


def _rescaled(b: GraphBuilder, z: Parts, undo: Callable[[float], float]) -> tuple[Parts, Node]:
    """The sizes of the parts, moved away from overflow and from subnormals, and `undo` of the factor that did so."""
    sizes, limits = _partwise("absolute", b, z), np.finfo(z[0].dtype)
    largest, up, down = b.apply("fmax", *sizes), 4.0**limits.nmant, 1 / 16
    is_tiny, is_huge = (
        b.apply("less", largest, float(limits.tiny) * 16),
        b.apply("less", float(limits.max) / 16, largest),
    )

    def choose(of: Callable[[float], float]) -> Node:
        return b.apply("where", is_tiny, of(up), _either(b, is_huge, of(down), of(1), largest))

    return tuple(b.apply("multiply", size, choose(float)) for size in sizes), choose(undo)


@_lowers(np.sqrt)
def sqrt(b: GraphBuilder, z: Parts) -> Parts:
    x, y = z
    sizes, factor = _rescaled(b, z, lambda scale: scale**-0.5)
    mean = b.apply("multiply", b.apply("add", sizes[0], b.apply("hypot", *sizes)), 0.5)
    is_infinite = b.apply("isinf", y)
    large = b.apply("where", is_infinite, np.inf, b.apply("multiply", b.apply("sqrt", mean), factor))
    is_plain = b.apply("bitwise_or", is_infinite, b.apply("equal", large, 0))
    small = b.apply("divide", b.apply("absolute", y), b.apply("where", is_plain, 1, b.apply("add", large, large)))
    real, imaginary = oriented(b, b.apply("less", x, 0), (small, large))
    return real, b.apply("copysign", imaginary, y)


@_lowers(np.log)
def _log(b: GraphBuilder, z: Parts) -> Parts:
    sizes, offset = _rescaled(b, z, lambda scale: -math.log(scale))
    radius = b.apply("hypot", *sizes)
    # Near the unit circle the radius has lost the digits that matter, so its square less one is formed directly.
    is_near = b.apply("bitwise_and", b.apply("less", 0.6, radius), b.apply("less", radius, 2.8))
    large, small = (b.apply("where", is_near, b.apply(op, *sizes), 1) for op in ("maximum", "minimum"))
    product = b.apply("multiply", b.apply("subtract", large, 1), b.apply("add", large, 1))
    near = b.apply("multiply", b.apply("log1p", b.apply("add", product, b.apply("multiply", small, small))), 0.5)
    far = b.apply("add", b.apply("log", radius), offset)
    return b.apply("where", is_near, near, far), b.apply("arctan2", z[1], z[0])


@operation("Complex numbers", np.angle)
def angle(t: Trace, z: Array, deg: bool = False) -> Value:
    operands = (t.apply(np.imag, z), t.apply(np.real, z)) if z.dtype.kind == "c" else (0, z)
    radians = t.apply(np.arctan2, *operands)
    return radians * (180 / np.pi) if deg else radians


@operation("Complex numbers", "conj", "conjugate")
def conjugate(t: Trace, a: Array) -> Value:
    """Unlike the ufunc, the method gives a real array back as it is."""
    return t.apply(np.conjugate, a) if a.dtype.kind == "c" else a
