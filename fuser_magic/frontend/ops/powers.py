"""`np.power` and `**`. Common exponents are strength-reduced to products, a reciprocal or a square root."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_numbers import formulas, probes
from fuser_magic.frontend.ops.complex_numbers.formulas import PLAIN_PRODUCT, integer_power
from fuser_magic.frontend.ops.operands import as_dtype, common_dtype, copy_of, warn_as
from fuser_magic.frontend.ops.ufuncs import COMPLEX_LOWERINGS, ComplexLowering, Lowering, Probed, Ufunc
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import INTEGERS
from fuser_magic.frontend.trace.scalars import dtype_of
from fuser_magic.frontend.trace.table import PURE, operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Symbolic, Value, kind_of
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import FLOAT64, DType, Node

_MOST_FLOAT_FACTORS = 4  # more factors would accumulate too much rounding error
_MOST_INTEGER_FACTORS = 64
_MOST_COMPLEX_FACTORS = 16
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
            if isinstance(exponent, Array) and not exponent.ndim and base.dtype != expected and _has_old_shortcuts():
                raise GraphBreak("NumPy looks at the exponent's value to choose the dtype")
        elif base.dtype.kind not in "fc" or base.dtype != expected:
            with expecting_errors():
                if (np.zeros(0, base.dtype) ** t.guards.known(exponent)).dtype != expected:
                    raise GraphBreak("NumPy takes a shortcut here that changes the dtype")
            is_promoted_square = base.dtype != expected and t.guards.known(exponent) == 2
            if isinstance(base, Array) and is_promoted_square and _has_old_shortcuts():
                base = copy_of(t, base, expected, "A", scalar=base.is_scalar)  # the shortcut squares such a copy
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


def _power(t: Trace, spelling: Any, base: Value, exponent: Value, **options: Value) -> Value:
    if isinstance(base, Array) and base.is_scalar:
        spelling = _scalar_power if spelling is operator.pow else spelling
    if isinstance(exponent, Symbolic | tuple | list) or isinstance(base, tuple | list):
        may_be_root = isinstance(exponent, Array | tuple | list) and _may_use_sqrt(spelling, t.array(exponent))
        return Ufunc(np.power, _root_or_power if may_be_root else None)(t, base, exponent, **options)
    dtype = common_dtype(t, [base, exponent]) if options.get("dtype") is None else as_dtype(options["dtype"])
    if dtype.kind == "c":
        lowering = _complex_lowering(spelling, dtype, t.guards.known(exponent))
        return Ufunc(np.power, complex_lowering=lowering)(t, base, exponent, **options)
    return Ufunc(np.power, _real_lowering(t, spelling, dtype, exponent))(t, base, exponent, **options)


def _may_use_sqrt(spelling: Any, exponent: Array) -> bool:
    """Whether NumPy would call `sqrt` if the exponent's only element were 0.5."""
    if exponent.size != 1 or exponent.dtype.kind != "f":
        return False
    return _uses_sqrt(spelling, FLOAT64, np.float64(0.5) if exponent.is_scalar else np.full(exponent.shape, 0.5))


def _root_or_power(b: GraphBuilder, x: Node, y: Node) -> Node:
    """Each side gets a base of 1 where it is not selected, so that it gives no warning there."""
    is_half = b.apply("equal", y, 0.5)
    root, general = b.apply("sqrt", b.apply("where", is_half, x, 1)), b.apply("where", is_half, 1, x)
    return b.apply("where", is_half, root, b.apply("power", general, y))


def _scalar_power(bases: Any, exponent: Any) -> Any:
    return bases[0] ** exponent


def _real_lowering(t: Trace, spelling: Any, dtype: DType, exponent: Value) -> Lowering | None:
    dtype_of(exponent)  # refuses an exponent that is not a number
    number, is_float = _usual_value(t, exponent), dtype.kind == "f"
    if number in range((_MOST_FLOAT_FACTORS if is_float else _MOST_INTEGER_FACTORS) + 1):
        return lambda b, x, _: _multiplied(b, x, int(number.real))
    if is_float and number == -1:
        return lambda b, x, _: b.apply("divide", 1, x)
    if is_float and number == 0.5 and _uses_sqrt(spelling, dtype, kind_of(exponent)(0.5)):
        return lambda b, x, _: b.apply("sqrt", x)
    if not is_float and kind_of(exponent) in INTEGERS and t.guards.truth(t.guards.call(operator.ge, exponent, 0)):
        return lambda b, x, y: b.apply("power", x, y)  # only a negative exponent can fail
    return None


def _complex_lowering(spelling: Any, dtype: DType, number: Any) -> ComplexLowering | Probed:
    if number in range(_MOST_COMPLEX_FACTORS + 1):
        count = int(number.real)
        is_short = count <= 2 and np.isrealobj(number) if _has_old_shortcuts() else type(number) is int and count == 2
        if not count or (spelling is operator.pow and is_short):
            return COMPLEX_LOWERINGS[np.square] if count == 2 else partial(integer_power, PLAIN_PRODUCT, count)
        multiply = probes.required(probes.product_in_powers(dtype))
        return lambda b, z, _: formulas.unsigned_at_zero(b, z, integer_power(multiply, count, b, z))
    if spelling is operator.pow and (type(number), number) == (int, -1):
        return COMPLEX_LOWERINGS[np.reciprocal]
    if spelling is operator.pow and (type(number), number) == (float, 0.5):
        return lambda b, z, _: formulas.sqrt(b, z)
    raise GraphBreak(f"powers of {dtype} fuse for whole exponents up to {_MOST_COMPLEX_FACTORS}, `** -1` and `** 0.5`")


def _multiplied(b: GraphBuilder, x: Node, count: int) -> Node:
    if count < 2:
        return b.apply("copy", x) if count else b.constant(1, x.dtype)
    half = x if count < 4 else _multiplied(b, x, count // 2)
    square = b.apply("multiply", half, half)
    return b.apply("multiply", square, x) if count % 2 else square


def _uses_sqrt(spelling: Any, dtype: DType, half: Any) -> bool:
    """Probes whether NumPy computes this power by `sqrt`, which keeps the sign of zero where `pow` does not."""
    return bool(np.signbit(spelling(np.full(2, -0.0, dtype), half)).all())


def _has_old_shortcuts() -> bool:
    """Whether this NumPy has the older shortcuts, which look at the value of any scalar exponent."""
    return bool((np.zeros(0, np.float32) ** np.float64(2)).dtype == np.float32)
