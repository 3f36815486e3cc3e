"""Lists and long tuples, used in place as Python's own objects, so that aliases see every change."""

from __future__ import annotations

import functools
import operator
from types import NoneType

import numpy as np

from fuser_magic import platforms
from fuser_magic.backends.cpu.builder import Register
from fuser_magic.frontend.loops.boxing import SequenceLayout, boxed, checked_item, has_one_digit, has_type, is_immutable
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.function import Cause
from fuser_magic.frontend.loops.indexing import position_in
from fuser_magic.frontend.loops.values import Borrowed, Extent, Number, aliased, layout_of
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Value
from fuser_magic.runtime import c_api


def length_of(f: Flow, items: Borrowed) -> Register:
    return f.read(items.address, c_api.HEADER)


def _slot(f: Flow, items: Borrowed, position: Extent) -> Register:
    if items.kind is list and not platforms.has_gil():
        raise GraphBreak("it uses the items of a list, which with no GIL another thread could free meanwhile")
    first = f.read(items.address, c_api.LIST_ITEMS) if items.kind is list else items.address + c_api.TUPLE_ITEMS
    return first + position * 8


def _layouts(f: Flow, items: Borrowed) -> list[object]:
    """Those that were found in it, and those that the loop puts there."""
    is_nested = any(isinstance(layout, SequenceLayout) for layout in items.items)
    return list(dict.fromkeys([*items.items, *([] if is_nested else f.facts.about("stored", items.root))]))


def item_at(f: Flow, items: Borrowed, position: Extent) -> Value:
    f.is_beyond_regions = True
    item = checked_item(f, f.read(_slot(f, items, position)), _layouts(f, items))
    return item._replace(root=items.root) if isinstance(item, Borrowed) else aliased(item)


def get_from_list(f: Flow, items: Borrowed, index: Value) -> Value:
    return item_at(f, items, position_in(f, index, length_of(f, items)))


def _reference_for(f: Flow, items: Borrowed, value: Value) -> Register:
    if items.kind is not list:
        raise GraphBreak("a tuple cannot change")
    f.check_identity(value)
    if is_immutable(layout := layout_of(value)):
        f.facts.learn("stored", items.root, layout)
    f.is_beyond_regions = True
    return boxed(f, value, is_kept=True)


def set_in_list(f: Flow, items: Borrowed, index: Value, value: Value) -> None:
    """It replaces only a number or None, so no finalizer runs and no borrowed list is freed."""
    if not isinstance(value, Number):
        raise GraphBreak("it stores something other than a number in a list")
    position = position_in(f, index, length_of(f, items))
    old = f.read(slot := _slot(f, items, position))
    kinds = [NoneType, value.kind, *(layout for layout in _layouts(f, items) if isinstance(layout, type))]
    is_plain = functools.reduce(operator.or_, (has_type(f, old, kind) for kind in dict.fromkeys(kinds)))
    f.exit_if(~is_plain, "it replaces an item that is not a number", Cause.UNSUPPORTED)

    def replace() -> None:
        f.write(slot, _reference_for(f, items, value))
        if f.has_effect():
            f.logs_references = True
            f.log(items.address, old, -1 - position)
        else:
            f.call_c("Py_DecRef", old, is_void=True)

    if f.is_logging or value.kind not in (int, float):
        return replace()
    # A number that only the list refers to can take the new value, which saves freeing one and making another.
    f.check_identity(value)
    number = f.scalar(f.settled(value).register)
    is_unshared = f.read(old).equals(1) & has_type(f, old, value.kind)
    if value.kind is float:
        return f.either(is_unshared, lambda: f.write(old + c_api.HEADER, number), replace)
    fits = is_unshared & (number >= c_api.SHARED_INTS_END) & (number < c_api.ONE_DIGIT_END)
    can_take = f.variable(fits)
    with f.when(fits):
        can_take.set(has_one_digit(f, old))
    return f.either(can_take.get(), lambda: f.write(old + c_api.DIGIT, number.convert(np.uint32)), replace)


def append(f: Flow, items: Borrowed, value: Value) -> None:
    failed = f.call_c("PyList_Append", items.address, item := _reference_for(f, items, value))
    f.call_c("Py_DecRef", item, is_void=True)
    f.exit_if((failed & 1).differs(0), "there is no memory")
    f.work += 3
    if f.has_effect():
        f.log(items.address, 0, 0)
