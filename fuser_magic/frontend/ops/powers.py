"""`power`, whose common exponents are worth treating apart."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_powers import complex_lowering, peeks_at_scalars
from fuser_magic.frontend.ops.operands import as_dtype, common_dtype, copy_of, warn_as
from fuser_magic.frontend.ops.ufuncs import Lowering, Ufunc
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import INTEGERS
from fuser_magic.frontend.trace.scalars import dtype_of
from fuser_magic.frontend.trace.table import PURE, operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Symbolic, Value, kind_of
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import FLOAT64, DType, Node

_MOST_FLOAT_FACTORS = 4  # more would round too often
_MOST_INTEGER_FACTORS = 64
_USUAL_EXPONENTS = 2, 0.5, -1

PURE.add(np.power)


@operation("Powers and logarithms", np.power)
def power(
    t: Trace, base: Value, exponent: Value, out: Value = None, *, where: Value = True, dtype: Any = None
) -> Value:
    return _power(t, np.power, base, exponent, out=out, where=where, dtype=dtype)


def power_operator(t: Trace, base: Value, exponent: Value, out: Value = None) -> Value:
    """`**` has shortcuts of its own, which differ among NumPy's versions and may change the dtype."""
    if isinstance(base, Symbolic) and not isinstance(exponent, tuple | list):
        expected = common_dtype(t, [base, exponent])
        if isinstance(exponent, Symbolic):
            if _has_no_axes(exponent) and base.dtype != expected and peeks_at_scalars():
                raise GraphBreak("NumPy looks at the exponent's value to choose the dtype")
        elif base.dtype.kind not in "fc" or base.dtype != expected:
            with expecting_errors():
                if (np.zeros(0, base.dtype) ** t.guards.known(exponent)).dtype != expected:
                    raise GraphBreak("NumPy takes a shortcut here that changes the dtype")
            if (
                isinstance(base, Array)
                and base.dtype != expected
                and t.guards.known(exponent) == 2
                and peeks_at_scalars()
            ):
                base = copy_of(t, base, expected, "A", scalar=base.is_scalar)  # which is how it is laid out then
        is_array = not getattr(base, "is_scalar", False)
        if is_array and base.dtype.kind in "fc" and not isinstance(exponent, Symbolic):
            dtype_of(exponent)
            if (number := _usual_value(t, exponent)) in _USUAL_EXPONENTS:
                warn_as(t, np.power, _name_in_warnings(base.dtype, kind_of(exponent)(number)))
    return _power(t, operator.pow, base, exponent, out=out)


def _usual_value(t: Trace, exponent: Value) -> Any:
    """A constant's value. A variable stays an argument, and gives None, unless it has one of the usual values."""
    if not isinstance(exponent, Guarded):
        return exponent
    return next((n for n in _USUAL_EXPONENTS if t.guards.truth(t.guards.call(operator.eq, exponent, n))), None)


def _name_in_warnings(dtype: DType, exponent: Any) -> str:
    """The ufunc that `**` calls, such as `sqrt`. Each of the usual exponents faults on one of these bases."""
    try:
        with np.errstate(all="raise", under="ignore"):
            np.array([-1, 0, np.finfo(dtype).max], dtype) ** exponent
    except FloatingPointError as error:
        return str(error).rpartition(" in ")[2]
    return ""


def _has_no_axes(value: Value) -> bool:
    return isinstance(value, Array) and not value.ndim


def _power(t: Trace, spelling: Any, base: Value, exponent: Value, **options: Value) -> Value:
    if isinstance(base, Array) and base.is_scalar:
        spelling = _scalar_power if spelling is operator.pow else spelling
    if isinstance(exponent, Symbolic | tuple | list) or isinstance(base, tuple | list):
        may_be_root = isinstance(exponent, Array | tuple | list) and _may_take_the_root(spelling, t.array(exponent))
        return Ufunc(np.power, _root_or_power if may_be_root else None)(t, base, exponent, **options)
    dtype = common_dtype(t, [base, exponent]) if options.get("dtype") is None else as_dtype(options["dtype"])
    if dtype.kind == "c":
        lowering = complex_lowering(spelling, dtype, t.guards.known(exponent))
        return Ufunc(np.power, complex_lowering=lowering)(t, base, exponent, **options)
    return Ufunc(np.power, _real_lowering(t, spelling, dtype, exponent))(t, base, exponent, **options)


def _may_take_the_root(spelling: Any, exponent: Array) -> bool:
    """Whether NumPy would, if the exponent's one element turned out to be a half."""
    if exponent.size != 1 or exponent.dtype.kind != "f":
        return False
    return _takes_the_root(spelling, FLOAT64, np.float64(0.5) if exponent.is_scalar else np.full(exponent.shape, 0.5))


def _root_or_power(b: GraphBuilder, x: Node, y: Node) -> Node:
    """Each side gets a harmless base where it is not taken, and so gives no warning."""
    is_half = b.apply("equal", y, 0.5)
    root, general = b.apply("sqrt", b.apply("where", is_half, x, 1)), b.apply("where", is_half, 1, x)
    return b.apply("where", is_half, root, b.apply("power", general, y))


def _scalar_power(bases: Any, exponent: Any) -> Any:
    return bases[0] ** exponent


def _real_lowering(t: Trace, spelling: Any, dtype: DType, exponent: Value) -> Lowering | None:
    dtype_of(exponent)
    number, is_float = _usual_value(t, exponent), dtype.kind == "f"
    if number in range((_MOST_FLOAT_FACTORS if is_float else _MOST_INTEGER_FACTORS) + 1):
        return lambda b, x, _: _multiplied(b, x, int(number.real))
    if is_float and number == -1:
        return lambda b, x, _: b.apply("divide", 1, x)
    if is_float and number == 0.5 and _takes_the_root(spelling, dtype, kind_of(exponent)(0.5)):
        return lambda b, x, _: b.apply("sqrt", x)
    if not is_float and kind_of(exponent) in INTEGERS and t.guards.truth(t.guards.call(operator.ge, exponent, 0)):
        return lambda b, x, y: b.apply("power", x, y)  # which can then not fail
    return None


def _multiplied(b: GraphBuilder, x: Node, count: int) -> Node:
    if count < 2:
        return b.apply("copy", x) if count else b.constant(1, x.dtype)
    half = x if count < 4 else _multiplied(b, x, count // 2)
    square = b.apply("multiply", half, half)
    return b.apply("multiply", square, x) if count % 2 else square


def _takes_the_root(spelling: Any, dtype: DType, half: Any) -> bool:
    """`sqrt` keeps the sign of zero, and `pow` does not."""
    return bool(np.signbit(spelling(np.full(2, -0.0, dtype), half)).all())
