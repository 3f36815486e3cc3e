"""Python's operators, as spellings of ufuncs, and the builtins that take sequences or inspect arrays."""

from __future__ import annotations

import cmath
import math
import operator
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_numbers.rules import updated_selection
from fuser_magic.frontend.ops.operands import common_dtype, promotion_key, warn_as
from fuser_magic.frontend.ops.powers import power_operator
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS, Opaque, is_immutable, shows_its_class
from fuser_magic.frontend.trace.table import PURE, TABLE, Operation, operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Iteration, Selection, Symbolic, Value, kind_of, leaves
from fuser_magic.program.ir import Call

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
        if ufunc is np.power:
            return power_operator(t, target, operand, target)
        return t.apply(ufunc, target, operand, out=target)
    if isinstance(target, list) or not any(isinstance(leaf, Symbolic) for leaf in leaves((target, operand))):
        raise GraphBreak(f"it updates a {kind_of(target).__name__} in place")
    return _operate(ufunc, t, target, operand)


for _rule, _spellings in (_operate, UFUNCS), (_update, IN_PLACE):
    TABLE.update({spelling: Operation("", partial(_rule, ufunc)) for spelling, ufunc in _spellings.items()})
    PURE.update(_spellings)
PURE.update(NUMBERS, (min, max, round, pow, range, len, isinstance, operator.not_, operator.index, np.dtype))
for _module in math, cmath:
    PURE.update(function for name, function in vars(_module).items() if name[0] != "_" and callable(function))


@operation("", len)
def length(t: Trace, sequence: Value, /) -> Value:
    if isinstance(sequence, Array) and sequence.ndim:
        return t.guards.fixed(sequence.shape[0])
    if not isinstance(sequence, tuple | list):
        raise GraphBreak("it takes the length of something that is not an array, a tuple or a list")
    return len(sequence)


@operation("", isinstance)
def is_instance(t: Trace, value: Value, kinds: Any, /) -> bool:
    if not all(type(kind) is type for kind in (kinds if isinstance(kinds, tuple) else [kinds])):
        raise GraphBreak("the class decides for itself what its instances are")
    if isinstance(value, Array) and not value.as_python:
        return issubclass(value.dtype.type if value.is_scalar else np.ndarray, kinds)
    if not isinstance(value, Guarded | tuple | list):
        raise GraphBreak("it asks for the type of a value that is not made yet")
    kind = Call(type, (value,)) if isinstance(value, Guarded) and not is_immutable(value.kind) else kind_of(value)
    if kind_of(value) is Opaque or not t.guards.ask(shows_its_class, kind):
        raise GraphBreak("the object decides for itself what its class is")
    return bool(t.guards.ask(issubclass, kind, kinds))


@operation("Reductions", sum)
def total(t: Trace, terms: Value, /, start: Value = 0) -> Value:
    if isinstance(start, tuple | list):
        raise GraphBreak("it concatenates sequences")
    terms = t.lift(tuple(t.items(terms)))
    count = next((place for place, term in enumerate(terms) if kind_of(term) not in NUMBERS), len(terms))
    if count and kind_of(start) in NUMBERS:  # Python's own sum of floats may be a compensated one
        start, terms = t.guards.call(sum, terms[:count], start), terms[count:]
    for term in terms:
        start = t.apply(operator.add, start, term)
    return start


@operation("", zip)
def zipped(t: Trace, *sequences: Value) -> Value:
    return Iteration(list(zip(*map(t.items, sequences))), t.step)


@operation("", enumerate)
def enumerated(t: Trace, sequence: Value, start: int = 0) -> Value:
    with expecting_errors():
        start = operator.index(start)
    return Iteration(list(enumerate(t.items(sequence), start)), t.step)


@operation("", tuple)
def as_tuple(t: Trace, sequence: Value = (), /) -> Value:
    return sequence if kind_of(sequence) is tuple else tuple(t.items(sequence))


@operation("", list)
def as_list(t: Trace, sequence: Value = (), /) -> Value:
    return t.items(sequence)


@operation("", slice)
def as_slice(t: Trace, first: Value, /, *rest: Value) -> Value:
    if len(rest) > 2 or any(isinstance(part, Symbolic) for part in (first, *rest)):
        raise GraphBreak("a bound of the slice is computed from an array")
    return slice(first, *rest)
