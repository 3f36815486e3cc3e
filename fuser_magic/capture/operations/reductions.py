"""Reductions. All are compositions of one fold, which may leave out elements by a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuser_magic.capture.abstract.table import operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Method, Selection, Stop, Value, foreseeing
from fuser_magic.capture.operations.selecting import as_dtype
from fuser_magic.capture.operations.ufuncs import converted
from fuser_magic.graph.layout import kept_order
from fuser_magic.graph.nodes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, TINY, DType, Node
from fuser_magic.graph.primitives import identity

FAMILY = "Reductions"


@dataclass(frozen=True)
class Folding:
    """What is reduced, along which axes, and which elements take part."""

    t: Trace
    array: Array
    axes: tuple[int, ...]
    keepdims: bool
    mask: Node | None = None
    selection: Selection | None = None  # if the result is one too, since the masked axes are kept

    def fold(self, op: str, dtype: DType, terms: Array | None = None) -> Array:
        """The totals, with the reduced axes kept at extent 1."""
        builder, totals = self.t.builder, []
        if dtype.kind == "c" and op != "add":
            raise Stop("of the reductions, only sums fuse for complex numbers")
        for node in converted(self.t, self.array if terms is None else terms, dtype, self.mask):
            wide = builder.cast(node, FLOAT32) if dtype == FLOAT16 else node
            if self.mask is not None:
                wide = builder.apply("where", self.mask, wide, builder.constant(identity(op, wide.dtype), wide.dtype))
            total = builder.restore_axes(builder.reduce(op, wide, self.axes), self.axes) if self.axes else wide
            totals.append(builder.cast(total, node.dtype))
        return self.t.new(tuple(totals))

    def count(self, less: Any = 0) -> Value:
        """How many terms each total has. Where there are too few, NumPy has a warning to give."""
        if self.mask is None:
            count = math.prod(self.array.shape[axis] for axis in self.axes) - less
            if count <= 0:
                raise Stop("there are too few elements")
            return count if count <= TINY else self.t.host.fixed(count)
        builder = self.t.builder
        axes = tuple(axis for axis in self.axes if self.mask.shape[axis] > 1)
        repeats = math.prod(self.array.shape[axis] for axis in self.axes if axis not in axes)
        counts = Folding(self.t, self.t.new(self.mask), axes, True).fold("add", INT64)
        counts = counts if (repeats, less) == (1, 0) else counts * self.t.host.fixed(repeats) - less
        return self.t.new(self.t.checked(builder.apply("less", 0, counts.node), counts.node))

    def average(self, dtype: DType, terms: Array | None = None, less: Any = 0) -> Array:
        total, count = self.fold("add", dtype, terms), self.count(less)
        if dtype.kind == "c":
            real = np.dtype(dtype.char.lower())
            divisor = converted(self.t, count, real)[0]
            return self.t.new(tuple(self.t.builder.apply("divide", part, divisor) for part in total.parts))
        wide = np.promote_types(dtype, FLOAT32)
        quotient: Array = self.t.apply(np.divide, total, count, dtype=wide).astype(dtype, copy=False)
        return quotient

    def result(self, totals: Array) -> Value:
        kept = [axis for axis in range(self.array.ndim) if self.keepdims or axis not in self.axes]
        shape, strides = (tuple(of[axis] for axis in kept) for of in (totals.shape, self.array.ghost.strides))
        parts = tuple(_without_unit_axes(self.t, part, shape) for part in totals.parts)
        result = self.t.new(parts, order=kept_order(len(shape), [(shape, strides)]), scalar=True)
        return Selection(self.t, result, self.selection.mask, self.selection.step) if self.selection else result

    def without_nan(self) -> Folding:
        if self.array.dtype.kind not in "fc":
            return self
        if self.mask is not None or self.selection:
            raise Stop("it skips NaN in a masked selection")
        return replace(self, mask=self.t.builder.apply("invert", self.t.builder.apply("isnan", self.array.node)))


def _without_unit_axes(t: Trace, node: Node, shape: tuple[int, ...]) -> Node:
    """Drops the axes before the last operations rather than after, so that the result needs no copy."""
    if node.label in ("cast", "divide", "sqrt", "checked") and node.shape != shape:
        operands = [_without_unit_axes(t, o, shape) if o.shape == node.shape else o for o in node.operands]
        if all(operand.shape in (shape, ()) for operand in operands):
            return t.builder.apply(node.label, *operands, dtype=node.dtype)
    return t.builder.reshape(node, shape)


def folding(t: Trace, a: Value, axis: Any, keepdims: bool) -> Folding:
    array = a.values if isinstance(a, Selection) else t.array(a)
    masked = len(a.mask.shape) if isinstance(a, Selection) else 1
    rank = array.ndim - masked + 1
    if isinstance(axis, list | bool) or not isinstance(keepdims, bool):
        raise Stop("`axis` or `keepdims` has an unusual type")
    with foreseeing():
        axes = tuple(range(rank)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, rank)))
    if not isinstance(a, Selection):
        return Folding(t, array, axes, keepdims)
    trailing = tuple(axis + masked - 1 for axis in axes if axis)
    if 0 not in axes:
        return Folding(t, array, trailing, keepdims, selection=a)
    if keepdims and masked > 1:
        raise Stop("it keeps the axis of a masked selection")
    return Folding(t, array, (*range(masked), *trailing), keepdims, a.chosen)


def _result_dtype(function: Any, over: Folding, dtype: Any) -> DType:
    with foreseeing():
        return as_dtype(function(np.ones(2, over.array.dtype), dtype=dtype).dtype)


def _total(
    op: str, skip_nan: bool, t: Trace, a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Value:
    over = folding(t, a, axis, keepdims)
    over = over.without_nan() if skip_nan else over
    return over.result(over.fold(op, _result_dtype(np.sum, over, dtype)))


def _extreme(op: str, t: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    over = folding(t, a, axis, keepdims)
    builder, total = (
        t.builder,
        over.fold(op if over.array.dtype.kind == "f" else _OF_NUMBERS[op], over.array.dtype).node,
    )
    if over.mask is not None:
        total = t.checked(builder.apply("less", 0, t.array(over.count()).node), total)
    if op in ("fmin", "fmax") and total.dtype.kind == "f":
        total = t.checked(builder.apply("equal", total, total), total)
    return over.result(t.new(total))


_OF_NUMBERS = {"minimum": "minimum", "maximum": "maximum", "fmin": "minimum", "fmax": "maximum"}


def _truth(op: str, t: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    over = folding(t, a, axis, keepdims)
    return over.result(over.fold(op, BOOL))


def _mean(skip_nan: bool, t: Trace, a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    over = folding(t, a, axis, keepdims)
    over, result = over.without_nan() if skip_nan else over, _floating(np.mean, over, dtype)
    wide = FLOAT32 if result == FLOAT16 and dtype is None and not skip_nan else result
    return over.result(over.average(wide).astype(result, copy=False))


def _spread(
    root: bool,
    skip_nan: bool,
    t: Trace,
    a: Value,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    over = folding(t, a, axis, keepdims)
    over, result = over.without_nan() if skip_nan else over, _floating(np.var, over, dtype)
    if over.array.dtype.kind == "c" or result.kind == "c" or not isinstance(ddof, int | float):
        raise Stop("it fuses only for real numbers")
    mean, values = over.average(result), over.array
    if over.mask is not None:  # what is left out must not overflow
        values = t.apply(np.where, t.new(over.mask), values, mean)
    variance = over.average(result, np.square(values - mean), ddof)  # type: ignore[call-overload]
    return over.result(t.apply(np.sqrt, variance) if root else variance)


def _floating(function: Any, over: Folding, dtype: Any) -> DType:
    if (result := _result_dtype(function, over, dtype)).kind not in "fc":
        raise Stop("it averages in an integer dtype")
    return result


def _position(op: str, t: Trace, a: Array, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The least position that holds the extreme, or a NaN."""
    if isinstance(axis, tuple):
        raise Stop("it takes one axis")
    over, builder = folding(t, a, axis, keepdims), t.builder
    found = builder.apply("equal", a.node, over.fold(op, a.dtype).node)
    if a.dtype.kind == "f":
        found = builder.apply("bitwise_or", found, builder.apply("isnan", a.node))
    shape = tuple(extent if axis in over.axes else 1 for axis, extent in enumerate(a.shape))
    positions = builder.reshape(builder.iota(math.prod(shape)), shape)
    narrow = np.dtype(np.int32) if a.dtype.itemsize <= 4 and math.prod(shape) < 1 << 31 else INT64
    candidates = t.new(builder.apply("where", found, builder.cast(positions, narrow), np.iinfo(narrow).max))
    return replace(over, array=candidates).result(over.fold("minimum", narrow, candidates).astype(INT64, copy=False))


for _rule, _spellings in {
    partial(_total, "add", False): (np.sum, "sum"),
    partial(_total, "multiply", False): (np.prod, "prod"),
    partial(_total, "add", True): (np.nansum,),
    partial(_total, "multiply", True): (np.nanprod,),
    partial(_extreme, "minimum"): (np.min, np.amin, "min"),
    partial(_extreme, "maximum"): (np.max, np.amax, "max"),
    partial(_extreme, "fmin"): (np.nanmin,),
    partial(_extreme, "fmax"): (np.nanmax,),
    partial(_truth, "bitwise_or"): (np.any, "any"),
    partial(_truth, "bitwise_and"): (np.all, "all"),
    partial(_mean, False): (np.mean, "mean"),
    partial(_mean, True): (np.nanmean,),
    partial(_spread, False, False): (np.var, "var"),
    partial(_spread, True, False): (np.std, "std"),
    partial(_spread, False, True): (np.nanvar,),
    partial(_spread, True, True): (np.nanstd,),
    partial(_position, "minimum"): (np.argmin, "argmin"),
    partial(_position, "maximum"): (np.argmax, "argmax"),
}.items():
    operation(FAMILY, *_spellings)(_rule)


@operation(FAMILY, Method(np.ufunc, "reduce"))
def reduce(t: Trace, ufunc: np.ufunc, array: Array, axis: Any = 0, *, keepdims: bool = False) -> Value:
    spellings = {np.add: np.sum, np.multiply: np.prod, np.minimum: np.min, np.maximum: np.max}
    if (function := {**spellings, np.logical_or: np.any, np.logical_and: np.all}.get(ufunc)) is None or not array.ndim:
        raise Stop(f"`{ufunc.__name__}.reduce` does not fuse")
    return t.apply(function, array, axis, keepdims=keepdims)


@operation(FAMILY, np.ptp)
def ptp(t: Trace, a: Array, axis: Any = None, *, keepdims: bool = False) -> Value:
    return t.apply(np.subtract, *(t.apply(extreme, a, axis, keepdims=keepdims) for extreme in (np.max, np.min)))


@operation(FAMILY, np.count_nonzero)
def count_nonzero(t: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    a = a if isinstance(a, Selection) else t.array(a)
    count = t.apply(np.sum, a.astype(BOOL, copy=False), axis, keepdims=keepdims)
    if axis is None and not keepdims and isinstance(np.count_nonzero(np.ones(1)), int):  # as before NumPy 2.3
        count.as_python = True
    return count


@operation(FAMILY, np.linalg.norm)
def norm(t: Trace, x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = x if x.dtype.kind in "fc" else x.astype(FLOAT64)
    rank = len(folding(t, x, axis, keepdims).axes)
    if (ord is None and (axis is None or 0 < rank <= 2)) or (ord, rank) in ((2, 1), ("fro", 2)):
        squares = [t.new(t.builder.apply("multiply", part, part), [x]) for part in x.parts]
        return t.apply(np.sqrt, t.apply(np.sum, sum(squares[1:], squares[0]), axis, keepdims=keepdims))
    if rank != 1 or (function := {1: np.sum, np.inf: np.max, -np.inf: np.min}.get(ord)) is None:
        raise Stop(f"the norm of order {ord} does not fuse")
    return t.apply(function, abs(x), axis, keepdims=keepdims)
