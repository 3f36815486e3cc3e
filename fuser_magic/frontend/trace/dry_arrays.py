"""The arrays of `--dry-run`, which have a shape and a dtype but no data."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from fuser_magic.frontend.trace.meta_arrays import element_strides, make_meta
from fuser_magic.frontend.trace.values import MetaArray
from fuser_magic.graph.layout import dense_strides

_addresses = itertools.cycle(range(1 << 56, 1 << 62, 1 << 48))  # far apart, so that no two seem to overlap


class DryRunArray:
    def __init__(self, layout: MetaArray) -> None:
        self.meta = layout
        self.shape, self.dtype, self.strides, self.ndim = layout.shape, layout.dtype, layout.strides, layout.ndim

    def __repr__(self) -> str:
        return f"meta({self.shape}, {self.dtype})"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self} has no data: it serves only under %%fuse --dry-run")


def meta(shape: int | Iterable[int], dtype: DTypeLike = float, order: str = "C") -> DryRunArray:
    """An array with no data, for `%%fuse --dry-run`."""
    extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if order not in ("C", "F") or min(extents, default=0) < 0:
        raise ValueError(f"meta takes extents that are not negative and order 'C' or 'F', not {extents} and {order!r}")
    strides = dense_strides(extents, range(len(extents))[:: 1 if order == "C" else -1])
    return DryRunArray(make_meta(extents, np.dtype(dtype), strides, next(_addresses)))


def meta_like(layout: MetaArray) -> DryRunArray:
    return DryRunArray(make_meta(layout.shape, layout.dtype, element_strides(layout), next(_addresses)))
