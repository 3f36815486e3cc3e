"""An array with a shape and a dtype but no elements, on which xarray can do all of its own work at no cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from fuser_magic.frontend.interop.labels import NeedsAligning
from fuser_magic.graph.nodes import DType, Shape

_ELEMENTWISE = np.where, np.clip, np.round, np.around, np.astype, np.zeros_like, np.ones_like, np.full_like
_VIEWS = np.transpose, np.moveaxis, np.broadcast_to
_REDUCTIONS = (
    *(np.sum, np.prod, np.mean, np.var, np.std, np.min, np.max, np.any, np.all),
    *(np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmin, np.nanmax),
)
_WHOLE = slice(None)


class Placeholder(NDArrayOperatorsMixin):
    real = imag = None  # xarray takes nothing for an array that lacks these

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.is_silent = False  # it was computed where floating-point errors are ignored

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the values are needed")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Sequence[Any] = ()) -> Any:
        if method != "__call__" or not all(
            isinstance(arg, Placeholder | np.ndarray) or np.isscalar(arg) for arg in args
        ):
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
                raise NeedsAligning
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
    return np.broadcast_shapes(
        *(operand.shape for operand in operands if isinstance(operand, Placeholder | np.ndarray))
    )


def _computed(function: Any, shape: Shape, args: Sequence[Any], kwargs: dict[str, Any]) -> Placeholder:
    """NumPy says what the dtype is."""
    is_silent = np.geterr()["invalid"] == "ignore"
    with np.errstate(all="ignore"):
        sample = function(*map(_sample, args), **{key: _sample(value) for key, value in kwargs.items()})
    result = Placeholder(shape, sample.dtype)
    result.is_silent = is_silent
    return result
