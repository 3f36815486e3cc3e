"""How the axes of an operand line up with the loops of whatever reads it."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias


class Link(NamedTuple):
    """Says that an operand's axis is read at `start + step * i`, as `i` runs along the reader's `axis`."""

    axis: int
    start: int = 0
    step: int = 1
    whole: bool = True  # the two axes are one and the same
    exact: bool = True  # otherwise this holds only for stretches, as in a roll: good for estimates alone
    others: tuple[tuple[int, int], ...] = ()  # after a reshape, more (axis, step) pairs that move along it


Links: TypeAlias = tuple[Link | None, ...]
"""One entry per axis of an operand; None where it follows no axis of the reader."""


def roughly(axis: int, start: int = 0, others: tuple[tuple[int, int], ...] = ()) -> Link:
    return Link(axis, start, 1, whole=False, exact=False, others=others)


def same_axes(shape: tuple[int, ...]) -> Links:
    """An axis of extent 1 is always read at 0, whatever it is lined up with."""
    return tuple(Link(axis) if extent > 1 else None for axis, extent in enumerate(shape))


def compose(outer: Links, inner: Links) -> Links:
    """Links to an operand of an operand: `outer` leads to the one between, and `inner` on from there."""
    return tuple(link and _follow(outer, link) for link in inner)


def _follow(outer: Links, link: Link) -> Link | None:
    via = outer[link.axis]
    if via is None or link.whole:
        return via
    others = [(axis, step * link.step) for axis, step in via.others]
    for between, scale in link.others:
        if other := outer[between]:
            others += [(axis, step * scale) for axis, step in ((other.axis, other.step), *other.others)]
    start, step = link.start + link.step * via.start, link.step * via.step
    return Link(via.axis, start, step, False, link.exact and via.exact, tuple(others))
