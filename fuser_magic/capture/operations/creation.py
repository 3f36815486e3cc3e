"""Arrays that need no storage unless they are results."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.table import operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Method, Parts, Stop, Value, current, foreseeing
from fuser_magic.capture.operations.selecting import as_dtype, laid_out
from fuser_magic.capture.operations.ufuncs import converted
from fuser_magic.graph.nodes import FLOAT64, INT64, DType, Shape

FAMILY = "Arrays that need no storage"
_UNSET = object()


def _contents(t: Trace, fill: Value, shape: Shape, dtype: DType) -> Parts:
    if fill is _UNSET:
        real = np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype
        return (t.builder.empty(shape, real),) * (2 if dtype.kind == "c" else 1)
    parts = converted(t, t.array(fill) if isinstance(fill, tuple | list) else fill, dtype)
    with foreseeing():
        if np.broadcast_shapes(parts[0].shape, shape) != shape:
            raise Stop("the value does not fit the shape")
    return tuple(t.builder.broadcast(part, shape) for part in parts)


def _filled(fill: Value, t: Trace, shape: Any, dtype: Any = None, order: str = "C") -> Array:
    with foreseeing():
        extents = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    if order not in ("C", "F") or min(extents, default=1) < 1 or isinstance(shape, bool):
        raise Stop("the array is empty, or its shape or order is wrong")
    return t.new(_contents(t, fill, extents, as_dtype(dtype)), order=range(len(extents))[:: 1 if order == "C" else -1])


def _filled_like(fill: Value, t: Trace, a: Array, dtype: Any = None, order: str = "K") -> Array:
    if not a.size:
        raise Stop("the array is empty")
    return laid_out(t, _contents(t, fill, a.shape, a.dtype if dtype is None else as_dtype(dtype)), a, order)


for _fill, _name in (_UNSET, "empty"), (0, "zeros"), (1, "ones"):
    operation(FAMILY, getattr(np, _name))(partial(_filled, _fill))
    operation(FAMILY, getattr(np, f"{_name}_like"))(partial(_filled_like, _fill))


@operation(FAMILY, np.full)
def full(t: Trace, shape: Any, fill_value: Value, dtype: Any = None, order: str = "C") -> Array:
    return _filled(fill_value, t, shape, t.array(fill_value).dtype if dtype is None else dtype, order)


@operation(FAMILY, np.full_like)
def full_like(t: Trace, a: Array, fill_value: Value, dtype: Any = None, order: str = "K") -> Array:
    return _filled_like(fill_value, t, a, dtype, order)


def _check_plain(*numbers: Value) -> None:
    for number in map(current, numbers):
        if type(number) not in (int, float, np.int64, np.float64) or not abs(number) < 1 << 53:
            raise Stop("its bounds are not plain, finite numbers")


@operation(FAMILY, np.arange)
def arange(t: Trace, start: Any, stop: Any = None, /, step: Any = 1, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    _check_plain(start, stop, step)
    natural = FLOAT64 if any(isinstance(number, float) for number in (start, stop, step)) else INT64
    dtype = natural if dtype is None else as_dtype(dtype)
    with foreseeing():
        count = math.ceil((stop - start) / step)
    exact_up_to = 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else np.iinfo(dtype).max if dtype.kind == "i" else 0
    if count < 1 or (dtype != natural and (natural == FLOAT64 or abs(start) + abs(stop) + abs(step) > exact_up_to)):
        raise Stop("the range is empty, or NumPy rounds or wraps it in its own way")
    positions, number = t.new(t.builder.iota(count)), t.host.fixed
    if (start, step) == (0, 1) and natural == INT64:
        values = positions
    else:  # NumPy sets the first two, and steps on by their difference
        values = positions.astype(natural, copy=False) * number((start + step) - start) + number(start)
        if natural == FLOAT64:
            values = t.apply(
                np.where,
                positions > 1,
                values,
                t.apply(np.where, positions == 0, number(float(start)), number(start + step)),
            )
    result: Array = values.astype(dtype, copy=False)
    return result


@operation(FAMILY, np.linspace)
def linspace(t: Trace, start: Value, stop: Value, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Array:
    _check_plain(start, stop)
    if not isinstance(num, int | np.integer) or num < 2 or as_dtype(dtype).kind != "f":
        raise Stop("it has fewer than two points, or an integer dtype")
    host, positions = t.host, t.new(t.builder.iota(int(num)))
    start, stop = host.call(float, start), host.call(float, stop)
    step = host.call(operator.truediv, host.call(operator.sub, stop, start), host.fixed(int(num) - bool(endpoint)))
    if not host.truth(step):
        raise Stop("its step is zero")
    values = positions.astype(FLOAT64) * step + start
    if endpoint:
        values = t.apply(np.where, positions == host.fixed(int(num) - 1), stop, values)
    result: Array = values.astype(as_dtype(dtype), copy=False)
    return result


@operation(FAMILY, np.meshgrid)
def meshgrid(t: Trace, *vectors: Value, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    if indexing not in ("xy", "ij") or len(vectors) < 2:
        raise Stop("it fuses for two or more vectors")
    arrays, axes = [t.array(vector) for vector in vectors], list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = 1, 0
    shape = tuple(arrays[axis].size for axis in axes)
    grids = []
    for array, axis in zip(arrays, axes):
        own = tuple(extent if other == axis else 1 for other, extent in enumerate(shape))
        grids.append(
            t.new(tuple(t.builder.broadcast(t.builder.reshape(p, own), own if sparse else shape) for p in array.parts))
        )
    return tuple(grids)


@operation(FAMILY, np.outer)
def outer(t: Trace, a: Array, b: Array) -> Value:
    return t.apply(np.ravel, a)[:, None] * t.apply(np.ravel, b)[None, :]


@operation(FAMILY, Method(np.ufunc, "outer"))
def ufunc_outer(t: Trace, ufunc: np.ufunc, a: Array, b: Array, /) -> Value:
    if ufunc.nin != 2:
        raise Stop("the ufunc does not take two operands")
    return t.apply(ufunc, a[(..., *[None] * b.ndim)] if a.ndim else a, b)
