"""Reductions."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_numbers.formulas import PLAIN_PRODUCT
from fuser_magic.frontend.ops.complex_numbers.probes import simd_formula
from fuser_magic.frontend.ops.folding import Folding, folding
from fuser_magic.frontend.ops.operands import as_axis, as_dtype, is_integer, part_dtype, quietly, remasked
from fuser_magic.frontend.ops.products import dot_warns
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Method, Selection, Value, is_none
from fuser_magic.graph.nodes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType

FAMILY = "Reductions"

_WITHOUT_NAN = {"fmin": "minimum", "fmax": "maximum"}
_UFUNC_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def _result_dtype(function: Any, over: Folding, dtype: Any) -> DType:
    if dtype is not None and over.array.dtype.kind == "c" and as_dtype(dtype).kind != "c":
        raise GraphBreak("complex values would lose their imaginary parts")
    with expecting_errors():
        return as_dtype(function(np.ones(2, over.array.dtype), dtype=dtype).dtype)


def _floating(function: Any, over: Folding, dtype: Any) -> DType:
    if (result := _result_dtype(function, over, dtype)).kind not in "fc":
        raise GraphBreak("it averages in an integer dtype")
    return result


def _total(
    op: str, skip_nan: bool, t: Trace, a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Value:
    over = folding(t, a, axis, keepdims)
    over = over.without_nan() if skip_nan else over
    return over.result(over.fold(op, _result_dtype(np.sum, over, dtype)))


def _extreme(op: str, t: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    over, builder = folding(t, a, axis, keepdims), t.builder
    op = op if over.array.dtype.kind == "f" else _WITHOUT_NAN.get(op, op)
    total = over.fold(op, over.array.dtype).node
    if over.mask is not None:
        total = t.checked(builder.apply("less", 0, over.count().node), total)
    if op in _WITHOUT_NAN:  # NumPy warns of a slice that is all NaN
        total = t.checked(builder.apply("equal", total, total), total)
    return over.result(t.new(total))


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
    over, of_mean = over.without_nan() if skip_nan else over, _floating(np.mean, over, dtype)
    if type(ddof) not in (int, float) or (dtype is not None and of_mean.kind == "c"):
        raise GraphBreak("`ddof` is not a plain number, or `dtype` is complex")
    mean, values = over.average(of_mean), over.array
    if (mask := over.taking_part) is not None:  # what is left out must not overflow
        values = t.apply(np.where, t.new(mask), values, mean)
    variance = over.average(part_dtype(of_mean), _squared_magnitude(t, values - mean, by_conjugate=skip_nan), ddof)
    return over.result(t.apply(np.sqrt, variance) if root else variance)


def _squared_magnitude(t: Trace, x: Array | Selection, *, by_conjugate: bool) -> Value:
    """With `by_conjugate`, NumPy takes the real part of a whole complex product, whose other part may warn too."""
    b = t.builder
    if isinstance(x, Selection):
        inside = t.apply(np.where, t.new(x.chosen), x.values, 0)
        return remasked(_squared_magnitude(t, inside, by_conjugate=by_conjugate), x)
    if by_conjugate and x.dtype.kind == "c":
        multiply, z = simd_formula(np.multiply, x.dtype) or PLAIN_PRODUCT, x.parts
        real, imaginary = multiply(b, z, (z[0], b.apply("negative", z[1])))
        return t.new(b.apply("where", b.apply("isnan", imaginary), real, real), [x])  # keeps that part in the graph
    return functools.reduce(operator.add, (t.new(b.apply("multiply", p, p), [x]) for p in x.parts))


def _position(op: str, t: Trace, a: Array, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The least position that holds the extreme, or a NaN."""
    over, builder = folding(t, a, None if axis is None else as_axis(axis, a.ndim), keepdims), t.builder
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
def reduce(t: Trace, ufunc: np.ufunc, array: Array, /, axis: Any = 0, *, keepdims: bool = False) -> Value:
    if ufunc not in _UFUNC_REDUCTIONS or not array.ndim:
        raise GraphBreak(f"`{ufunc.__name__}.reduce` does not fuse")
    return t.apply(_UFUNC_REDUCTIONS[ufunc], array, axis, keepdims=keepdims)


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


@operation(FAMILY, np.average)
def average(t: Trace, a: Array, axis: Any = None, weights: Value = None, *, keepdims: bool = False) -> Value:
    if is_none(weights):
        return t.apply(np.mean, a, axis, keepdims=keepdims)
    weights = t.array(weights)
    if weights.shape != a.shape:
        if not is_integer(axis) or weights.shape != (a.shape[axis := as_axis(axis, a.ndim)],):
            raise GraphBreak("the weights fit neither the array nor the axis")
        weights = t.apply(np.reshape, weights, [-1 if other == axis else 1 for other in range(a.ndim)])
    dtype = np.result_type(a.dtype, weights.dtype, *[FLOAT64] * (a.dtype.kind in "biu"))
    scale = t.apply(np.sum, weights, axis, dtype, keepdims=keepdims)
    scale = t.new(t.checked((scale != 0).node, scale.node), [scale], scalar=True)
    return t.apply(np.sum, t.apply(np.multiply, a, weights, dtype=dtype), axis, keepdims=keepdims) / scale


@operation(FAMILY, np.linalg.norm)
def norm(t: Trace, x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = x if isinstance(x, Selection) else t.array(x)
    x = x if x.dtype.kind in "fc" else x.astype(FLOAT64)
    if x.dtype == FLOAT16 or isinstance(ord, list) or (isinstance(x, Selection) and axis is None):
        raise GraphBreak("this norm does not fuse")
    rank = len(folding(t, x, axis, keepdims).axes) if axis is None else np.size(axis)
    if (ord is None and (axis is None or 0 < rank <= 2)) or (ord, rank) in ((2, 1), ("fro", 2)):
        with quietly(t.builder, axis is None and not dot_warns()):  # without an axis, NumPy calls `dot`
            total = t.apply(np.sum, _squared_magnitude(t, x, by_conjugate=axis is not None), axis, keepdims=keepdims)
        return t.apply(np.sqrt, total)
    if rank != 1 or (function := {1: np.sum, np.inf: np.max, -np.inf: np.min}.get(ord)) is None:
        raise GraphBreak(f"the norm of order {ord} does not fuse")
    return t.apply(function, abs(x), axis, keepdims=keepdims)
