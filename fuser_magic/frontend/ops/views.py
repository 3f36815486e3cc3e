"""Views, and queries of shape and dtype. NumPy itself computes each view's layout, on a meta array."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.copies import flatten
from fuser_magic.frontend.ops.operands import copy_of, remasked
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.meta_arrays import make_meta
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Method, Property, Selection, Value, kind_of
from fuser_magic.frontend.trace.view_paths import Component, Reshaped

FAMILY = "Views"


def _viewing(function: Any, t: Trace, a: Array, /, *args: Any, **kwargs: Any) -> Array:
    if not a.ndim and function not in (np.broadcast_to, np.expand_dims):
        raise GraphBreak("it takes a view of an array with no axes")
    return t.view(a, lambda array: function(array, *args, **kwargs))


def _splitting(function: Any, t: Trace, a: Array, /, *args: Any, **kwargs: Any) -> Any:
    with expecting_errors():
        pieces = function(a.meta, *args, **kwargs)
    if len(pieces) > 64 or not all(isinstance(piece, np.ndarray) for piece in pieces):
        raise GraphBreak("it makes more than 64 pieces")

    def piece(place: int, array: Any) -> Any:
        return function(array, *args, **kwargs)[place]

    return type(pieces)(t.view(a, partial(piece, place)) for place in range(len(pieces)))


for _function in (
    *(np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.squeeze, np.expand_dims, np.broadcast_to, np.diagonal),
    *(np.flip, np.fliplr, np.flipud, np.rot90, np.matrix_transpose, np.lib.stride_tricks.sliding_window_view),
    *(Method(np.ndarray, name) for name in ("transpose", "swapaxes", "squeeze", "diagonal")),
    *(Property("T"), Property("mT")),
):
    operation(FAMILY, _function)(partial(_viewing, _function))
for _function in np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit:
    operation("Splitting and concatenating", _function)(partial(_splitting, _function))


def _at_least(function: Any, t: Trace, a: Array, /) -> Array:
    return t.view(a, function)


for _function in np.atleast_1d, np.atleast_2d, np.atleast_3d:
    operation(FAMILY, _function)(partial(_at_least, _function))


@operation(FAMILY, np.reshape)
def reshape(t: Trace, a: Array, /, shape: Any) -> Array:
    if shape is None or not a.size:
        raise GraphBreak("the array is empty, or has no new shape")
    with expecting_errors():
        shape = make_meta(a.shape, a.dtype, (0,) * a.ndim).reshape(shape).shape
    try:
        np.reshape(a.meta, shape, copy=False)
    except ValueError:
        a = copy_of(t, a, a.dtype, "C")
    return t.view(a, operator.methodcaller("reshape", shape), Reshaped(shape))


@operation(FAMILY, "reshape")
def reshape_method(t: Trace, a: Array, shape: Any, /, *more: Any) -> Array:
    return reshape(t, a, (shape, *more) if more else shape)


@operation(FAMILY, np.ravel, "ravel")
def ravel(t: Trace, a: Array) -> Array:
    return reshape(t, a, -1) if a.meta.flags.c_contiguous else flatten(t, a)


def _component(place: int, t: Trace, a: Value) -> Value:
    name = ("real", "imag")[place]
    if isinstance(a, Selection):
        return remasked(_component(place, t, a.values), a)
    if kind_of(a) in NUMBERS:
        return t.guards.call(getattr, a, name)
    a = t.array(a)
    if a.dtype.kind != "c":
        if place:
            raise GraphBreak("it takes the imaginary part of a real array")
        return a
    if a.is_scalar:
        return t.new(a.parts[place], scalar=True, counts=False)
    return t.view(a, Property(name), Component(place))


operation("Complex numbers", np.real, Property("real"))(partial(_component, 0))
operation("Complex numbers", np.imag, Property("imag"))(partial(_component, 1))


def _attribute(name: str, t: Trace, a: Array) -> Value:
    answer = getattr(a.meta, name)
    if name == "shape":
        return tuple(map(t.guards.fixed, answer))
    return t.guards.fixed(answer) if name in ("size", "nbytes") else answer


for _name in "shape", "ndim", "size", "dtype", "itemsize", "nbytes":
    operation("", Property(_name))(partial(_attribute, _name))
for _name in "shape", "ndim", "size":
    operation("", getattr(np, _name))(partial(_attribute, _name))
