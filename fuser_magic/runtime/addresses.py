"""Makes ndarrays over raw addresses."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser_magic.graph.nodes import DType, Shape


def array_at(address: int, shape: Shape, dtype: DType, strides: Shape) -> NDArray[Any]:
    """`strides` count elements. The array keeps no memory alive, and there need be none at that address."""
    steps = tuple(stride * dtype.itemsize for stride in strides)
    interface = {"version": 3, "shape": shape, "typestr": dtype.str, "strides": steps, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
