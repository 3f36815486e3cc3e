"""NumPy's `datetime64` and `timedelta64`. Kernels see their ticks as int64, in which the least value is NaT.

NumPy's versions differ on overflow, so a kernel that comes near one hands the work back.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from fuser_magic.frontend.interop.labels import provided
from fuser_magic.frontend.interop.wrapper import ASTYPE, INDICES, Wrapper, is_shape_query, member_name, shape_query
from fuser_magic.frontend.ops.operands import as_axis, quietly
from fuser_magic.frontend.ops.operators import UFUNCS
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import INTEGERS, NUMBERS
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.meta_arrays import element_strides, make_meta
from fuser_magic.frontend.trace.scalars import dtype_of
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Existing, Guarded, Symbolic, Value, kind_of, leaves
from fuser_magic.graph.nodes import FLOAT64, INT64, DType
from fuser_magic.program.ir import Call
from fuser_magic.runtime.own_warnings import warnings_held

_NAT, _MODERATE = np.int64(-(1 << 63)), 1 << 62
_SECONDS = {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1} | {
    unit: Fraction(1, 1000**power) for power, unit in enumerate(("ms", "us", "ns", "ps", "fs", "as"), 1)
}
_PLAIN_DATE = re.compile(r"NaT|\d[\d-]*([T ][\d:.]+)?")  # neither the present, nor a time zone, of which NumPy warns


class Dates(Wrapper):
    """An array of dates or of durations, or one of them."""

    kind, rank = np.ndarray, 0
    part_of: tuple[Dates, Any] | None = None  # the computed array and the key, if this is a view of one

    def __init__(self, trace: Trace, guarded: Guarded | None = None) -> None:
        super().__init__(trace, guarded)
        if guarded:
            self.dtype = trace.guards.ask(getattr, guarded, "dtype")

    @property
    def noun(self) -> str:
        return f"an array of {self.dtype}"

    @property
    def is_number(self) -> bool:
        """Whether it is a scalar that Python has before the kernels run."""
        return self.guarded is not None and self.guarded.kind is not np.ndarray

    @cached_property
    def ticks(self) -> Array:
        if not self.dtype.isnative:
            raise GraphBreak(f"arrays of dtype {self.dtype} do not fuse")
        self.trace.guards.labels[view := self.trace.guards.load(np.ndarray.view, self.guarded, INT64)] = self.label
        return self.trace.adopt(view)

    def take_name(self, name: str, is_inner: bool) -> None:
        super().take_name(name, is_inner)
        if not self.guarded:
            self.trace.name(self.ticks, name, is_inner=is_inner)

    def rebuild(self, real: Realise) -> Value:
        if self.part_of:
            return Call(operator.getitem, (real(self.part_of[0]), self.part_of[1]))
        ticks = self.ticks
        meta = make_meta(ticks.shape, self.dtype, element_strides(ticks.meta))
        return real(Array(self.trace, meta, ticks.memory, is_scalar=ticks.is_scalar, label=ticks.label))

    def operate(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        t, name = self.trace, member_name(function) or getattr(function, "__name__", "")
        ufunc = UFUNCS.get(function, function)
        if all(value.is_number if isinstance(value, Dates) else kind_of(value) in NUMBERS for value in args):
            if kwargs or ufunc not in _RULES:
                self.refuse(function)
            _probe(function, args)
            return t.guards.call(function, *(value.guarded if isinstance(value, Dates) else value for value in args))
        if ufunc in _RULES and not kwargs and len(args) == ufunc.nin:
            return self._elementwise(function, ufunc, args)
        if function is np.where and len(args) == 3 and isinstance(args[0], Array) and not kwargs:
            dtype = _probe(function, args)
            return _of(t, t.perform(function, args[0], *(_in(t, dtype, value) for value in args[1:])), dtype)
        if not args or args[0] is not self or self.is_number:
            self.refuse(function)
        if is_shape_query(function):
            return self.dtype if name == "dtype" else shape_query(t, function, self.ticks)
        if function is operator.getitem:
            return self._indexed(args[1])
        if function == ASTYPE and len(args) == 2 and not kwargs:
            return self._cast(t.guards.known(args[1]))
        if function in (np.min, np.max, np.diff) or member_name(function) in ("min", "max"):
            return self._along_axis(name, *args[1:], **kwargs)
        self.refuse(function)

    def _elementwise(self, function: Any, ufunc: np.ufunc, args: Sequence[Value]) -> Value:
        t, dtype = self.trace, _probe(function, args)
        with expecting_errors():
            *loop, _ = ufunc.resolve_dtypes((*map(_dtype_of, args), None))
        rule = _RULES[ufunc].get("".join(each.kind for each in loop)) or self.refuse(function)
        ticks = rule(t, *(_in(t, own, value) for own, value in zip(loop, args)))
        return _of(t, ticks, dtype) if dtype.kind in "mM" else ticks

    def _indexed(self, key: Value) -> Value:
        t = self.trace
        has_sequence = any(isinstance(part, tuple | list) for part in (key if isinstance(key, tuple) else [key]))
        if has_sequence or any(kind_of(leaf) not in INDICES for leaf in leaves(key)):
            raise GraphBreak("dates fuse with integers and slices as their indices")
        if not self.guarded:
            part = _of(t, t.perform(operator.getitem, self.ticks, key := t.guards.known(key)), self.dtype)
            part.part_of = (self, key) if part.ticks.parent is not None or part.ticks is self.ticks else None
            return part
        if (found := self.ask(operator.getitem, key)).is_number:
            assert isinstance(self.ticks.memory, Existing)
            t.accesses.peek(self.ticks.memory, self.ticks.meta)
        return found

    def _cast(self, wanted: Any) -> Value:
        t, dtype = self.trace, _probe(lambda sample: sample.astype(wanted), [self])
        if dtype in (INT64, FLOAT64):
            return t.perform(ASTYPE, self.ticks, dtype)
        if dtype.kind != self.dtype.kind or not dtype.isnative:
            raise GraphBreak(f"the cast from {self.dtype} to {dtype} does not fuse")
        return _of(t, t.perform(ASTYPE, _in(t, dtype, self), INT64), dtype)

    def _along_axis(self, name: str, *args: Value, **kwargs: Value) -> Value:
        t, ticks = self.trace, self.ticks
        if kwargs.keys() - {"axis"} or len(args) + len(kwargs) > 1 or (args and name == "diff"):
            raise GraphBreak(f"`{name}` fuses for dates with no option but `axis`")
        if name == "diff":
            before = (slice(None),) * as_axis(t.guards.known(kwargs.get("axis", -1)), ticks.ndim)
            return t.perform(np.subtract, *(self._indexed((*before, part)) for part in (slice(1, None), slice(-1))))
        least = t.perform(np.min, ticks, *args, **kwargs)
        if name != "min":
            has_nat = t.perform(np.equal, least, _NAT)
            least = t.perform(np.minimum, t.perform(np.max, ticks, *args, **kwargs), _where(t, has_nat, _NAT, ~_NAT))
        return _of(t, least, self.dtype)


def _of(t: Trace, ticks: Array, dtype: DType) -> Dates:
    if dtype.kind not in "mM":
        raise GraphBreak(f"NumPy makes an array of {dtype} of these dates")
    dates = Dates(t)
    dates.ticks, dates.dtype = ticks, dtype
    return dates


def _dtype_of(value: Value) -> DType:
    return value.dtype if isinstance(value, Dates | Array) else dtype_of(value)


def _probe(function: Callable[..., Any], args: Sequence[Value]) -> DType:
    """The dtype that NumPy gives. It is a graph break if NumPy raises or warns for such operands."""
    samples = [np.ones(1, INT64).astype(_dtype_of(value)) for value in args]
    with expecting_errors(), warnings_held() as caught:
        dtype: DType = function(*samples).dtype
    if caught:
        raise GraphBreak("NumPy warns of this operation")
    return dtype


def _in(t: Trace, dtype: DType, value: Value) -> Value:
    """An operand as the numbers that NumPy's loop for `dtype` sees."""
    plain = FLOAT64 if dtype.kind == "f" else INT64
    if not isinstance(value, Symbolic):
        return t.guards.call(plain.type, value)
    if not isinstance(value, Dates):
        return t.perform(ASTYPE, value, plain, copy=False)
    if value.is_number:
        return t.guards.call(_ticks_of, value.guarded, dtype)
    if value.dtype == dtype:
        return value.ticks
    (unit, count), (new_unit, new_count) = np.datetime_data(value.dtype), np.datetime_data(dtype)
    if unit in _SECONDS and new_unit in _SECONDS:
        ratio = Fraction(_SECONDS[unit] * count, _SECONDS[new_unit] * new_count)
        if 1 in (ratio.numerator, ratio.denominator) and max(ratio.numerator, ratio.denominator) < _MODERATE:
            step = (np.multiply, ratio.numerator) if ratio > 1 else (np.floor_divide, ratio.denominator)
            return _keeping_nat(t, step[0], [value.ticks], step[1], limit=_MODERATE // ratio.numerator)
    raise GraphBreak(f"NumPy converts {value.dtype} to {dtype} itself")


def _ticks_of(scalar: Any, dtype: DType) -> Any:
    return scalar.astype(dtype).view(INT64)


def _where(t: Trace, condition: Value, x: Value, y: Value) -> Value:
    """Like `np.where`, but scalars give a scalar."""
    if not isinstance(condition, Array):
        if not t.guards.truth(condition):
            return y
        condition = np.True_
    chosen = t.perform(np.where, condition, x, y)
    return chosen if chosen.ndim else t.perform(operator.getitem, chosen, ())


def _any_nat(t: Trace, operands: Sequence[Value]) -> Value:
    return functools.reduce(partial(t.perform, np.logical_or), (t.perform(np.equal, x, _NAT) for x in operands))


def _keeping_nat(t: Trace, ufunc: np.ufunc, operands: Sequence[Value], *more: Value, limit: int = _MODERATE) -> Value:
    """The ufunc of the operands and `more`, or NaT if an operand is. The operands must be within the limit."""
    result = t.perform(ufunc, *operands, *more)
    for operand in operands:  # the magnitude of NaT wraps around, so it passes
        is_moderate = t.perform(np.less, t.perform(np.absolute, operand), limit)
        if isinstance(is_moderate, Array):
            result = t.perform(provided, is_moderate, result)
        elif not t.guards.truth(is_moderate):
            raise GraphBreak("the date or the duration is near the end of its range")
    return _where(t, _any_nat(t, operands), _NAT, result)


def _compared(ufunc: np.ufunc, t: Trace, *pair: Value) -> Value:
    holds, has_nat = t.perform(ufunc, *pair), _any_nat(t, pair)
    if ufunc is np.not_equal:
        return t.perform(np.logical_or, holds, has_nat)
    return t.perform(np.logical_and, holds, t.perform(np.logical_not, has_nat))


def _as_float(t: Trace, ticks: Value) -> Value:
    """NaT becomes NaN."""
    if isinstance(ticks, Array):
        return _where(t, _any_nat(t, [ticks]), np.nan, t.perform(ASTYPE, ticks, FLOAT64))
    return np.nan if t.guards.truth(_any_nat(t, [ticks])) else t.guards.call(np.float64, ticks)


def _ratio(t: Trace, first: Value, second: Value) -> Value:
    return t.perform(np.divide, _as_float(t, first), _as_float(t, second))


def _scaled(ufunc: np.ufunc, t: Trace, ticks: Value, factor: Value) -> Value:
    """A duration times or over a float. A product with an integer is exact, and the float only tests its range."""
    with quietly(t.builder):
        rough = t.perform(ufunc, _as_float(t, ticks), factor)
        is_moderate = t.perform(np.less, t.perform(np.absolute, rough), float(_MODERATE))
        is_exact = _dtype_of(factor) == INT64
        result = t.perform(ufunc, ticks, factor) if is_exact else t.perform(ASTYPE, rough, INT64)
    is_nat = _any_nat(t, [ticks])
    return _where(t, is_nat, _NAT, t.perform(provided, t.perform(np.logical_or, is_moderate, is_nat), result))


def _whole_ratio(ufunc: np.ufunc, t: Trace, *pair: Value) -> Value:
    """NumPy has rules of its own for NaT and for zero."""
    is_usual = t.perform(np.logical_and, t.perform(np.logical_not, _any_nat(t, pair)), pair[1])
    with quietly(t.builder):
        return t.perform(provided, is_usual, t.perform(ufunc, *pair))


def _binary(ufunc: np.ufunc, t: Trace, *pair: Value) -> Value:
    return _keeping_nat(t, ufunc, pair)


def _unary(ufunc: np.ufunc, t: Trace, ticks: Value) -> Value:
    return t.perform(ufunc, ticks)  # NaT wraps around to itself


_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_RULES: dict[Any, dict[str, Callable[..., Value]]] = {  # by the kinds of the loop's operands
    **{ufunc: dict.fromkeys(("MM", "mm"), partial(_compared, ufunc)) for ufunc in _COMPARISONS},
    **{
        ufunc: dict.fromkeys(("MM", "mm", "Mm", "mM"), partial(_binary, ufunc))
        for ufunc in (np.add, np.subtract, np.minimum, np.maximum)
    },
    **{ufunc: {"m": partial(_unary, ufunc)} for ufunc in (np.negative, np.positive, np.absolute)},
    **{ufunc: {"mm": partial(_whole_ratio, ufunc)} for ufunc in (np.floor_divide, np.remainder)},
    np.multiply: {
        **dict.fromkeys(("mi", "mf"), partial(_scaled, np.multiply)),
        **dict.fromkeys(("im", "fm"), lambda t, factor, ticks: _scaled(np.multiply, t, ticks, factor)),
    },
    np.divide: {"mm": _ratio, "mf": partial(_scaled, np.divide)},
    np.isnat: dict.fromkeys("Mm", lambda t, ticks: _any_nat(t, [ticks])),
}


def _is_plain(value: Any) -> bool:
    return type(value) in INTEGERS or (type(value) is str and bool(_PLAIN_DATE.fullmatch(value)))


def _made(kind: type, t: Trace, value: Value, *unit: str) -> Value:
    is_known = kind_of(value) in (*INTEGERS, str) and t.guards.ask(_is_plain, value)
    if not is_known or not (unit or kind is np.datetime64):
        raise GraphBreak("it fuses for a whole number with a unit, or for the text of a date")
    return t.guards.call(kind, value, *unit)


for _kind in np.datetime64, np.timedelta64:
    operation("", _kind)(partial(_made, _kind))


@operation("", np.isnat)
def _without_dates(t: Trace, *operands: Value) -> None:
    raise GraphBreak("its operand holds neither dates nor durations")


WRAPPERS = dict.fromkeys((np.ndarray, np.datetime64, np.timedelta64), Dates)
