"""The values that xarray computes, in NumPy's terms. A rule takes the trace, the result's dtype, and lined-up data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fuser_magic.frontend.interop.labels import provided
from fuser_magic.frontend.interop.wrapper import ASTYPE, REDUCTION_NAMES, member_name
from fuser_magic.frontend.ops.operands import quietly, warns_of
from fuser_magic.frontend.ops.operators import UFUNCS
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.scalars import dtype_of
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Property, Symbolic, Value
from fuser_magic.graph.nodes import FLOAT32, FLOAT64, DType

REDUCTIONS = *REDUCTION_NAMES, "count"


def rule_for(function: Any) -> Callable[..., Value] | None:
    if (function in UFUNCS and function is not divmod) or (isinstance(function, np.ufunc) and function.nout == 1):
        return partial(_as_numpy, function)
    return None if isinstance(function, Property) else _RULES.get(member_name(function) or function)


def _as_numpy(function: Any, t: Trace, dtype: DType, *operands: Value) -> Value:
    return t.perform(function, *operands)


def _cast(t: Trace, dtype: DType, operand: Value) -> Value:
    if isinstance(operand, Symbolic):
        return operand if operand.dtype == dtype else t.perform(ASTYPE, operand, dtype)
    dtype_of(operand)
    return t.guards.call(dtype.type, operand)


def _where(t: Trace, dtype: DType, cond: Value, x: Value, y: Value, keep_attrs: Value = None) -> Value:
    if not isinstance(cond, Symbolic):
        raise GraphBreak("the condition is not an array")
    return t.perform(np.where, cond, _cast(t, dtype, x), _cast(t, dtype, y))


def _where_method(t: Trace, dtype: DType, data: Value, /, cond: Value, other: Value = np.nan) -> Value:
    return _where(t, dtype, cond, data, other)


def _fillna(t: Trace, dtype: DType, data: Value, /, value: Value) -> Value:
    return _where(t, dtype, t.perform(np.isnan, data), value, data)


def _notnull(t: Trace, dtype: DType, data: Value, /) -> Value:
    return t.perform(operator.invert, t.perform(np.isnan, data))


def _clip(t: Trace, dtype: DType, data: Value, /, min: Value = None, max: Value = None) -> Value:
    return t.perform(np.clip, data, min, max)


def _astype(t: Trace, wanted: DType, data: Value, /, dtype: Value, *, keep_attrs: Value = True) -> Value:
    return t.perform(ASTYPE, data, wanted)


def _round(t: Trace, dtype: DType, data: Value, /, decimals: Value = 0) -> Value:
    return t.perform(np.round, data, decimals)


_RULES: dict[Any, Callable[..., Value]] = {
    xr.where: _where,
    "where": _where_method,
    "fillna": _fillna,
    "isnull": partial(_as_numpy, np.isnan),
    "notnull": _notnull,
    "clip": _clip,
    "astype": _astype,
    "round": _round,
}


def reduced(
    t: Trace, name: str, data: Value, dims: tuple[Hashable, ...], along: tuple[Hashable, ...], options: dict[str, Any]
) -> Value:
    if not isinstance(data, Array):
        return data.ask(partial(_by_xarray, name, dims, along, options))
    # xarray hands some reductions to Bottleneck or numbagg, which have their own dtypes and warnings. That
    # depends on its options and on how `dim` is spelled, so each spelling that reduces these dimensions is probed.
    spellings = [along, *[None] * (len(along) == len(dims))]
    probes = [partial(_by_xarray, name, dims, dim, options) for dim in spellings]
    axis, skipna = tuple(map(dims.index, along)), options.get("skipna")
    ddof = {"ddof": options["ddof"]} if "ddof" in options else {}
    if name == "count":
        result = _count(t, data, axis)
    elif name in ("any", "all") or data.dtype.kind not in "fc" or (skipna is not None and not skipna):
        result = t.perform(getattr(np, name), data, axis, **ddof)
    else:
        result = _as_probed(t, name, data, axis, ddof, probes)
    with expecting_errors():
        if any(probe(np.ones((2,) * data.ndim, data.dtype)).dtype != result.dtype for probe in probes):
            raise GraphBreak("xarray hands this reduction to a library that gives another dtype")
    return result


def _as_probed(
    t: Trace, name: str, data: Array, axis: tuple[int, ...], ddof: dict[str, Any], probes: Sequence[Any]
) -> Value:
    """Skips NaN, and handles overflow like the library that xarray calls, which the probes identify."""
    huge = np.full((2,) * data.ndim, np.finfo(data.dtype).max, data.dtype)
    infinite = np.resize(np.array([np.inf, -np.inf, -np.inf, np.inf], data.dtype), huge.shape)
    with expecting_errors(), np.errstate(all="ignore"):
        warns = {warns_of("over", probe, huge) or warns_of("invalid", probe, infinite) for probe in probes}
        is_wide = name in ("mean", "var", "std") and data.dtype == FLOAT32 and np.isfinite(probes[0](huge)).all()
    terms = _cast(t, FLOAT64, data) if is_wide else data  # numbagg accumulates in float64
    result = _skipping_nan(t, name, terms, axis, ddof, is_silent=warns != {True})
    if is_wide:
        with quietly(t.builder):
            result = _cast(t, FLOAT32, result)
    return t.perform(provided, t.perform(np.isfinite, result), result) if len(warns) > 1 else result


def _by_xarray(name: str, dims: Any, along: Any, options: dict[str, Any], data: Any) -> Any:
    return getattr(xr.Variable(dims, data), name)(along, **options).data


def _count(t: Trace, data: Array, axis: tuple[int, ...]) -> Value:
    return t.perform(np.sum, _notnull(t, data.dtype, data), axis)


def _skipping_nan(
    t: Trace, name: str, data: Array, axis: tuple[int, ...], ddof: dict[str, Any], *, is_silent: bool
) -> Value:
    """Where a slice holds only NaN, xarray gives NaN with no warning, except in `var` and `std`."""
    if name in ("var", "std"):
        with quietly(t.builder, is_silent):
            return t.perform(getattr(np, f"nan{name}"), data, axis, **ddof)
    if name in ("min", "max"):
        missing, beyond = t.perform(np.isnan, data), np.inf if name == "min" else -np.inf
        extreme = t.perform(getattr(np, name), t.perform(np.where, missing, beyond, data), axis)
        return t.perform(np.where, t.perform(np.all, missing, axis), np.nan, extreme)
    with quietly(t.builder, is_silent):
        total = t.perform(np.nanprod if name == "prod" else np.nansum, data, axis)
    if name != "mean":
        return total
    count = _count(t, data, axis)
    with quietly(t.builder):
        return t.perform(np.divide, total, count, dtype=data.dtype)
