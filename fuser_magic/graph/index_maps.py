"""Index maps: which element of an operand each iteration of its reader uses."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias


class AxisIndex(NamedTuple):
    """An operand's axis is read at `start + step * i`, as `i` runs along the reader's `axis`."""

    axis: int
    start: int = 0
    step: int = 1
    whole: bool = True  # the two axes are one and the same
    exact: bool = True  # if not, the formula holds only piecewise, as in a roll
    others: tuple[tuple[int, int], ...] = ()  # after a reshape, more (axis, step) pairs that move along it


IndexMap: TypeAlias = tuple[AxisIndex | None, ...]
"""One entry per axis of an operand; None where it follows no axis of the reader."""


def inexact(axis: int, start: int = 0, others: tuple[tuple[int, int], ...] = ()) -> AxisIndex:
    return AxisIndex(axis, start, whole=False, exact=False, others=others)


def identity_map(rank: int) -> IndexMap:
    return tuple(map(AxisIndex, range(rank)))


def same_axes(shape: tuple[int, ...]) -> IndexMap:
    """The identity map, except that an axis of extent 1 is always read at 0."""
    return tuple(AxisIndex(axis) if extent > 1 else None for axis, extent in enumerate(shape))


def compose(outer: IndexMap, inner: IndexMap) -> IndexMap:
    """From a reader to an operand of its operand: `outer` is the first hop, and `inner` the second."""
    return tuple(entry and _follow(outer, entry) for entry in inner)


def _follow(outer: IndexMap, entry: AxisIndex) -> AxisIndex | None:
    via = outer[entry.axis]
    if via is None or entry.whole:
        return via
    others = [(axis, step * entry.step) for axis, step in via.others]
    for between, scale in entry.others:
        if other := outer[between]:
            others += [(axis, step * scale) for axis, step in ((other.axis, other.step), *other.others)]
    start, step = entry.start + entry.step * via.start, entry.step * via.step
    return AxisIndex(via.axis, start, step, False, entry.exact and via.exact, tuple(others))
