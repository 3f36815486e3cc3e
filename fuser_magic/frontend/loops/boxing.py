"""Boxing and unboxing: between Python's objects and values. A compiled loop holds the GIL, and so may make objects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, Register
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.function import RESULT, Cause
from fuser_magic.frontend.loops.memory import computed, load, store
from fuser_magic.frontend.loops.values import (
    SCALARS,
    ArrayLayout,
    Borrowed,
    Composite,
    CompositeLayout,
    Layout,
    Number,
    Shaped,
    Strided,
    leaves_in,
    list_of,
    tuple_of,
)
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import class_of
from fuser_magic.frontend.trace.meta_arrays import takes_writes
from fuser_magic.frontend.trace.table import TABLE
from fuser_magic.frontend.trace.values import Guarded, Value
from fuser_magic.runtime import c_api
from fuser_magic.runtime.own_warnings import warnings_held

_LONGEST_STATIC_AXIS, _LONGEST_TUPLE = 4, 8
_ITEMS_SAMPLED, _DEEPEST_LISTS = 3, 3
_WORK_OF_A_CALL = 40
_LONGEST_CALL, _LONGEST_SIMPLE_CALL = 1 << 13, 64  # the work that the function itself may take
_OTHER_TYPE = "an object has another type than before"


class SequenceLayout(NamedTuple):
    kind: type
    items: tuple[Any, ...]


def layout_of_object(value: Any) -> Layout | None:
    """None for an object that stays static."""
    kind = class_of(value)
    if kind is np.ndarray:
        return _array_layout(value)
    if kind is range or (kind is tuple and len(value) <= _LONGEST_TUPLE):
        parts: Any = tuple(map(layout_of_object, value if kind is tuple else (value.start, value.stop, value.step)))
        return CompositeLayout(tuple_of if kind is tuple else range, parts) if all(parts) else None
    return kind if kind in SCALARS and (kind is not int or -(1 << 63) <= value < 1 << 63) else None


def _array_layout(array: Any) -> ArrayLayout | None:
    dtype, shape = array.dtype, array.shape
    if not (shape and dtype.type in SCALARS and dtype is np.dtype(dtype.type) and array.flags.aligned):
        return None
    strides, dense = [], dtype.itemsize
    for extent, stride in zip(shape[::-1], array.strides[::-1]):
        strides.append(stride if stride == dense else None)
        dense = dense * extent if strides[-1] and extent <= _LONGEST_STATIC_AXIS else None
    extents = tuple(extent if extent <= _LONGEST_STATIC_AXIS else None for extent in shape)
    return ArrayLayout(dtype, extents, tuple(strides[::-1]), takes_writes(array))


def layouts_of_items(items: Any, depth: int = 1) -> tuple[Any, ...]:
    """Of a few items at each end of a list or a tuple. Every load checks its own item."""
    found = []
    for item in (*items[:_ITEMS_SAMPLED], *items[-_ITEMS_SAMPLED:]):
        layout: Any = layout_of_object(item)
        if layout is None and (kind := class_of(item)) in (list, tuple) and depth < _DEEPEST_LISTS:
            layout = SequenceLayout(kind, layouts_of_items(item, depth + 1))
        found.append(layout)
    nested = [each for each in found if isinstance(each, SequenceLayout)]
    if nested:
        return (SequenceLayout(nested[0].kind, _sorted([item for each in nested for item in each.items])),)
    return _sorted([layout for layout in found if is_immutable(layout)])


def _sorted(layouts: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sorted(set(layouts), key=str))


def is_immutable(layout: Any) -> bool:
    if isinstance(layout, CompositeLayout):
        return layout.make is tuple_of and all(map(is_immutable, layout.parts))
    return isinstance(layout, type)


def unboxed(
    f: Flow, address: Register, layout: Any, sample: Any = None, adopt: Callable[..., Any] | None = None
) -> Value:
    """Of an object that is known to have the layout. `adopt` gives each array its owner."""
    if isinstance(layout, SequenceLayout):
        return Borrowed(layout.kind, address, layout.items)
    if isinstance(layout, ArrayLayout):
        assert adopt
        shape, strides = (
            tuple(f.read(f.read(address, field), 8 * axis) if n is None else n for axis, n in enumerate(known))
            for field, known in ((c_api.ARRAY_SHAPE, layout.shape), (c_api.ARRAY_STRIDES, layout.strides))
        )
        data = f.read(address, c_api.ARRAY_DATA)
        return Strided(layout.dtype, shape, sample.shape, data, strides, adopt(address), f.word(0), layout.is_writeable)
    if isinstance(layout, CompositeLayout):
        is_range, parts = layout.make is range, []
        samples = (sample.start, sample.stop, sample.step) if is_range else sample or [None] * len(layout.parts)
        for place, (part, like) in enumerate(zip(layout.parts, samples)):
            item = f.read(address, (c_api.HEADER if is_range else c_api.TUPLE_ITEMS) + 8 * place)
            parts.append(unboxed(f, item, part, like, adopt))
        return Composite(layout.make, tuple(parts))
    hint = float(sample) if isinstance(sample, int | np.integer) else None
    if layout is int:
        return Number(int, f.call_c("PyLong_AsLongLong", address), hint=hint)
    if layout is bool:
        return Number(bool, address.equals(f.pointer_to(True)))
    return Number(layout, load(f, address + c_api.HEADER, np.dtype(layout)), hint=hint)


def _type_of(layout: Any) -> type:
    return {CompositeLayout: tuple, ArrayLayout: np.ndarray}.get(type(layout)) or getattr(layout, "kind", layout)


def has_type(f: Flow, address: Register, kind: type) -> Register:
    return f.read(address, c_api.TYPE).equals(f.pointer_to(kind))


def checked_item(f: Flow, address: Register, layouts: Sequence[Any]) -> Value:
    """Unboxes an object that should have one of the layouts."""
    if not layouts:
        raise GraphBreak("the items of a list are not numbers")
    first, *others = layouts
    matches = has_type(f, address, _type_of(first))
    if others:
        return f.branch(matches, lambda: _contents(f, address, first), lambda: checked_item(f, address, others))
    f.exit_if(~matches, _OTHER_TYPE, Cause.UNSUPPORTED)
    return _contents(f, address, first)


def _contents(f: Flow, address: Register, layout: Any) -> Value:
    if isinstance(layout, CompositeLayout):
        f.exit_if(f.read(address, c_api.HEADER).differs(len(layout.parts)), _OTHER_TYPE, Cause.UNSUPPORTED)
        items = [f.read(address, c_api.TUPLE_ITEMS + 8 * place) for place in range(len(layout.parts))]
        return Composite(tuple_of, tuple(checked_item(f, item, [part]) for item, part in zip(items, layout.parts)))
    if layout is int:
        return Number(int, _int_at(f, address))
    if isinstance(layout, ArrayLayout):
        return _copy_of_result(f, address, layout)
    return unboxed(f, address, layout)


def has_one_digit(f: Flow, address: Register) -> Register:
    """Whether an int is positive and small enough to be read in place."""
    tag = c_api.one_digit_tag()
    return f.constant(0, bool) if tag is None else f.read(address, c_api.HEADER).equals(tag)


def _int_at(f: Flow, address: Register) -> Register:
    number = f.variable(f.word(0))

    def by_a_call() -> None:
        number.set(f.call_c("PyLong_AsLongLongAndOverflow", address, overflow := f.on_stack([0])))
        f.exit_if(f.read(overflow).differs(0), "an int outgrows 64 bits")

    def in_place() -> None:
        number.set(f.read(address, c_api.DIGIT, np.uint32).convert(INDEX))

    f.either(has_one_digit(f, address), in_place, by_a_call)
    return number.get()


def _copy_of_result(f: Flow, address: Register, layout: ArrayLayout) -> Strided:
    wanted = c_api.C_CONTIGUOUS | c_api.WRITEABLE
    is_other = (
        f.read(address, c_api.ARRAY_DTYPE).differs(f.pointer_to(layout.dtype))
        | f.read(address, c_api.ARRAY_RANK, np.int32).differs(len(layout.shape))
        | (f.read(address, c_api.ARRAY_FLAGS, np.int32) & wanted).differs(wanted)
    )
    f.exit_if(is_other, "a result is a view, or is not in C order", Cause.UNSUPPORTED)
    unknown = (None,) * len(layout.shape)
    like = np.broadcast_to(0, [extent or 8 for extent in layout.shape])
    layout = layout._replace(shape=unknown, strides=(*unknown[1:], layout.dtype.itemsize))
    return computed(f, unboxed(f, address, layout, like, lambda _: f.word(0)))


def boxed(f: Flow, value: Value, is_kept: bool = False) -> Register:
    """A new reference. An array is a read-only view of the loop's memory, or a copy if the object `is_kept`."""
    value = f.settled(value)
    if isinstance(value, Number):
        made = _boxed_number(f, value)
    elif isinstance(value, Strided):
        made = _boxed_array(f, value, is_kept)
    elif isinstance(value, Composite) and value.make in (tuple_of, list_of):
        kind, items = "Tuple" if value.make is tuple_of else "List", [boxed(f, part, is_kept) for part in value.parts]
        f.exit_if((made := f.call_c(f"Py{kind}_New", len(items))).equals(0), "there is no memory")
        for place, item in enumerate(items):
            f.call_c(f"Py{kind}_SetItem", made, place, item)
        return made
    elif value is None or type(value) is str or (is_kept and isinstance(value, Guarded)) or _is_dtype(value):
        f.call_c("Py_IncRef", made := f.pointer_to(value), is_void=True)
        return made
    else:
        raise GraphBreak("an argument is neither a number nor an array")
    f.exit_if(made.equals(0), "there is no memory")
    return made


def _is_dtype(value: Value) -> bool:
    return isinstance(value, np.dtype) or (isinstance(value, type) and value in SCALARS)


def _boxed_number(f: Flow, number: Number) -> Register:
    register = number.register if number.dtype.kind == "c" else f.scalar(number.register)
    if number.kind is complex:
        return f.call_c("PyComplex_FromDoubles", register.shuffle([0]), register.shuffle([1]))
    if number.is_python:
        maker = {bool: "PyBool_FromLong", int: "PyLong_FromLongLong", float: "PyFloat_FromDouble"}[number.kind]
        return f.call_c(maker, register.convert(INDEX) if number.kind is bool else register)
    store(f, data := f.on_stack([0, 0]), register)
    return f.call_c("PyArray_Scalar", data, f.pointer_to(number.dtype), 0)


def _boxed_array(f: Flow, array: Strided, is_kept: bool) -> Register:
    if is_kept and type(array.identity) is not int:
        raise GraphBreak("a list would share an array with a variable or with another array")
    f.call_c("Py_IncRef", dtype := f.pointer_to(array.dtype), is_void=True)
    layout = len(array.shape), f.on_stack(array.shape), f.on_stack(array.strides)
    view = f.call_c("PyArray_NewFromDescr", f.pointer_to(np.ndarray), dtype, *layout, array.data, 0, 0)
    if not is_kept:
        return view
    f.exit_if(view.equals(0), "there is no memory")
    copy = f.call_c("PyArray_NewCopy", view, 0)
    f.call_c("Py_DecRef", view, is_void=True)
    return copy


def sample_of(value: Value) -> Any:
    """An object of the same type, on which Python or NumPy can be asked the type of a result."""
    if isinstance(value, Number):
        return value.kind(1) if value.literal is None else value.literal
    if isinstance(value, Shaped):
        shape = [extent if isinstance(extent, int) else 0 for extent in value.shape]
        shape = [extent or max(*shape, 3) for extent in shape]
        sample = np.ones(shape, value.dtype)
        if len(shape) == 2 and value.dtype.kind in "fc":
            sample += np.eye(shape[0], shape[1])  # so that it is positive definite
        sample.flags.writeable = False
        return sample
    if isinstance(value, Composite) and value.make in (tuple_of, list_of):
        return value.make(*map(sample_of, value.parts))
    if value is None or type(value) is str or _is_dtype(value):
        return value
    raise GraphBreak("an argument is neither a number nor an array")


def _call_with(function: Callable[..., Any], keywords: Sequence[str], *args: Any) -> Any:
    return function(*args[: -len(keywords)], **dict(zip(keywords, args[-len(keywords) :])))


def _tried(function: Callable[..., Any], samples: Sequence[Any]) -> Any:
    """A warning about the samples is not the user's, and one about any arguments is Python's to give."""
    with warnings_held() as caught:
        result = function(*samples)
    if caught:
        raise GraphBreak("NumPy may warn of this call")
    return result


def call_python(f: Flow, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    """Calls a function that has no effects, on boxed arguments. If it raises, or NumPy would warn, the loop exits."""
    callee = functools.partial(_call_with, function, tuple(kwargs)) if kwargs else function
    arguments = Composite(tuple_of, (*args, *kwargs.values()))
    is_simple = isinstance(function, BuiltinFunctionType)  # an operator, or a function of `math`
    with expecting_errors(), np.errstate(all="ignore"):
        layout = layout_of_object(callee(*sample_of(arguments)) if is_simple else _tried(callee, sample_of(arguments)))
    if layout is None or getattr(layout, "make", None) is range:
        raise GraphBreak("its result is neither a number nor an array")
    for array in (part for part in leaves_in(arguments) if isinstance(part, Shaped)):
        f.largest = max(f.largest, array.typical_size)
        for extent in array.shape:
            f.exit_if(f.word(extent).equals(0), "NumPy may warn of an empty array")
    f.hasten_poll(_LONGEST_SIMPLE_CALL if is_simple else _LONGEST_CALL)
    f.calls_python, f.is_beyond_regions = True, f.is_beyond_regions or function not in TABLE
    f.work += _WORK_OF_A_CALL
    result = f.call_c("PyObject_CallObject", f.pointer_to(callee), packed := boxed(f, arguments))
    f.call_c("Py_DecRef", packed, is_void=True)
    with f.when(result.equals(0), rare=True):
        is_error = f.call_c("PyErr_ExceptionMatches", f.pointer_to(Exception), result=np.dtype(np.int32))
        with f.when(is_error.differs(0)):  # the caller raises any other, such as a signal handler's SystemExit
            f.call_c("PyErr_Clear", is_void=True)
    f.exit_if(result.equals(0), "a call raises or warns")
    f.call_c("PyList_SetItem", f.object(RESULT), 0, result)  # which owns the result until the next
    return checked_item(f, result, [layout])
