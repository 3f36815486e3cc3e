"""NumPy's temporary elision computes a large `z * (w + 1)` as `(w + 1) * z`, which FMA rounds differently."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Value, kind_of
from fuser_magic.graph.nodes import DType

_LEAST_ELIDED_BYTES = 256 * 1024


def swaps_factors(t: Trace, factors: tuple[Value, Value], are_temporary: list[bool | None]) -> bool:
    """Whether NumPy would swap the factors. `are_temporary` says if each has no other reference, or None if unknown."""
    if not all(kind_of(factor) in (Array, np.ndarray, *NUMBERS) for factor in factors):
        return False
    left, right = map(t.lift, factors)
    on_right = _may_be_elided(t, right, left, is_right=True) and are_temporary[1]
    if on_right is False:
        return False
    on_left = _may_be_elided(t, left, right, is_right=False) and are_temporary[0]
    if not on_left and None in (on_left, on_right):
        raise GraphBreak(
            "NumPy may swap the factors of this complex product to reuse one's memory, and round differently"
        )
    return not on_left


def _may_be_elided(t: Trace, temporary: Value, other: Value, *, is_right: bool) -> bool:
    """Whether NumPy would compute a complex product in the memory of `temporary`, if nothing else referred to it.

    For a right operand that is `temporary *= other`, which swaps the factors. With FMA their order matters.
    """
    if not isinstance(temporary, Array) or temporary.parent is not None or t.location.on_gpu:
        return False
    if temporary.dtype.kind != "c" or temporary.meta.nbytes < _LEAST_ELIDED_BYTES:
        return False
    if isinstance(other, Array) and not other.is_scalar:
        return other.shape in ((), temporary.shape) and _elides(temporary.dtype, other.dtype, is_right)
    kind: Any = other.dtype.type if isinstance(other, Array) else kind_of(other)
    return kind in NUMBERS and _elides(temporary.dtype, kind, is_right)


@functools.lru_cache(maxsize=None, typed=True)
def _elides(dtype: DType, other: Any, is_right: bool) -> bool:
    """Tries it out, since elision depends on the platform. `other` is the dtype of an array or the type of a number."""
    count, addresses = _LEAST_ELIDED_BYTES // dtype.itemsize, []

    def temporary() -> Any:
        addresses.append((array := np.zeros(count, dtype)).ctypes.data)
        return array

    factor = other(1) if isinstance(other, type) else np.zeros(count, other)
    result = factor * temporary() if is_right else temporary() * factor
    return bool(result.ctypes.data == addresses[0])
