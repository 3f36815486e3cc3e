"""Joins, and what is made of joins and slices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuser_magic.capture.abstract.host import NUMBERS
from fuser_magic.capture.abstract.paths import stretch
from fuser_magic.capture.abstract.table import operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Stop, Symbolic, Value, current, foreseeing, leaves
from fuser_magic.capture.operations.selecting import as_dtype, copy_of, laid_out
from fuser_magic.capture.operations.ufuncs import converted
from fuser_magic.graph.nodes import FLOAT64, DType, Node, Pick

FAMILY = "Splits and joins"


def _joined(t: Trace, arrays: Sequence[Array], axis: int, dtype: DType | None, like: Sequence[Array]) -> Array:
    with foreseeing():
        axis = normalize_axis_index(axis, arrays[0].ndim)
        dtype = np.result_type(*(array.dtype for array in arrays)) if dtype is None else dtype
    if len({(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise Stop("the pieces do not fit together")
    pieces = [converted(t, array, dtype) for array in arrays if array.size]  # an empty one has still been promoted
    if not pieces:
        raise Stop("the result is empty")
    return t.new(tuple(t.builder.join(parts, axis) for parts in zip(*pieces)), like)


@operation(FAMILY, np.concatenate)
def concatenate(t: Trace, arrays: list[Array], /, axis: int | None = 0) -> Array:
    if axis is None:
        arrays, axis = [t.apply(np.ravel, array) for array in arrays], 0
    return _joined(t, arrays, axis, None, arrays)


def _expanded(t: Trace, array: Array, function: Any, *args: Any) -> Array:
    expanded: Array = t.apply(function, t.new(array.parts, counts=False) if array.is_scalar else array, *args)
    return expanded


@operation(FAMILY, np.stack)
def stack(t: Trace, arrays: list[Array], axis: int = 0) -> Array:
    if len({array.shape for array in arrays}) != 1:
        raise Stop("the pieces do not fit together")
    return concatenate(t, [_expanded(t, array, np.expand_dims, axis) for array in arrays], axis)


def _stacking(widen: Any, axis: int, t: Trace, tup: list[Array]) -> Array:
    pieces = [_expanded(t, array, widen) for array in tup]
    return concatenate(t, pieces, 0 if pieces and pieces[0].ndim == 1 else axis)


operation(FAMILY, np.vstack)(partial(_stacking, np.atleast_2d, 0))
operation(FAMILY, np.hstack)(partial(_stacking, np.atleast_1d, 1))
operation(FAMILY, np.dstack)(partial(_stacking, np.atleast_3d, 2))


@operation(FAMILY, np.column_stack)
def column_stack(t: Trace, tup: list[Array]) -> Array:
    return concatenate(t, [a if a.ndim > 1 else _expanded(t, a, np.reshape, (-1, 1)) for a in tup], 1)


@operation(FAMILY, np.array)
def array(t: Trace, object: Value, dtype: Any = None) -> Array:
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(object, Array):
        return copy_of(t, object, object.dtype if dtype is None else dtype, "K")
    items = list(leaves(object))
    if all(type(current(item)) in NUMBERS for item in items):
        return t.made_on_host(np.array, object, dtype)
    if not isinstance(object, tuple | list) or not any(isinstance(item, Symbolic) for item in items):
        raise Stop(f"it converts a {type(current(items[0])).__name__}")
    rows = [t.array(item) for item in object]
    if len({row.shape for row in rows}) != 1 or (dtype is not None and dtype.kind in "iu"):
        raise Stop("the rows differ in shape, or NumPy checks that each number fits")
    return _joined(t, [_expanded(t, row, np.expand_dims, 0) for row in rows], 0, dtype, ())


@operation("Casts and copies", np.asarray, np.asanyarray)
def asarray(t: Trace, a: Value, dtype: Any = None) -> Array:
    if isinstance(a, Array) and not a.is_scalar and (dtype is None or as_dtype(dtype) == a.dtype):
        return a
    return array(t, a, dtype)


@operation("Casts and copies", np.ascontiguousarray)
def ascontiguousarray(t: Trace, a: Array, dtype: Any = None) -> Array:
    dtype = a.dtype if dtype is None else as_dtype(dtype)
    if not a.ndim:
        raise Stop("the array has no axes")
    return a if a.ghost.flags.c_contiguous and dtype == a.dtype else copy_of(t, a, dtype, "C")


def _of_type(kind: type, t: Trace, values: Value) -> Array:
    if not (isinstance(values, tuple | list) or (isinstance(values, Array) and values.ndim)):
        raise Stop("it converts a single number that is computed from an array")
    return asarray(t, values, kind)


for _kind in sorted(NUMBERS - {bool, int, float, complex}, key=str):
    operation("", _kind)(partial(_of_type, _kind))


@operation(FAMILY, np.roll)
def roll(t: Trace, a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        rolled: Array = t.apply(np.reshape, roll(t, t.apply(np.ravel, a), shift, 0), a.shape)
        return rolled
    with foreseeing():
        moves = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
        pairs = [tuple(map(operator.index, move)) for move in moves]  # type: ignore[arg-type]
    if moves.ndim > 1:
        raise Stop("the shifts have several axes")
    parts = a.parts
    for amount, along in pairs:
        parts = tuple(t.builder.roll(part, amount, along) for part in parts)
    return laid_out(t, parts, a, "K")


def _along(a: Array, axis: int, start: int | None, stop: int | None) -> Array:
    view: Array = a[(slice(None),) * axis + (slice(start, stop),)]
    return view


@operation(FAMILY, np.diff)
def diff(t: Trace, a: Array, n: int = 1, axis: int = -1) -> Array:
    with foreseeing():
        axis = normalize_axis_index(axis, a.ndim)
    if n not in range(9):
        raise Stop("it takes more than 8 differences")
    for _ in range(n):
        a = t.apply(
            np.not_equal if a.dtype.kind == "b" else np.subtract, _along(a, axis, 1, None), _along(a, axis, 0, -1)
        )
    return a


@operation(FAMILY, np.pad)
def pad(t: Trace, array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Value = None) -> Array:
    with foreseeing():
        widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    is_constant = current(constant_values) is not None
    if widths.dtype.kind != "i" or (widths < 0).any() or (is_constant and mode != "constant") or not array.ndim:
        raise Stop("NumPy has a complaint about the widths or the mode")
    if is_constant and array.dtype.kind in "iu" and type(current(constant_values)) is not int:
        raise Stop("NumPy checks that the constant fits")
    parts = []
    for node, filler in zip(array.parts, t.number(constant_values if is_constant else 0, array.dtype)):
        for axis, (before, after) in enumerate(widths.tolist()):
            margins = [[_margin(t, node, axis, width, mode, filler)] if width else [] for width in (-before, after)]
            node = t.builder.join([*margins[0], node, *margins[1]], axis)
        parts.append(node)
    return laid_out(t, tuple(parts), array, "A")


def _margin(t: Trace, node: Node, axis: int, signed_width: int, mode: str, filler: Node) -> Node:
    """What pads `node` in front, for a negative width, or else behind."""
    width, extent, in_front = abs(signed_width), node.shape[axis], signed_width < 0
    shape = (*node.shape[:axis], width, *node.shape[axis + 1 :])
    if mode == "constant":
        return t.builder.broadcast(filler, shape)
    if mode == "edge":
        return t.builder.broadcast(
            stretch(t.builder, node, axis, *((0, 1) if in_front else (extent - 1, extent))), shape
        )
    if mode not in ("wrap", "reflect", "symmetric") or width > extent - (mode == "reflect"):
        raise Stop(f"padding in mode {mode!r} by {width} does not fuse")
    if mode == "wrap":
        pick = Pick(axis, extent - width if in_front else 0)
    else:
        skipped = mode == "reflect"
        pick = Pick(axis, width - 1 + skipped if in_front else extent - 1 - skipped, -1)
    return t.builder.view(node, shape, [pick if other == axis else Pick(other) for other in range(len(shape))])


@operation(FAMILY, np.gradient)
def gradient(t: Trace, f: Array, *spacings: Value, axis: Any = None) -> Value:
    with foreseeing():
        axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = (spacings or (1.0,)) * (len(axes) if len(spacings) < 2 else 1)
    is_uniform = all(type(current(spacing)) in (int, float, np.float64) for spacing in spacings)
    if not axes or len(spacings) != len(axes) or not is_uniform or f.dtype.kind == "b" or min(f.shape) < 3:
        raise Stop("it fuses only with one number as the spacing of each axis, and at least 3 elements along it")
    f = f.astype(FLOAT64) if f.dtype.kind in "iu" else f
    results = []
    for along, spacing in zip(axes, spacings):
        pieces = [
            (_along(f, along, 1, 2) - _along(f, along, 0, 1)) / spacing,
            (_along(f, along, 2, None) - _along(f, along, 0, -2)) / t.host.call(operator.mul, 2.0, spacing),
            (_along(f, along, -1, None) - _along(f, along, -2, -1)) / spacing,
        ]
        results.append(laid_out(t, _joined(t, pieces, along, f.dtype, ()).parts, f, "K"))
    return results[0] if len(results) == 1 else tuple(results)
