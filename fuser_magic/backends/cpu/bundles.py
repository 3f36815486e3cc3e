"""Finds the strided loads or stores of a block that touch neighbouring elements, and so can share whole vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

from fuser_magic.backends.cpu.indices import lane_slope
from fuser_magic.loops.ir import Block, Buffer, For, IndexedLoad, Load, Store, When

Access: TypeAlias = Load | Store

_WIDEST = 16


def find_bundles(block: Block) -> dict[Access, list[Access]]:
    """Each bundled access, with all of its bundle in the order of the block.

    A bundle's loads all happen at its first, and its stores at its last, so nothing between may tell the difference.
    """
    alike: dict[Hashable, list[Access]] = {}
    barriers = 0
    turns: Counter[Buffer] = Counter()  # how often the kind of access to each buffer has changed
    latest: dict[Buffer, Hashable] = {}
    for statement in block:
        barriers += isinstance(statement, For | When) or (
            isinstance(statement, IndexedLoad) and statement.buffer in latest
        )
        if isinstance(statement, Load | Store):
            buffer, index = statement.buffer, statement.index
            kind = index - index.offset if isinstance(statement, Store) else None
            turns[buffer] += latest.get(buffer) != kind
            latest[buffer] = kind
            slope = lane_slope(index)
            if slope is not None and slope.constant not in (-1, 0, 1):
                alike.setdefault((barriers, buffer, turns[buffer], index - index.offset), []).append(statement)
    return {
        access: sorted(bundle, key=accesses.index)
        for accesses in alike.values()
        for bundle in _adjacent_runs(accesses)
        for access in bundle
        if len(bundle) > 1
    }


def _adjacent_runs(accesses: Sequence[Access]) -> Iterator[list[Access]]:
    """Runs at consecutive offsets, no longer than the stride."""
    if len({access.index.offset for access in accesses}) < len(accesses):
        return
    slope = lane_slope(accesses[0].index)
    widest = min(_WIDEST, abs(slope.constant or _WIDEST)) if slope else _WIDEST
    run: list[Access] = []
    for access in sorted(accesses, key=lambda access: access.index.offset):
        if run and (access.index.offset != run[-1].index.offset + 1 or len(run) == widest):
            yield run
            run = []
        run.append(access)
    yield run
