"""The memory traffic of one launch: each element that it reads or writes, once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

from fuser_magic.graph.nodes import Input, Node
from fuser_magic.loops.ir import Kernel


def bytes_moved(kernel: Kernel, placements: Mapping[Node, tuple[Hashable, int]]) -> int:
    total = 0
    views: dict[Hashable, list[tuple[Input, int]]] = {}  # of each array, with their offsets
    for node in (buffer.node for buffer in kernel.arrays if buffer.node):
        if isinstance(node, Input):
            array, offset = placements.get(node) or (node, 0)
            views.setdefault(array, []).append((node, offset))
        else:
            total += node.size * node.dtype.itemsize
    return total + sum(map(_bytes_read, views.values()))


def _bytes_read(views: Sequence[tuple[Input, int]]) -> int:
    """Views that overlap, as a stencil's do, read no more than lies between their ends."""
    apart, lows, highs = 0, [], []
    for view, offset in views:
        itemsize = view.dtype.itemsize
        reaches = [(extent - 1) * stride * itemsize for extent, stride in zip(view.shape, view.strides)]
        apart += itemsize * math.prod(extent for extent, stride in zip(view.shape, view.strides) if stride)
        lows.append(offset + sum(min(reach, 0) for reach in reaches))
        highs.append(offset + sum(max(reach, 0) for reach in reaches) + itemsize)
    return min(apart, max(highs) - min(lows))
