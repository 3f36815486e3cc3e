"""Rolls, differences and padding, composed of shifted slices and concatenations."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.concatenation import concatenated
from fuser_magic.frontend.ops.operands import as_axes, as_axis, is_integer, laid_out
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Value, is_none, kind_of
from fuser_magic.frontend.trace.view_paths import slice_along
from fuser_magic.graph.nodes import FLOAT64, Node, ViewIndex

FAMILY = "Shifts"
_MODES = "constant", "edge", "wrap", "reflect", "symmetric"
_MOST_DIFFERENCES = 8


@operation(FAMILY, np.roll)
def roll(t: Trace, a: Array, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return t.apply(np.reshape, roll(t, t.apply(np.ravel, a), shift, 0), a.shape)
    axes = [as_axis(one, a.ndim) for one in (axis if isinstance(axis, tuple | list) else [axis])]
    with expecting_errors():
        moves = np.broadcast(shift, axes)
        pairs = [tuple(map(operator.index, move)) for move in moves]
    if moves.ndim > 1:
        raise GraphBreak("the shifts have several axes")
    parts = a.parts
    for amount, along in pairs:
        parts = tuple(t.builder.roll(part, amount, along) for part in parts)
    return laid_out(t, parts, a, "K")


def _along(a: Array, axis: int, start: int | None, stop: int | None) -> Value:
    return a[(slice(None),) * axis + (slice(start, stop),)]


@operation(FAMILY, np.diff)
def diff(t: Trace, a: Array, n: int = 1, axis: int = -1) -> Array:
    axis = as_axis(axis, a.ndim)
    if not is_integer(n) or not 0 <= n <= _MOST_DIFFERENCES:
        raise GraphBreak(f"it fuses for at most {_MOST_DIFFERENCES} differences")
    ufunc = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in range(n):
        a = t.apply(ufunc, _along(a, axis, 1, None), _along(a, axis, 0, -1))
    return a


@operation(FAMILY, np.pad)
def pad(t: Trace, array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Value = ...) -> Array:
    with expecting_errors():
        widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    if mode not in _MODES:
        raise GraphBreak(f"padding fuses in the modes {', '.join(_MODES)}")
    is_constant = constant_values is not ...
    if widths.dtype.kind != "i" or (widths < 0).any() or (is_constant and mode != "constant") or not array.ndim:
        raise GraphBreak("NumPy refuses these widths or this mode")
    if is_constant and array.dtype.kind in "iu" and kind_of(constant_values) is not int:
        raise GraphBreak("NumPy checks that the constant fits")
    parts = []
    for node, filler in zip(array.parts, t.scalars.parts(constant_values if is_constant else 0, array.dtype)):
        for axis, (before, after) in enumerate(widths.tolist()):
            margins = [[_margin(t, node, axis, width, mode, filler)] if width else [] for width in (-before, after)]
            node = t.builder.concat([*margins[0], node, *margins[1]], axis)
        parts.append(node)
    return laid_out(t, tuple(parts), array, "A")


def _margin(t: Trace, node: Node, axis: int, signed_width: int, mode: str, filler: Node) -> Node:
    """The padding before `node` for a negative width, and after it for a positive one."""
    width, extent, in_front = abs(signed_width), node.shape[axis], signed_width < 0
    shape = (*node.shape[:axis], width, *node.shape[axis + 1 :])
    if mode == "constant":
        return t.builder.broadcast(filler, shape)
    if mode == "edge":
        edge = 0 if in_front else extent - 1
        return t.builder.broadcast(slice_along(t.builder, node, axis, edge, edge + 1), shape)
    if width > extent - (mode == "reflect"):
        raise GraphBreak(f"padding in mode {mode!r} by {width} does not fuse")
    if mode == "wrap":
        view_index = ViewIndex(axis, extent - width if in_front else 0)
    else:
        skipped = mode == "reflect"
        view_index = ViewIndex(axis, width - 1 + skipped if in_front else extent - 1 - skipped, -1)
    view_map = [view_index if other == axis else ViewIndex(other) for other in range(len(shape))]
    return t.builder.view(node, shape, view_map)


@operation(FAMILY, np.gradient)
def gradient(t: Trace, f: Array, *spacings: Value, axis: Any = None) -> Value:
    axes = as_axes(axis, f.ndim)
    spacings = (spacings or (1.0,)) * (len(axes) if len(spacings) < 2 else 1)
    is_uniform = all(kind_of(spacing) in (int, float, np.float64) for spacing in spacings)
    if not axes or len(spacings) != len(axes) or not is_uniform or f.dtype.kind == "b" or min(f.shape) < 3:
        raise GraphBreak("it fuses only with one number as the spacing of each axis, and at least 3 elements along it")
    f = f.astype(FLOAT64) if f.dtype.kind in "iu" else f
    results = []
    for along, spacing in zip(axes, spacings):
        pieces = [
            (_along(f, along, 1, 2) - _along(f, along, 0, 1)) / spacing,
            (_along(f, along, 2, None) - _along(f, along, 0, -2)) / t.guards.call(operator.mul, 2.0, spacing),
            (_along(f, along, -1, None) - _along(f, along, -2, -1)) / spacing,
        ]
        results.append(laid_out(t, concatenated(t, pieces, along, f.dtype).parts, f, "K"))
    return results[0] if len(results) == 1 else tuple(results)


@operation("Reductions", np.trapezoid)
def trapezoid(t: Trace, y: Array, x: Value = None, dx: Value = 1.0, axis: int = -1) -> Value:
    along = as_axis(axis, y.ndim)
    if not is_none(x):
        x = t.array(x)
        shape = [-1 if other == along else 1 for other in range(y.ndim)]
        dx = t.apply(np.reshape, diff(t, x), shape) if x.ndim == 1 else diff(t, x, axis=axis)
    sides = _along(y, along, 1, None) + _along(y, along, 0, -1)
    return t.apply(np.sum, t.apply(np.multiply, dx, sides) / 2.0, axis)
