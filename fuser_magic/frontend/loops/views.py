"""Views that functions make: transposes, flips and reshapes."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser_magic.frontend.loops.arithmetic import as_index, constant
from fuser_magic.frontend.loops.elementwise import same_extent
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.indexing import get_item
from fuser_magic.frontend.loops.memory import in_memory, is_one, product
from fuser_magic.frontend.loops.values import Composite, Extent, Lazy, Strided, list_of, tuple_of
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Value

_LONGEST_AXIS = 1 << 31  # so that a product of two extents cannot overflow


def _array(f: Flow, value: Value) -> Strided:
    if not isinstance(value, Strided | Lazy):
        raise GraphBreak("it takes a view of something other than an array")
    return in_memory(f, value)


def transposed(f: Flow, source: Value, /) -> Strided:
    array = _array(f, source)
    return replace(array, shape=array.shape[::-1], hints=array.hints[::-1], strides=array.strides[::-1], identity=None)


def flipped(f: Flow, source: Value, /, axis: Value = None) -> Value:
    rank, along = len((array := _array(f, source)).shape), getattr(axis, "literal", None)
    if axis is not None and (type(along) is not int or not -rank <= along < rank):
        raise GraphBreak("the axis is not one constant")
    steps = (constant(f, -1) if along in (None, number, number - rank) else None for number in range(rank))
    return get_item(f, array, Composite(tuple_of, tuple(Composite(slice, (None, None, step)) for step in steps)))


def reshaped(f: Flow, source: Value, /, *shape: Value) -> Strided:
    """Of an array in C order, for which it is a view."""
    array = _array(f, source)
    if len(shape) == 1 and getattr(shape[0], "make", None) in (tuple_of, list_of):
        shape = shape[0].parts
    asked = [as_index(f, extent) for extent in shape]
    given = [extent for extent in asked if extent.literal != -1]
    if not asked or len(asked) - len(given) > 1 or sum(extent.literal is None for extent in given) > 2:
        raise GraphBreak("the new shape is not compiled")
    for extent, stride, dense in zip(array.shape, array.strides, _dense_strides(array, array.shape)):
        if not is_one(extent):
            f.exit_if(f.word(stride).differs(dense), "the array is not contiguous")
    for number in given:
        f.exit_if((number.register < 1) | (number.register >= _LONGEST_AXIS), "an extent is out of range")
    extents: list[Extent] = [each.register if each.literal is None else each.literal for each in given]
    hints, size, known = [each.hint or 1.0 for each in given], product(array.shape), product(extents)
    if len(given) < len(asked):
        rest = (
            size // known
            if isinstance(size, int) and isinstance(known, int)
            else f.word(size).truncated_quotient(known)
        )
        place = next(place for place, each in enumerate(asked) if each.literal == -1)
        extents.insert(place, rest)
        hints.insert(place, array.typical_size / math.prod(hints))
    same_extent(f, size, product(extents))
    strides = _dense_strides(array, tuple(extents))
    return replace(array, shape=tuple(extents), hints=tuple(hints), strides=strides, identity=None)


def raveled(f: Flow, source: Value, /) -> Strided:
    return reshaped(f, source, constant(f, -1))


def _dense_strides(array: Strided, shape: tuple[Extent, ...]) -> tuple[Extent, ...]:
    return tuple(product(shape[axis + 1 :]) * array.dtype.itemsize for axis in range(len(shape)))


def as_column(f: Flow, vector: Value) -> Value:
    if len((array := _array(f, vector)).shape) != 1:
        raise GraphBreak("an outer product is compiled for vectors")
    return get_item(f, array, Composite(tuple_of, (..., None)))
