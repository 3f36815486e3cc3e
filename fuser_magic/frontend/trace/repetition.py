"""Whether a region that is a loop's whole body can take many turns in one native call."""

from __future__ import annotations

from collections.abc import Mapping

from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.meta_arrays import Overlap, overlap_of
from fuser_magic.frontend.trace.places import Places
from fuser_magic.frontend.trace.storage import Existing, as_real
from fuser_magic.frontend.trace.values import Array

_NEED_THE_HOST = Action.MAKE, Action.DRAW, Action.CALL, Action.CHECK


def swaps_between_iterations(places: Places, positions: Mapping[Array | Existing, int]) -> list[tuple[int, int]] | None:
    """Pairs each input that a turn rebinds with the result that replaces it. None if anything else changes."""
    log, stores = places.log, places.stores
    if any(map(log.latest, _NEED_THE_HOST)) or places.host.changes_lists:
        return None
    roots = {root.host: root for root in positions if isinstance(root, Existing)}
    swapped: dict[Existing, Array] = {}
    for place, load in log.latest(Action.LOAD).items():
        if places.resolved(place) not in stores or places.is_unchanged(place):
            continue
        source, new = roots.get(load.value), stores.get(place)
        if source is None or not isinstance(new, Array) or new.parent or new.is_scalar or new not in positions:
            return None
        if new.dtype != source.meta.dtype or as_real(new.meta) != as_real(source.meta):
            return None
        swapped[source] = new
    steady, writes = [*log.latest(Action.PEEK), *swapped], places.trace.accesses.writes
    if any(overlap_of(root.meta, w.target.meta) is not Overlap.DISJOINT for root in steady for w in writes):
        return None
    if len(set(swapped.values())) < len(swapped) or not swapped.keys().isdisjoint(log.latest(Action.VIEW)):
        return None
    return [(positions[source], positions[result]) for source, result in swapped.items()]
