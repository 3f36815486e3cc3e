"""`power`, whose common exponents are worth treating apart."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.table import PURE, operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Host, Stop, Symbolic, Value, current, foreseeing
from fuser_magic.capture.operations.ufuncs import COMPLEX_LOWERINGS, Lowering, Ufunc, common_dtype
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import Node

_MOST_FLOAT_FACTORS = 4  # more would round too often
_MOST_INTEGER_FACTORS = 64

PURE.add(np.power)


@operation("Powers and logarithms", np.power)
def power(
    t: Trace, base: Value, exponent: Value, out: Value = None, *, where: Value = True, dtype: Any = None
) -> Value:
    return _power(t, np.power, base, exponent, out=out, where=where, dtype=dtype)


def power_operator(t: Trace, base: Value, exponent: Value, out: Value = None) -> Value:
    """`**` has shortcuts of its own, which differ among NumPy's versions and may change the dtype."""
    if isinstance(base, Symbolic) and not isinstance(exponent, Symbolic | tuple | list):
        expected = common_dtype(t, [base, exponent])
        if base.dtype.kind != "f" or base.dtype != expected:
            with foreseeing():
                if (np.zeros(0, base.dtype) ** t.host.known(exponent)).dtype != expected:
                    raise Stop("NumPy takes a shortcut here that changes the dtype")
    return _power(t, operator.pow, base, exponent, out=out)


def _power(t: Trace, spelling: Any, base: Value, exponent: Value, **options: Value) -> Value:
    if isinstance(exponent, Symbolic | tuple | list) or isinstance(base, tuple | list):
        return Ufunc(np.power)(t, base, exponent, **options)
    kind = np.dtype(options.get("dtype") or common_dtype(t, [base, exponent])).kind
    if isinstance(exponent, Host):  # a variable stays an argument, unless it has one of the usual values
        usual = (number for number in (2, 0.5, -1) if t.host.truth(t.host.call(operator.eq, exponent, number)))
        number = next(usual, None)
    else:
        number = current(exponent)
    if (
        kind == "c"
        and isinstance(base, Symbolic)
        and base.dtype.kind == "c"
        and number == 2
        and np.square in COMPLEX_LOWERINGS
    ):
        return t.apply(np.square, base.astype(common_dtype(t, [base, exponent]), copy=False), **options)
    lowering: Lowering | None = None
    if number in range((_MOST_FLOAT_FACTORS if kind == "f" else _MOST_INTEGER_FACTORS) + 1):
        lowering = functools.partial(_multiplied, int(number.real))
    elif kind == "f" and number == -1:
        lowering = lambda b, x, _: b.apply("divide", 1, x)  # noqa: E731
    elif kind == "f" and number == 0.5 and not getattr(base, "is_scalar", False) and _takes_the_root(spelling):
        lowering = lambda b, x, _: b.apply("sqrt", x)  # noqa: E731
    return Ufunc(np.power, lowering)(t, base, exponent, **options)


def _multiplied(count: int, b: GraphBuilder, x: Node, exponent: Node) -> Node:
    if count < 2:
        return b.apply("copy", x) if count else b.constant(1, x.dtype)
    half = x if count < 4 else _multiplied(count // 2, b, x, exponent)
    square = b.apply("multiply", half, half)
    return b.apply("multiply", square, x) if count % 2 else square


@functools.cache
def _takes_the_root(spelling: Any) -> bool:
    """`sqrt` keeps the sign of zero, and `pow` does not."""
    return bool(np.signbit(spelling(np.full(2, -0.0), 0.5)).all())
