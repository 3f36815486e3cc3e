"""The numbers that a run leaves behind, and how far those of two runs differ."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from fuser_magic.frontend.trace.devices import on_host
from fuser_magic.timing.arrays import is_array, largest_difference
from fuser_magic.timing.copies import attributes_of

Path: TypeAlias = tuple[Hashable, ...]
Results: TypeAlias = dict[Path, Any]

_NUMBERS = int, float, complex, np.number, np.bool_
_MOST_VALUES = 20_000


def results_in(value: Any) -> Results | None:
    """Each numeric array and number, by the keys that lead to it. None if there are too many to go through."""
    found: Results = {}
    pending: list[tuple[Path, Any]] = [((), value)]
    opened: set[int] = set()
    for path, item in pending:
        kind = type(item)
        is_sequence = issubclass(kind, list | tuple | deque)
        if issubclass(kind, _NUMBERS) or (is_sequence and all(issubclass(k, _NUMBERS) for k in set(map(type, item)))):
            item = np.array(item)
        if is_array(item):
            if item.dtype.kind in "biufc":
                found[path] = item
        elif id(item) not in opened:
            opened.add(id(item))
            named = item if issubclass(kind, dict) else attributes_of(item)
            if len(pending) + len(item if is_sequence else named) > _MOST_VALUES:
                return None
            members = enumerate(item) if is_sequence else named.items()
            pending += [((*path, key), member) for key, member in members if key != "__builtins__"]
    return found


def checksums(results: Results) -> dict[Path, int]:
    return {path: zlib.crc32(np.ravel(on_host(array), "K").view(np.uint8).data) for path, array in results.items()}


def difference_between(ours: Results, theirs: Results, earlier: Mapping[Path, int]) -> float | None:
    """The largest difference between two runs. `earlier` has the checksums of another fused run.

    Fused runs are deterministic, so a result that differs between two of them comes from the clock or an unseeded
    generator. Such a number is left out, and such an array makes the answer None.
    """
    steady = {path for path, checksum in checksums(ours).items() if earlier.get(path) == checksum}
    if any(array.ndim for path, array in ours.items() if path not in steady):
        return None
    return max((largest_difference(ours[path], theirs[path]) for path in steady & theirs.keys()), default=0.0)
