"""Bounds the memory that a region needs beyond NumPy's.

NumPy frees each array as a statement replaces it. A region keeps all its inputs until it has made all its results.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.meta_arrays import Overlap, overlap_of
from fuser_magic.frontend.trace.places import UNBOUND, Places
from fuser_magic.frontend.trace.values import Existing, Guarded

_UNNOTICED_BYTES = 24 << 20
_OPERATIONS_WITH_ONE_TEMPORARY = 3  # in a longer formula, NumPy itself holds two


def fits_in_memory(places: Places, copies: int = 1) -> bool:
    """`copies` counts the arrays that stand for each replaced one. A native loop has two."""
    t, log = places.trace, places.log
    roots: Mapping[Guarded, Existing] = {memory.guarded: memory for memory in log.latest(Action.READ)}
    largest = max((root.meta.nbytes for root in roots.values()), default=0)
    if largest * len(roots) * copies <= _UNNOTICED_BYTES:
        return True
    stored, loads = log.latest(Action.STORE), log.latest(Action.LOAD)
    sizes = []
    for place, load in loads.items():
        if place in stored and not places.is_unchanged(place) and getattr(load.value, "kind", None) is np.ndarray:
            if isinstance(new := stored[place].value, Guarded) and _has_changed_places(new, load.value, places):
                continue
            times = 2 if stored[place].value is UNBOUND else copies  # what took its place was made a statement earlier
            sizes.append(times * (roots[load.value].meta.nbytes if load.value in roots else largest))
    reads = t.accesses.inputs.values()
    targets = (write.target.meta for write in t.accesses.writes)
    sizes += [each.nbytes for each in targets if any(overlap_of(each, read.meta) is Overlap.PARTIAL for read in reads)]
    has_long_formulas = sum(each.is_work for each in t.performed) > _OPERATIONS_WITH_ONE_TEMPORARY * len(sizes)
    return len(sizes) < 2 or sum(sizes) <= max((2 + has_long_formulas) * largest, _UNNOTICED_BYTES)


def _has_changed_places(new: Guarded, old: Guarded, places: Places) -> bool:
    """As in `u, v = v, u`, where no array is made and NumPy frees none."""
    return new.kind is np.ndarray and any(value is old for value in places.stores.values())
