"""Whether a region that is a loop's whole body can take many turns in one native call."""

from __future__ import annotations

from collections.abc import Mapping

from fuser_magic.capture.abstract.ghosts import Overlap, overlap_of
from fuser_magic.capture.abstract.memory import Existing, as_real
from fuser_magic.capture.abstract.values import Array
from fuser_magic.capture.tracing.places import Places


def swaps_between_turns(places: Places, positions: Mapping[Array | Existing, int]) -> list[tuple[int, int]] | None:
    """Pairs each input that a turn rebinds with the result that replaces it. None if anything else changes."""
    t, accesses = places.trace, places.trace.accesses
    if not t.is_repeatable or accesses.can_fail or t.effects or t.host.lists_change:
        return None
    roots = {root.host: root for root in positions if isinstance(root, Existing)}
    swapped: dict[Existing, Array] = {}
    for identity, (_, new) in places.stores.items():
        old = places.loaded.get(identity)
        if old is None or new is old:
            continue
        source = roots.get(old)
        if source is None or not isinstance(new, Array) or new.parent or new.is_scalar:
            return None
        if new.memory is not source:
            if new not in positions or new.dtype != source.ghost.dtype or as_real(new.ghost) != as_real(source.ghost):
                return None
            swapped[source] = new
    steady = [*accesses.peeked, *swapped]
    if any(overlap_of(root.ghost, w.target.ghost) is not Overlap.DISJOINT for root in steady for w in accesses.writes):
        return None
    if len(set(swapped.values())) < len(swapped) or not accesses.used_by_host.isdisjoint(swapped):
        return None
    return [(positions[source], positions[result]) for source, result in swapped.items()]
