"""Reading and assigning by index: slices, elements, masks and integer arrays."""

from __future__ import annotations

import operator
import types

import numpy as np

from fuser_magic.capture.abstract.memory import Existing
from fuser_magic.capture.abstract.table import operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import (
    Array,
    Host,
    Parts,
    Selection,
    Stop,
    Trivial,
    Value,
    current,
    foreseeing,
    leaves,
)
from fuser_magic.capture.operations.ufuncs import blended, converted
from fuser_magic.graph.nodes import BOOL, INT64, Node

FAMILY = "Indexing"
_WHOLE = slice(None)


def _is_integer(value: Value) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _parts_of(t: Trace, key: Value) -> list[Value]:
    """The index for each axis. Lists become arrays, and whatever is neither an array nor a basic index stops."""
    parts = [
        t.array(part) if isinstance(part, list | tuple) else part for part in (key if isinstance(key, tuple) else [key])
    ]
    parts = [t.host.known(p) if isinstance(p, Host) and not _is_integer(p.value) else p for p in parts]
    for part in parts:
        basics = [] if isinstance(part, Array) else leaves(current(part))
        if not all(_is_integer(leaf) or isinstance(leaf, types.NoneType | types.EllipsisType) for leaf in basics):
            raise Stop("an index is not an integer, a slice or an array, or is computed from an array")
    return parts


def _is_element(a: Array, key: list[Value]) -> bool:
    return len(key) == a.ndim and all(_is_integer(current(part)) for part in key)


def _is_in_memory(a: Array) -> bool:
    return isinstance(a.memory, Existing) and type(a.memory.host.value) is np.ndarray


def _sliced(t: Trace, a: Array, key: list[Value]) -> Array:
    """An index that is a variable stays one where the array exists: the plan then makes the view on each run."""
    if _is_in_memory(a) and any(isinstance(leaf, Host) and not leaf.fixed for leaf in leaves(key)):
        view: Array = t.lift(t.host.call(operator.getitem, t.on_host(a), tuple(key)))
        return view
    return t.view(a, operator.itemgetter(t.host.known(tuple(key))))


@operation(FAMILY, operator.getitem)
def getitem(t: Trace, a: Value, key: Value) -> Value:
    if isinstance(a, Selection):
        raise Stop(a.why)
    if not isinstance(a, Array):
        raise Stop(f"it indexes a {type(current(a)).__name__}")
    parts = _parts_of(t, key)
    if any(isinstance(part, Array) for part in parts):
        return _advanced(t, a, parts)
    if not _is_element(a, parts):
        return _sliced(t, a, parts)
    if _is_in_memory(a):
        assert isinstance(a.memory, Existing)
        t.accesses.peek(a.memory, a.ghost)
        return t.host.call(operator.getitem, t.on_host(a), tuple(parts))
    return t.new(_sliced(t, a, [*parts, ...]).parts, scalar=True, counts=False)


def _split_at_arrays(t: Trace, a: Array, key: list[Value]) -> tuple[Array, int, list[Array]]:
    """Applies the slices of a key. Returns that view, the axis at which the index arrays apply, and those arrays."""
    places = [place for place, part in enumerate(key) if isinstance(part, Array)]
    first, last = places[0], places[-1] + 1
    if len(places) != last - first or any(not isinstance(part, slice) for part in key[:first]):
        raise Stop("its index arrays are apart, or follow something other than slices")
    arrays, after = key[first:last], key[last:]
    if first and any(_is_integer(current(part)) for part in after):
        raise Stop("it mixes slices, index arrays and integers")
    taken = sum(array.ndim if array.dtype == BOOL else 1 for array in arrays)
    basic = [*key[:first], *[_WHOLE] * taken, *after]
    if first + taken > a.ndim or a.is_scalar or not taken:
        raise Stop("it has too many indices")
    is_whole = len(basic) <= a.ndim and all(isinstance(part, slice) and part == _WHOLE for part in basic)
    return a if is_whole else _sliced(t, a, basic), first, arrays


def _mask_of(view: Array, axis: int, arrays: list[Array]) -> Node:
    if axis or len(arrays) > 1 or arrays[0].shape != view.shape[: arrays[0].ndim]:
        raise Stop("a mask fuses only on its own, over the leading axes")
    return arrays[0].node


def _advanced(t: Trace, a: Array, key: list[Value]) -> Value:
    view, axis, arrays = _split_at_arrays(t, a, key)
    if any(array.dtype == BOOL for array in arrays):
        return Selection(t, t.new(view.parts), _mask_of(view, axis, arrays), t.step)
    if any(not np.can_cast(array.dtype, INT64) for array in arrays):
        raise Stop("an index array does not hold signed integers, or small unsigned ones")
    if axis:
        view = np.moveaxis(view, range(axis, axis + len(arrays)), range(len(arrays)))  # type: ignore[call-overload]
    rest = [abs(stride) for extent, stride in list(zip(view.shape, view.ghost.strides))[len(arrays) :] if extent > 1]
    if rest != sorted(rest, reverse=True) or not all(
        array.ndim < 2 or array.ghost.flags.c_contiguous for array in arrays
    ):
        raise Stop("the table or the indices are not in C order")
    with foreseeing():
        rank = len(np.broadcast_shapes(*(array.shape for array in arrays)))
    indices = [t.builder.cast(array.node, INT64) for array in arrays]
    if not rank and any(array.is_scalar for array in arrays) and view.ndim > len(arrays):
        raise Stop("the index is computed from an array")  # and the result would be a view
    result = t.new(tuple(t.may_fail(t.builder.lookup(part, indices)) for part in view.parts), scalar=True)
    return np.moveaxis(result, range(rank), range(axis, axis + rank)) if axis else result  # type: ignore[call-overload]


@operation(FAMILY, operator.setitem)
def setitem(t: Trace, a: Value, key: Value, value: Value) -> None:
    if not isinstance(a, Array):
        raise Stop(a.why if isinstance(a, Selection) else f"it assigns into a {type(current(a)).__name__}")
    parts = _parts_of(t, key)
    if _is_element(a, parts):
        raise Trivial("it assigns a single element")
    if not any(isinstance(part, Array) for part in parts):
        target = _sliced(t, a, parts)
        target.label = target.label or a.label
        t.write(target, blended(t, None, _assigned(t, value, target, target.shape), target))
        return
    target, axis, arrays = _split_at_arrays(t, a, parts)
    if arrays[0].dtype != BOOL:
        raise Stop("assignment through integer arrays does not fuse")
    selected = Selection(t, target, _mask_of(target, axis, arrays), t.step)
    if not isinstance(value, Selection):
        new = _assigned(t, value, target, selected.trailing, strict=True)
    elif value.mask is selected.mask and value.values.shape == target.shape:
        new = converted(t, value.values, target.dtype, selected.chosen)
    else:
        raise Stop("it assigns a selection by one mask to a selection by another")
    t.write(target, blended(t, selected.chosen, new, target))


def _assigned(t: Trace, value: Value, target: Array, shape: tuple[int, ...], *, strict: bool = False) -> Parts:
    """`value` in the target's dtype, fit to be broadcast to `shape`."""
    if isinstance(value, tuple | list | Selection):
        value = t.array(value)
        if not np.can_cast(value.dtype, target.dtype) and target.dtype.kind != "f":
            raise Stop("NumPy checks each item of the list")
    is_number = not isinstance(value, Array) or value.is_scalar
    if is_number and target.dtype.kind in "iu" and type(current(value)) is not int:
        if not np.can_cast(value.dtype if isinstance(value, Array) else t.dtype_of(value), target.dtype):
            raise Stop("NumPy checks that the number fits the target")
    parts = converted(t, value, target.dtype)
    own = parts[0].shape
    spare = 0 if strict else max(len(own) - len(shape), 0)
    with foreseeing():
        if set(own[:spare]) - {1} or np.broadcast_shapes(own[spare:], shape) != shape:
            raise Stop("the value does not fit the target")
    return tuple(t.builder.reshape(part, own[spare:]) for part in parts)


@operation(FAMILY, "fill")
def fill(t: Trace, a: Array, value: Value) -> None:
    t.write(a, blended(t, None, _assigned(t, value, a, (), strict=True), a))


@operation(FAMILY, np.take, "take")
def take(t: Trace, a: Array, indices: Array, axis: int | None = None) -> Value:
    if axis not in (0, None) or indices.dtype == BOOL or not indices.ndim:
        raise Stop("it fuses along the first axis only")
    return (a if axis == 0 else t.apply(np.ravel, a))[indices]
