"""Takes NumPy arrays to the GPU and back, for one run of a program."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser_magic.backends.cuda import toolkit
from fuser_magic.graph.nodes import Input, Node, Shape


def _span(node: Node, strides: Shape) -> tuple[int, int]:
    """How many elements lie before the node's first one in memory, and how many it spans."""
    reaches = [stride * (extent - 1) for extent, stride in zip(node.shape, strides)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + 1


def _at(address: int, node: Node, shape: Shape, strides: Shape) -> NDArray[Any]:
    steps = tuple(stride * node.dtype.itemsize for stride in strides)
    interface = {"version": 3, "shape": shape, "typestr": node.dtype.str, "strides": steps, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Copies:
    """Each node gets memory of its own, so inputs keep their old values however the host's arrays overlap."""

    def __init__(self, addresses: Mapping[Node, int], strides: Mapping[Node, Shape]) -> None:
        cupy = toolkit.cupy()
        self.pointers: dict[Node, int] = {}
        self._results: list[tuple[Node, Shape, int, Any]] = []
        self._inputs: dict[tuple[int, int], Any] = {}  # by their bytes, which `a` and `a.T` share
        for node, address in addresses.items():
            before, length = _span(node, strides[node])
            start = address - before * node.dtype.itemsize
            if isinstance(node, Input):
                if (key := (start, length * node.dtype.itemsize)) not in self._inputs:
                    self._inputs[key] = cupy.empty(length, node.dtype)
                    self._inputs[key].set(_at(start, node, (length,), (1,)))
                memory = self._inputs[key]
            else:
                memory = cupy.empty(length, node.dtype)
                self._results.append((node, strides[node], address, memory))
            self.pointers[node] = memory.data.ptr + before * node.dtype.itemsize

    @property
    def has_results(self) -> bool:
        return bool(self._results)

    def bring_back(self) -> None:
        for node, strides, address, memory in self._results:
            before, length = _span(node, strides)
            if length == node.size:
                memory.get(out=_at(address - before * node.dtype.itemsize, node, (length,), (1,)))
            else:  # the memory between its elements must not change
                fetched = memory.get()
                first = fetched.ctypes.data + before * node.dtype.itemsize
                _at(address, node, node.shape, strides)[...] = _at(first, node, node.shape, strides)
