"""Python's operators, plain and in place, as spellings of ufuncs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_operators import updated_selection
from fuser_magic.frontend.ops.operands import common_dtype, promotion_key, warn_as
from fuser_magic.frontend.ops.powers import power_operator
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.table import PURE, TABLE, Operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Selection, Symbolic, Value, kind_of, leaves

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
UFUNCS: dict[Any, np.ufunc] = {
    **{getattr(operator, f"__{name}__"): ufunc for name, ufunc in _BINARY.items()},
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
    divmod: np.divmod,
}
IN_PLACE: dict[Any, np.ufunc] = {getattr(operator, f"__i{name}__"): ufunc for name, ufunc in _BINARY.items()}
_WARN_ON_SCALARS = np.add, np.subtract, np.multiply, np.negative, np.absolute
_SCALAR_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.divmod, np.power


def _operate(ufunc: np.ufunc, t: Trace, *operands: Value) -> Value:
    if ufunc is np.add and type(operands[0]) is type(operands[1]) and isinstance(operands[0], tuple | list):
        return operands[0] + operands[1]
    on_scalars = not any(isinstance(value, Symbolic) and not getattr(value, "is_scalar", False) for value in operands)
    if on_scalars and (not all(map(_is_number, operands)) or kind_of(operands[0]) is complex):
        kinds = " and ".join(dict.fromkeys(kind_of(value).__name__ for value in operands))
        raise GraphBreak(f"the operands are {kinds}, and only plain arrays and numbers fuse")
    if on_scalars and ufunc in _SCALAR_ARITHMETIC and _needs_no_ufunc(t, operands):
        warn_as(t, ufunc, f"scalar {ufunc.__name__}")
    result = power_operator(t, *operands) if ufunc is np.power else t.apply(ufunc, *operands)
    if on_scalars and ufunc in _WARN_ON_SCALARS and result.dtype.kind in "iu":
        raise GraphBreak("NumPy checks arithmetic on integer scalars for overflow")
    return result


def _needs_no_ufunc(t: Trace, scalars: tuple[Value, ...]) -> bool:
    """NumPy's scalars do their own arithmetic where one of them already has the common dtype."""
    common, keys = common_dtype(t, scalars), (promotion_key(t, scalar) for scalar in scalars)
    return common.kind != "b" and any(isinstance(key, np.dtype) and key == common for key in keys)


def _is_number(value: Value) -> bool:
    return isinstance(value, Array) or kind_of(value) in NUMBERS


def _update(ufunc: np.ufunc, t: Trace, target: Value, operand: Value) -> Value:
    if isinstance(target, Selection):
        result = updated_selection(t, ufunc, target, operand, partial(_operate, ufunc, t))
        if result.values.shape != target.values.shape or not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise GraphBreak("the result does not fit the target")
        t.write(target.values, result.astype(target.dtype, copy=False).values.parts)
        return target
    if isinstance(target, Array) and not target.is_scalar:
        update: Callable[..., Value] = partial(power_operator, t) if ufunc is np.power else partial(t.apply, ufunc)
        return update(target, operand, out=target)
    if isinstance(target, list) or not any(isinstance(leaf, Symbolic) for leaf in leaves((target, operand))):
        raise GraphBreak(f"it updates a {kind_of(target).__name__} in place")
    return _operate(ufunc, t, target, operand)


for _rule, _spellings in (_operate, UFUNCS), (_update, IN_PLACE):
    TABLE.update({spelling: Operation("", partial(_rule, ufunc)) for spelling, ufunc in _spellings.items()})
    PURE.update(_spellings)
