"""Elementwise functions that are not ufuncs: `where`, `clip`, casts and copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuser_magic.capture.abstract.host import NUMBERS
from fuser_magic.capture.abstract.table import operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Parts, Selection, Stop, Value, current, foreseeing
from fuser_magic.capture.operations.ufuncs import common_dtype, converted, unmasked
from fuser_magic.graph.nodes import BOOL, DType


@operation("Selecting", np.where)
def where(t: Trace, condition: Value, x: Value, y: Value, /) -> Value:
    values, selection = unmasked(t, [condition, x, y])
    arrays = [value for value in values if isinstance(value, Array)]
    with foreseeing():
        np.broadcast_shapes(*(array.shape for array in arrays))
    (truth,), dtype = converted(t, t.array(values[0]), BOOL), common_dtype(t, values[1:])
    pairs = zip(converted(t, values[1], dtype), converted(t, values[2], dtype))
    result = t.new(tuple(t.builder.apply("where", truth, *pair) for pair in pairs), arrays)
    return Selection(t, result, selection.mask, selection.step) if selection else result


@operation("Selecting", np.clip)
def clip(t: Trace, a: Value, a_min: Value, a_max: Value, out: Value = None) -> Value:
    a = a if isinstance(a, Selection) else t.array(a)
    bounds = [
        (ufunc, bound) for ufunc, bound in ((np.maximum, a_min), (np.minimum, a_max)) if current(bound) is not None
    ]
    if not bounds:
        raise Stop("it has no bounds")
    dtype = common_dtype(t, unmasked(t, [a, *(bound for _, bound in bounds)])[0])
    for ufunc, bound in bounds:
        a = t.apply(ufunc, a, bound, dtype=dtype, out=out if ufunc is bounds[-1][0] else None)
    return a


@operation("Selecting", "clip")
def clip_method(t: Trace, a: Value, min: Value = None, max: Value = None, out: Value = None) -> Value:
    return clip(t, a, min, max, out)


@operation("Selecting", np.nan_to_num)
def nan_to_num(t: Trace, x: Array, *, nan: Value = 0.0, posinf: Value = None, neginf: Value = None) -> Value:
    if x.dtype.kind != "f":
        raise Stop("it fuses only for real floats")
    largest, builder, node = float(np.finfo(x.dtype).max), t.builder, x.node
    for special, given, default in (np.inf, posinf, largest), (-np.inf, neginf, -largest), (None, nan, 0):
        found = builder.apply("isnan", x.node) if special is None else builder.apply("equal", x.node, special)
        node = builder.apply("where", found, *t.number(default if current(given) is None else given, x.dtype), node)
    return t.new(node, [x], scalar=True)


@operation("Rounding", np.round, np.around, "round")
def round_(t: Trace, a: Array, decimals: int = 0) -> Value:
    if a.dtype.kind != "f" or not isinstance(decimals, int) or abs(decimals) > 22:
        raise Stop("it fuses only for real floats, to at most 22 decimals")
    if not decimals:
        return np.rint(a)
    if not (a.ghost.flags.c_contiguous or a.ghost.flags.f_contiguous):
        a = copy_of(t, a, a.dtype, "C")
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


def as_dtype(dtype: Any) -> DType:
    with foreseeing():
        result = np.dtype(dtype)
    if result.type not in NUMBERS or not result.isnative:
        raise Stop(f"arrays of dtype {result} do not fuse")
    return result


def laid_out(t: Trace, parts: Parts, model: Array, order: str, *, scalar: bool = False) -> Array:
    """A new array in one of NumPy's four orders, of which two follow `model`."""
    if order not in ("C", "F", "A", "K"):
        raise Stop(f"the order is {order!r}")
    flags, axes = model.ghost.flags, list(range(model.ndim))
    if order == "F" or (order != "C" and flags.f_contiguous and not flags.c_contiguous):
        axes.reverse()
    elif order == "K" and not flags.c_contiguous:
        axes.sort(key=lambda axis: -abs(model.ghost.strides[axis]))
    return t.new(parts, order=axes, scalar=scalar)


def copy_of(t: Trace, a: Array, dtype: DType, order: str, *, scalar: bool = False) -> Array:
    parts = converted(t, a, dtype)
    if dtype == a.dtype:
        parts = tuple(part if part.label == "join" else t.builder.apply("copy", part) for part in parts)
    return laid_out(t, parts, a, order, scalar=scalar)


@operation("Casts and copies", "astype")
def astype(t: Trace, a: Value, dtype: Any, order: str = "K", *, copy: bool = True) -> Value:
    dtype = as_dtype(dtype)
    if dtype == a.dtype and not copy and order == "K":
        return a
    if isinstance(a, Selection):
        return Selection(t, t.new(converted(t, a.values, dtype, a.chosen)), a.mask, a.step)
    if not copy and order != "K":
        raise Stop("whether it copies depends on the order")
    return copy_of(t, a, dtype, order, scalar=a.is_scalar)


@operation("Casts and copies", np.astype)
def astype_function(t: Trace, x: Value, dtype: Any, /, *, copy: bool = True) -> Value:
    if not isinstance(x, Array) or x.is_scalar:
        raise Stop("its operand is not an array")
    return astype(t, x, dtype, copy=copy)


@operation("Casts and copies", "copy")
def copy_method(t: Trace, a: Array, order: str = "C") -> Array:
    return copy_of(t, a, a.dtype, order, scalar=a.is_scalar)


@operation("Casts and copies", np.copy)
def copy(t: Trace, a: Array, order: str = "K") -> Array:
    return copy_of(t, a, a.dtype, order)
