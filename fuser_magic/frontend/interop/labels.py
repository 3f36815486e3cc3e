"""Labelled arrays. On each run the library computes a result's labels itself, on label templates with no data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from fuser_magic.frontend.interop.wrapper import Wrapper, check_no_pending_stores, reductions_in
from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ResumableBreak
from fuser_magic.frontend.trace.classes import class_of, is_plain
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.table import TABLE, Operation, name_of
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Value
from fuser_magic.graph.nodes import DType, Shape
from fuser_magic.program.ir import Call
from fuser_magic.runtime.own_warnings import warnings_held

ALIGNING = "the operands' labels differ, and the library must align them"
_ELEMENTWISE = np.where, np.clip, np.round, np.around, np.astype, np.zeros_like, np.ones_like, np.full_like
_VIEWS = np.transpose, np.moveaxis, np.broadcast_to
_REDUCTIONS = reductions_in(np)
_WHOLE = slice(None)
_TEMPLATE_SECONDS = 80e-6  # what a call on templates adds, on average, to the overhead that the library has anyway


class Labelled(Wrapper):
    """An array with labels. `data` has its values, and `template` is a library object with everything else."""

    @cached_property
    def data(self) -> Any:
        data = self.existing_data()
        if not data.label:
            data.label = self.label
        return data

    @cached_property
    def template(self) -> Guarded:
        raise NotImplementedError

    def existing_data(self) -> Any:
        raise NotImplementedError

    def filled(self, data: Value) -> Call:
        """The call that builds the library's object around `data`."""
        raise NotImplementedError

    def rebuild(self, real: Realise) -> Value:
        data = real(self.data)
        return data if self.trace.dry and isinstance(self.data, Array) else self.filled(data)

    def take_name(self, name: str, is_inner: bool) -> None:
        super().take_name(name, is_inner)
        if not self.guarded:
            self.trace.name(self.data, name, is_inner=is_inner)

    def check_arguments(self, rule: Callable[..., Value], function: Any, /, *args: Value, **kwargs: Value) -> None:
        """Refuses an argument that the function's rule has no parameter for."""
        try:
            inspect.signature(rule).bind(self.trace, *args, **kwargs)
        except TypeError:
            self.refuse(function)


def data_of(value: Value) -> Value:
    return value.data if isinstance(value, Labelled) else value


def call_on_templates(t: Trace, function: Any, /, *args: Value, **kwargs: Value) -> Guarded:
    """Calls a function on label templates, during capture and again before each run of the kernels."""
    check_no_pending_stores(t)
    guards = t.guards
    t.extra_seconds -= _TEMPLATE_SECONDS
    if t.accesses.writes and any(guards.ask(_has_rich_attrs, each) for each in t.wrappers):
        raise ResumableBreak("the work before it writes to an array, which `attrs` may hold")
    with warnings_held() as caught:
        result = guards.call_late(_outcome, function, args, tuple(kwargs.items()))
    if issubclass(result.kind, Exception):
        guards.hoist_late_guards()  # so that the refusal lasts only as long as its cause
    if result.kind is _NeedsAligning:
        raise GraphBreak(ALIGNING)
    if issubclass(result.kind, TypeError | AttributeError):  # the templates themselves may have caused it
        raise GraphBreak(f"the library cannot do `{name_of(function)}` here without the data")
    if issubclass(result.kind, Exception) or caught:
        problem = result.kind.__name__ if issubclass(result.kind, Exception) else "a warning"
        raise ExpectedError(f"the library raises or warns in `{name_of(function)}` ({problem})")
    return result


def _has_rich_attrs(labelled: Any) -> bool:
    return not all(is_plain(class_of(value)) for value in getattr(labelled, "attrs", {}).values())


def _outcome(function: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    try:
        with np.errstate(all="raise"):
            return function(*args, **dict(kwargs))
    except Exception as error:
        return error.with_traceback(None)


def provided(condition: Any, value: Any) -> Any:
    """Returns `value`. If a kernel finds the condition false anywhere, the work falls back to the library."""
    return value


def _provided(t: Trace, condition: Array, value: Array) -> Array:
    return t.new(t.checked(condition.node, value.node), [value], scalar=value.is_scalar)


TABLE[provided] = Operation("", _provided, is_exact=True)


class _NeedsAligning(Exception):
    """Raised when the library indexes a placeholder, as it does to align labels."""


class Placeholder(NDArrayOperatorsMixin):
    """The data of xarray's label templates: a duck array with a shape and a dtype but no elements."""

    real = imag = None  # xarray recognises a duck array by these attributes

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.is_silent = False  # whether xarray computed it with floating-point errors ignored

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the values are needed")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Sequence[Any] = ()) -> Any:
        if method != "__call__" or not all(isinstance(a, Placeholder | np.ndarray) or np.isscalar(a) for a in args):
            return NotImplemented
        result = _computed(ufunc, _common_shape(args), args, {})
        for target in out:
            target.is_silent = result.is_silent
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is np.result_type:
            return function(*map(_sample, args))
        if function in _VIEWS:
            return Placeholder(function(self._meta(), *args[1:], **kwargs).shape, self.dtype)
        if function in _ELEMENTWISE:
            return _computed(function, _common_shape([*args, *kwargs.values()]), args, kwargs)
        if function not in _REDUCTIONS or len(args) > 1 or kwargs.get("keepdims"):
            return NotImplemented
        axes = range(self.ndim) if kwargs.get("axis") is None else normalize_axis_tuple(kwargs["axis"], self.ndim)
        return _computed(function, tuple(n for axis, n in enumerate(self.shape) if axis not in axes), args, kwargs)

    def __getitem__(self, key: Any) -> Placeholder:
        for part in key if isinstance(key, tuple) else [key]:
            if not (part is None or part is ... or (isinstance(part, slice) and part == _WHOLE)):
                raise _NeedsAligning
        return Placeholder(self._meta()[key].shape, self.dtype)

    def transpose(self, *axes: Any) -> Placeholder:
        return Placeholder(self._meta().transpose(*axes).shape, self.dtype)

    def astype(self, dtype: Any, **options: Any) -> Placeholder:
        return _computed(np.ndarray.astype, self.shape, (self, dtype), options)

    def round(self, decimals: int = 0) -> Placeholder:
        return _computed(np.round, self.shape, (self, decimals), {})

    def _meta(self) -> Any:
        return np.broadcast_to(False, self.shape)


def _sample(value: Any) -> Any:
    return np.ones((2,) * value.ndim, value.dtype) if isinstance(value, Placeholder) else value


def _common_shape(operands: Sequence[Any]) -> Shape:
    return np.broadcast_shapes(*(a.shape for a in operands if isinstance(a, Placeholder | np.ndarray)))


def _computed(function: Any, shape: Shape, args: Sequence[Any], kwargs: dict[str, Any]) -> Placeholder:
    """Finds the result's dtype by calling the function on small samples."""
    is_silent = np.geterr()["invalid"] == "ignore"
    with np.errstate(all="ignore"):
        sample = function(*map(_sample, args), **{key: _sample(value) for key, value in kwargs.items()})
    result = Placeholder(shape, sample.dtype)
    result.is_silent = is_silent
    return result
