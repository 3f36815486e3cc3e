"""Two maps of one file share memory, though their addresses do not say so."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np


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
    name = None
    while array is not None and not isinstance(array, mmap.mmap):
        name = array.filename if isinstance(array, np.memmap) else name
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array, name
