"""Copies and compares NumPy's and CuPy's arrays."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fuser_magic.frontend.trace.devices import is_on_gpu, meta_of, on_host
from fuser_magic.frontend.trace.meta_arrays import is_writeable

MOST_BYTES = 1 << 29  # the limit on copies of the user's data
_CHUNK = 1 << 16


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray or is_on_gpu(value)


def root_of(array: Any) -> Any:
    """The array that this one is a view of, or else itself."""
    while type(array.base) is type(array):
        array = array.base
    return array


def span_of(array: Any) -> int:
    low, high = byte_bounds(meta_of(array))
    return high - low


class ArrayCopier:
    """Copies keep their strides, and views of one array become views of one copy."""

    def __init__(self) -> None:
        self.bytes = 0
        self._buffers: dict[int, tuple[Any, Any, int]] = {}  # for each root: itself, its copy, and its lowest address

    def bytes_for(self, array: Any) -> int:
        """How much new memory copying it would take."""
        return 0 if id(root := root_of(array)) in self._buffers else span_of(root)

    def copy(self, array: Any, root: Any = None) -> Any:
        root = root_of(array) if root is None else root
        if id(root) not in self._buffers:
            low, high = byte_bounds(meta_of(root))
            buffer = (sys.modules["cupy"] if is_on_gpu(root) else np).empty(high - low, np.uint8)
            _view_in(buffer, root, low)[...] = root
            self._buffers[id(root)] = root, buffer, low
            self.bytes += high - low
        _, buffer, low = self._buffers[id(root)]
        copied = _view_in(buffer, array, low)
        if not is_on_gpu(array):
            copied.flags.writeable = is_writeable(array)
        return copied


def _view_in(buffer: Any, model: Any, low: int) -> Any:
    offset = meta_of(model).__array_interface__["data"][0] - low if model.size else 0
    if is_on_gpu(model):
        return type(model)(model.shape, model.dtype, buffer.data + offset, model.strides)
    return np.ndarray(model.shape, model.dtype, buffer, offset, model.strides)


def largest_difference(ours: Any, theirs: Any) -> float:
    """The largest absolute difference. It is infinite if the shapes differ, or only one side has an inf or NaN."""
    ours, theirs = np.asarray(on_host(ours)), np.asarray(on_host(theirs))
    if ours.shape != theirs.shape:
        return math.inf
    largest, wide = 0.0, np.result_type(ours, theirs, np.float64)
    chunks: Any = np.nditer([ours, theirs], ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK)
    with np.errstate(all="ignore"):
        for a, b in chunks:
            if (unequal := a != b).any():
                unequal &= (a == a) | (b == b)
                differences = np.abs(np.subtract(a[unequal], b[unequal], dtype=wide))
                largest = max(largest, float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max(initial=0)))
    return largest
