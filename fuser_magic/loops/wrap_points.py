"""Finds the place where a vector wraps around, so that two masked loads can stand in for a gather."""

from __future__ import annotations

from typing import NamedTuple

from fuser_magic.symbolic import Atom, Compound, Index, Indicator, Lane, lanes_of


class WrapPoint(NamedTuple):
    guard: Index
    before: Index  # the index in the lanes where the guard holds
    after: Index


def wrap_point_of(index: Index) -> WrapPoint | None:
    """A roll wraps at the end of its axis, and a reshape at the end of each row."""
    if index.lanes == 1:
        return None
    wraps = {atom for atom in index.atoms() if isinstance(atom, Compound) and _is_discontinuous(atom)}
    if len(wraps) != 1:
        return None
    (wrap,) = wraps
    if isinstance(wrap, Indicator):
        guard, before, after = wrap.guard, Index.of(1), Index.of(0)
    else:
        lane = next(variable for variable in wrap.variables if isinstance(variable, Lane))
        if wrap.left.slope(lane) != 1 or wrap.right.value < lane.count:
            return None
        before = wrap.left.substitute({lane: 0}) // wrap.right
        guard, after = (before + 1) * wrap.right - wrap.left, before + 1
    return WrapPoint(guard, *(index.rewritten({wrap: side}.get) for side in (before, after)))  # type: ignore[arg-type]


def _is_discontinuous(atom: Compound) -> bool:
    """Whether the atom itself, and nothing inside it, keeps an index from growing evenly along the lanes."""
    if lanes_of(atom.variables) == 1 or not (isinstance(atom, Indicator) or atom.operator == "//"):
        return False
    return not any(map(_varies_by_lane, (atom.guard if isinstance(atom, Indicator) else atom.left).atoms()))


def _varies_by_lane(atom: Atom) -> bool:
    return isinstance(atom, Compound) and lanes_of(atom.variables) > 1
