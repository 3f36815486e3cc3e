"""Powers and roots."""

from __future__ import annotations

import math

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.backends.cpu.math.arithmetic import (
    bits_of,
    clamp,
    decompose,
    exact_product,
    is_single,
    magnitude,
    muladd,
    polynomial,
    power_of_two,
    rounded_product,
    sign_bit,
    sqrt,
    with_sign_of,
)
from fuser_magic.backends.cpu.math.coefficients import CBRT
from fuser_magic.backends.cpu.math.exp_log import extended_log, precise_exp


def power(x: Register, y: Register) -> Register:
    if x.dtype.kind != "f":
        return _integer_power(x, y)
    # Larger exponents are even integers too, and saturate every base but 1.
    y = clamp(y, 2.0**70)
    result = _positive_power(magnitude(x), y)
    whole = _is_integer(y)
    odd = whole & ~_is_integer(y * 0.5)
    result = odd.select((bits_of(result) | sign_bit(x)).view(x.dtype), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (x.equals(1) | y.equals(0)).select(1, result)


def cbrt(x: Register) -> Register:
    k, m = decompose(magnitude(x))
    third = rounded_product(k, 1 / 3)
    cube = m * power_of_two(muladd(third, -3, k))
    root = polynomial(cube, CBRT)
    for _ in range(1 if is_single(x) else 2):  # Halley's method triples the correct digits
        shortfall = muladd(-(root * root), root, cube)
        root = muladd(root, shortfall / muladd(shortfall, -2, 3 * cube), root)
    return (magnitude(k) < math.inf).select(with_sign_of(root * power_of_two(third), x), x)


def hypot(x: Register, y: Register) -> Register:
    x, y = magnitude(x), magnitude(y)
    # Extreme operands are scaled so that their squares neither overflow nor underflow.
    limit, factor = (2.0**50, 2.0**90) if is_single(x) else (2.0**400, 2.0**700)
    huge, tiny = x + y > limit, x + y < 1 / limit
    inward = huge.select(1 / factor, tiny.select(factor, x.like(1)))
    outward = huge.select(factor, tiny.select(1 / factor, x.like(1)))
    a, b = x * inward, y * inward
    return (x.equals(math.inf) | y.equals(math.inf)).select(math.inf, sqrt(muladd(a, a, b * b)) * outward)


def _is_integer(x: Register) -> Register:
    return x.intrinsic("trunc").equals(x)


def _positive_power(x: Register, y: Register) -> Register:
    """exp turns its argument's absolute error into a relative one, so the argument needs ten more bits."""
    logarithm, remainder = extended_log(x)
    product, error = exact_product(y, logarithm)
    return precise_exp(product, muladd(y, remainder, error))


def _integer_power(x: Register, y: Register) -> Register:
    """Square and multiply. The exponent is read as unsigned, so that a negative one runs out of bits too."""
    function = x.function
    result, square, exponent = function.variable(x.like(1)), function.variable(x), function.variable(bits_of(y))
    with function.loop_while(lambda: exponent.get().differs(0).any(), "power"):
        result.set(result.get() * (exponent.get() & 1).differs(0).select(square.get(), 1))
        square.set(square.get() * square.get())
        exponent.set(exponent.get() >> 1)
    return result.get()
