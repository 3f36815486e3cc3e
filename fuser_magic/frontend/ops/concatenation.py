"""Concatenation, stacking and repetition."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.operands import as_axis, as_dtype, as_shape, converted, copy_of, is_integer
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Parts, Symbolic, Value, kind_of, leaves
from fuser_magic.graph.layout import kept_order
from fuser_magic.graph.nodes import DType, Shape

FAMILY = "Splitting and concatenating"


def concatenated(t: Trace, arrays: Sequence[Array], axis: Any, dtype: DType | None, order: str = "C") -> Array:
    if not arrays:
        raise GraphBreak("there is nothing to concatenate")
    axis = as_axis(axis, arrays[0].ndim)
    dtype = np.result_type(*(array.dtype for array in arrays)) if dtype is None else dtype
    if len({(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise GraphBreak("the pieces do not fit together")
    pieces = [converted(t, array, dtype) for array in arrays if array.size]  # empty arrays affect only the dtype
    if not pieces:
        raise GraphBreak("the result is empty")
    parts = tuple(t.builder.concat(parts, axis) for parts in zip(*pieces))
    return t.new(parts, order=_shared_order(arrays) if order == "K" else None)


def _shared_order(arrays: Sequence[Array]) -> list[int]:
    """The order that the pieces agree on. NumPy sorts as for a ufunc, but from the outermost axis inwards."""
    longest, rank = max(abs(stride) for array in arrays for stride in array.meta.strides), arrays[0].ndim
    mirrored = [
        (tuple(extent or 2 for extent in a.shape[::-1]), tuple(longest + 1 - abs(s) for s in a.meta.strides[::-1]))
        for a in arrays  # empty arrays affect the order too
    ]
    return [rank - 1 - axis for axis in reversed(kept_order(rank, mirrored))]


@operation(FAMILY, np.concatenate)
def concatenate(t: Trace, arrays: list[Array], /, axis: int | None = 0) -> Array:
    if axis is None and all(array.ndim for array in arrays):
        arrays, axis = [t.apply(np.ravel, array) for array in arrays], 0
    return concatenated(t, arrays, axis, None, "K")


def _expanded(t: Trace, array: Array, function: Any, *args: Any) -> Value:
    return t.apply(function, t.new(array.parts, counts=False) if array.is_scalar else array, *args)


@operation(FAMILY, np.stack)
def stack(t: Trace, arrays: list[Array], axis: int = 0) -> Array:
    if len({array.shape for array in arrays}) != 1:
        raise GraphBreak("the pieces do not fit together")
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
    if all(kind_of(item) in NUMBERS for item in items):
        if dtype is not None and dtype.kind != "c" and any(np.dtype(kind_of(item)).kind == "c" for item in items):
            raise GraphBreak("complex values would lose their imaginary parts")
        return t.made_in_python(np.array, object, dtype)
    if not isinstance(object, tuple | list) or not any(isinstance(item, Symbolic) for item in items):
        raise GraphBreak(f"it converts a {kind_of(items[0]).__name__}")
    rows = [t.array(item) for item in object]
    if len({row.shape for row in rows}) != 1 or (dtype is not None and dtype.kind in "iu"):
        raise GraphBreak("the rows differ in shape, or NumPy checks that each number fits")
    if dtype is None:  # `np.array` promotes pairwise, which can differ from `np.result_type`
        dtype = functools.reduce(np.promote_types, (row.dtype for row in rows))
    return concatenated(t, [_expanded(t, row, np.expand_dims, 0) for row in rows], 0, dtype)


@operation(FAMILY, np.append)
def append(t: Trace, arr: Array, values: Array, axis: int | None = None) -> Array:
    pieces = [_expanded(t, piece, np.ravel) for piece in (arr, values)] if axis is None else [arr, values]
    return concatenate(t, pieces, 0 if axis is None else axis)


def _repeated(t: Trace, a: Array, own: Shape, repeated: Shape, shape: Shape) -> Parts:
    """Reshapes to `own`, broadcasts to `repeated`, and reshapes to `shape`."""
    builder = t.builder
    return tuple(builder.reshape(builder.broadcast(builder.reshape(part, own), repeated), shape) for part in a.parts)


@operation(FAMILY, np.repeat, "repeat")
def repeat(t: Trace, a: Array, repeats: int, axis: int | None = None) -> Array:
    if not is_integer(repeats) or repeats < 1:
        raise GraphBreak("it fuses for one positive number of repeats")
    shape = (a.size,) if axis is None else a.shape
    along, times = 0 if axis is None else as_axis(axis, a.ndim), int(repeats)
    before, extent, after = shape[:along], shape[along], shape[along + 1 :]
    own, repeated = (*before, extent, 1, *after), (*before, extent, times, *after)
    return t.new(_repeated(t, a, own, repeated, (*before, extent * times, *after)))


@operation(FAMILY, np.tile)
def tile(t: Trace, A: Array, reps: Any) -> Value:
    times = as_shape(reps)
    rank = max(A.ndim, len(times))
    pairs = list(zip((1,) * (rank - len(times)) + times, (1,) * (rank - A.ndim) + A.shape))
    if all(count == 1 for count in times):
        raise GraphBreak("it repeats nothing")
    own = tuple(number for _, extent in pairs for number in (1, extent))
    shape = tuple(count * extent for count, extent in pairs)
    whole = t.new(_repeated(t, A, own, tuple(number for pair in pairs for number in pair), shape))
    return whole[...]  # NumPy's result does not own its memory
