"""Alias analysis for memory maps: two maps of one file share memory, though their addresses differ."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.classes import class_of


def may_map_one_file(first: Any, second: Any) -> bool:
    """Whether the arrays lie in two different maps that are not known to be of different files."""
    (one, name), (other, other_name) = _map_behind(first), _map_behind(second)
    if one is None or other is None or one is other:
        return False
    try:
        return not (name and other_name) or os.path.samefile(name, other_name)
    except OSError:  # a file has been moved or deleted since
        return True


def _map_behind(array: Any) -> tuple[mmap.mmap | None, str | None]:
    *views, owner = _bases(array)
    name = next((view.filename for view in reversed(views) if type(view) is np.memmap), None)
    return owner if issubclass(type(owner), mmap.mmap) else None, name


def owner_of(array: Any) -> Any:
    """The object whose memory the array is a view of, or else the array."""
    return _bases(array)[-1]


def _bases(array: Any) -> list[Any]:
    """The chain of bases, found without running a subclass's code. Stride tricks keep theirs in a `DummyArray`."""
    kind = class_of(array)
    if issubclass(kind, np.ndarray):
        base = vars(np.ndarray)["base"].__get__(array)
    else:
        base = array.obj if kind is memoryview else array.base if kind.__name__ == "DummyArray" else None
    return [array] if base is None else [array, *_bases(base)]
