"""Finds the place where a vector wraps around, so that two masked loads can stand in for a gather."""

from __future__ import annotations

from typing import NamedTuple

from fuser_magic.symbolic import Atom, Compound, Index, Indicator, Lane, lanes_of


class Seam(NamedTuple):
    guard: Index
    before: Index  # the index in the lanes where the guard holds
    after: Index


def seam_of(index: Index) -> Seam | None:
    """A roll wraps at the end of its axis, and a reshape at the end of each row."""
    if index.lanes == 1:
        return None
    bends = {atom for atom in index.atoms() if isinstance(atom, Compound) and _bends(atom)}
    if len(bends) != 1:
        return None
    (bend,) = bends
    if isinstance(bend, Indicator):
        guard, before, after = bend.guard, Index.of(1), Index.of(0)
    else:
        lane = next(variable for variable in bend.variables if isinstance(variable, Lane))
        if bend.left.slope(lane) != 1 or bend.right.value < lane.count:
            return None
        before = bend.left.substitute({lane: 0}) // bend.right
        guard, after = (before + 1) * bend.right - bend.left, before + 1
    return Seam(guard, *(index.rewritten({bend: side}.get) for side in (before, after)))  # type: ignore[arg-type]


def _bends(atom: Compound) -> bool:
    """Whether the atom itself, and nothing inside it, keeps an index from growing evenly along the lanes."""
    if lanes_of(atom.variables) == 1 or not (isinstance(atom, Indicator) or atom.operator == "//"):
        return False
    return not any(map(_varies_by_lane, (atom.guard if isinstance(atom, Indicator) else atom.left).atoms()))


def _varies_by_lane(atom: Atom) -> bool:
    return isinstance(atom, Compound) and lanes_of(atom.variables) > 1
