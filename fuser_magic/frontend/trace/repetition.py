"""Finds the loop-carried arrays of a region that is a loop's whole body, so that the loop can run natively."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.meta_arrays import takes_writes
from fuser_magic.frontend.trace.places import Place, Places
from fuser_magic.frontend.trace.storage import Access, as_real
from fuser_magic.frontend.trace.values import Array, Existing, Guarded
from fuser_magic.program.ir import Call, Recurrence, Var

_NEED_PYTHON = Action.PRECHECK, Action.MAKE, Action.DRAW, Action.CALL


def recurrence_of(places: Places, arrays: Mapping[Array | Existing, Var], variable: Place) -> Recurrence | None:
    """Pairs each input that an iteration rebinds with the result that replaces it. None if anything else changes."""
    log, stores = places.log, places.stores
    if not arrays or any(variable.name in (place.name, place.key) for place in log.latest(Action.LOAD)):
        return None
    if any(map(log.latest, _NEED_PYTHON)) or places.guards.changes_lists:
        return None
    if log.latest(Action.CHECK) and (places.trace.accesses.writes or not places.trace.location.on_gpu):
        return None  # a GPU reads its status once, after the loop. An error then gives up all of the iterations
    roots = {root.guarded: root for root in arrays if isinstance(root, Existing)}
    swapped: dict[Existing, Array] = {}
    successors: dict[Existing, Existing] = {}
    for place, load in log.latest(Action.LOAD).items():
        if places.resolved(place) not in stores or places.is_unchanged(place):
            continue
        source, new = roots.get(load.value), stores.get(place)
        if source and isinstance(new, Guarded) and new in roots:
            successors[source] = roots[new]
            continue
        if source is None or not isinstance(new, Array) or new.parent or new.is_scalar or new not in arrays:
            return None
        if new.dtype != source.meta.dtype or as_real(new.meta) != as_real(source.meta):
            return None
        swapped[source] = new
    if len(set(swapped.values())) < len(swapped) or not swapped.keys().isdisjoint(log.latest(Action.VIEW)):
        return None
    accesses = places.trace.accesses
    if (exchanged := _exchanged(places, successors, roots.values())) is None or swapped.keys() & successors:
        return None
    targets = [write.target for write in accesses.writes] + [Access(root, root.meta, "") for root in successors]
    if not all(accesses.stays_apart(root, targets) for root in (*log.latest(Action.PEEK), *swapped)):
        return None
    exclusive = {
        arrays[root]: root.meta.nbytes
        for root in roots.values()
        if root.meta.flags.forc
        and root not in successors
        and any(target.memory is root for target in targets)
        and accesses.stays_apart(root, (Access(o, o.meta, "") for o in roots.values() if o is not root))
    }
    store = places.trace.guards.operand(variable.assignment(None))
    carried = [(arrays[source], arrays[result]) for source, result in swapped.items()]
    pairs = [(arrays[read], arrays[written]) for read, written in exchanged]
    return Recurrence(carried, pairs, lambda index: Call(store.function, (*store.args[:-1], index)), exclusive)


def _exchanged(
    places: Places, successors: Mapping[Existing, Existing], roots: Collection[Existing]
) -> list[tuple[Existing, Existing]] | None:
    """The pairs that the user double-buffers, by `u, v = v, u`. Of each, the second is written."""
    accesses, views = places.trace.accesses, places.log.latest(Action.VIEW)
    written = {write.target.memory for write in accesses.writes}
    for root, other in successors.items():
        is_pair = successors.get(other) is root and (root in written) != (other in written)
        is_alike = root.meta.dtype == other.meta.dtype and as_real(root.meta) == as_real(other.meta)
        if not (is_pair and is_alike and root.guarded.kind is np.ndarray and root not in views):
            return None
        if not accesses.stays_apart(root, (Access(each, each.meta, "") for each in roots if each is not root)):
            return None
        if not places.guards.ask(takes_writes, root.guarded):
            return None
    return [(root, other) for root, other in successors.items() if other in written]
