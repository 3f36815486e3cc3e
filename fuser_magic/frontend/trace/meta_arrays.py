"""Meta arrays: ndarrays with no memory, on which NumPy itself works out the shape, strides and overlap of views."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable

import numpy as np

from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import MetaArray
from fuser_magic.graph.nodes import DType, Shape, ViewIndex
from fuser_magic.program.printer import printed_as
from fuser_magic.runtime.addresses import array_at
from fuser_magic.runtime.c_api import WRITEABLE

MOST_OVERLAP_WORK = 10_000  # for `np.shares_memory`, whose problem is hard in general
_NOWHERE = 1 << 20


def make_meta(shape: Shape, dtype: DType, strides: Shape, address: int = _NOWHERE) -> MetaArray:
    return array_at(address, shape, dtype, strides)


def address_of(meta: MetaArray) -> int:
    return int(meta.__array_interface__["data"][0])


def is_writeable(array: MetaArray) -> bool:
    """Reading `flags.writeable` would warn for a result of `np.broadcast_arrays`."""
    return bool(array.flags.num & WRITEABLE)


@printed_as(f"({WRITEABLE} <= {{0}}.flags.num < {2 * WRITEABLE})")
def takes_writes(array: MetaArray) -> bool:
    """Whether it is writeable and has no higher flag, such as the one that makes NumPy warn of a write."""
    return WRITEABLE <= array.flags.num < 2 * WRITEABLE


def element_strides(meta: MetaArray) -> Shape:
    return tuple(stride // meta.itemsize if extent > 1 else 0 for extent, stride in zip(meta.shape, meta.strides))


def elements_of(meta: MetaArray) -> Hashable:
    """A key that is equal for views of the same elements in the same order."""
    return address_of(meta), meta.shape, meta.dtype, element_strides(meta)


class Overlap(enum.Enum):
    DISJOINT = enum.auto()
    IDENTICAL = enum.auto()
    PARTIAL = enum.auto()


def overlap_of(first: MetaArray, second: MetaArray) -> Overlap:
    try:
        if not np.shares_memory(first, second, MOST_OVERLAP_WORK):  # type: ignore[arg-type]
            return Overlap.DISJOINT
    except np.exceptions.TooHardError:
        return Overlap.PARTIAL
    return Overlap.IDENTICAL if elements_of(first) == elements_of(second) else Overlap.PARTIAL


def overlaps_itself(meta: MetaArray) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, element_strides(meta)), meta.shape)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def view_map_of(view_of: Callable[[MetaArray], MetaArray], shape: Shape) -> tuple[ViewIndex, ...]:
    """The index map of a view, found by taking it of a meta array whose addresses encode its indices."""
    radices = tuple(2 * extent for extent in shape)
    weights = tuple(int(np.prod(radices[axis + 1 :], dtype=object)) for axis in range(len(shape)))
    if shape and weights[0] * radices[0] >= 1 << 62:
        raise GraphBreak("the array has too many axes")
    view = view_of(make_meta(shape, np.dtype(np.uint8), weights))

    def index_at(offset: int) -> list[int]:
        return [offset // weight % radix for weight, radix in zip(weights, radices)]

    first = address_of(view) - _NOWHERE
    view_map = [ViewIndex(None, start) for start in index_at(first)]
    for axis, stride in enumerate(element_strides(view)):
        for source, (position, view_index) in enumerate(zip(index_at(first + stride), view_map)):
            if position != view_index.start:
                if view_index.axis is not None:
                    raise GraphBreak("the view reads one axis of a computed array along several of its own")
                view_map[source] = ViewIndex(axis, view_index.start, position - view_index.start)
    return tuple(view_map)
