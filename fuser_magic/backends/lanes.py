"""How an index varies across the lanes of a vector."""

from __future__ import annotations

from fuser_magic.symbolic import ZERO, Index, Lane


def _lane_of(index: Index) -> Lane | None:
    return next((variable for variable in index.variables if isinstance(variable, Lane)), None)


def lane_slope(index: Index) -> Index | None:
    """The stride from one lane to the next, or None if it varies."""
    return index.slope(lane) if (lane := _lane_of(index)) else ZERO


def lane_step(index: Index) -> int:
    """The same stride if it is a constant, and else 0."""
    return (slope.constant or 0) if (slope := lane_slope(index)) is not None else 0


def in_lane(index: Index, position: int) -> Index:
    return index.substitute({lane: position}) if (lane := _lane_of(index)) else index
