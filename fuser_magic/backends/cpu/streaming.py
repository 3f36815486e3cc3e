"""Software prefetch and streaming stores, for arrays that do not stay in the cache.

A long loop body fills the processor's window with one or two iterations, so by itself it has few loads in flight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuser_magic.backends.cpu.interleaved import Access
from fuser_magic.backends.cpu.native.records import CACHE_LINE
from fuser_magic.backends.lanes import in_lane, lane_step
from fuser_magic.graph.nodes import Write
from fuser_magic.loops import ir
from fuser_magic.symbolic import ZERO, Index, Variable

# In bytes.
_PREFETCHED_FROM, _STREAMED_FROM = 1 << 20, 16 << 20
_DISTANCE = 4096

_MOST_ROWS_AHEAD = 16
_MOST_PREFETCHES = 32  # in one iteration


class LargeArrays(NamedTuple):
    prefetched: list[ir.Buffer]
    streamed: list[ir.Buffer]  # results that go straight to memory, so that their old contents are never fetched

    def key(self, kernel: ir.Kernel) -> str:
        """Sizes decide these, and a kernel's own key leaves sizes out."""
        return str([[kernel.arrays.index(buffer) for buffer in buffers] for buffers in self])


def large_arrays(kernel: ir.Kernel) -> LargeArrays:
    sizes = {buffer: buffer.node.nbytes for buffer in kernel.arrays if buffer.node and not kernel.is_tiled_in_time}
    large = [buffer for buffer, nbytes in sizes.items() if nbytes >= _PREFETCHED_FROM]
    streamed = [
        buffer
        for buffer in large
        if sizes[buffer] >= _STREAMED_FROM and not isinstance(buffer.node, Write) and _is_only_filled(kernel, buffer)
    ]
    return LargeArrays([buffer for buffer in large if buffer not in streamed], streamed)


def _is_only_filled(kernel: ir.Kernel, buffer: ir.Buffer) -> bool:
    """A line that is streamed in parts, or that is read again, would go to memory more than once."""
    accesses = (each for each in kernel.statements() if getattr(each, "buffer", None) is buffer)
    fewest = CACHE_LINE // buffer.dtype.itemsize
    return all(isinstance(a, ir.Store) and lane_step(a.index) == 1 and a.index.lanes >= fewest for a in accesses)


def prefetches(block: ir.Block, loops: Sequence[Variable], large: LargeArrays) -> list[tuple[ir.Buffer, Index]]:
    """An element in each cache line that a later run of the block will use. The innermost loop is the last."""
    accesses = (each for each in block if isinstance(each, ir.Load | ir.Store) and each.buffer in large.prefetched)
    lines = dict.fromkeys((access.buffer, index) for access in accesses for index in _lines_ahead(access, loops))
    return list(lines) if len(lines) <= _MOST_PREFETCHES else []


def _lines_ahead(access: Access, loops: Sequence[Variable]) -> Iterator[Index]:
    step, itemsize = lane_step(access.index), access.buffer.dtype.itemsize
    if 0 < abs(step) * itemsize <= CACHE_LINE:
        span, per_line = abs(step) * access.index.lanes, CACHE_LINE // itemsize
        first = in_lane(access.index, 0)
        ahead = first - first.offset % per_line + _distance(first, loops, span, _DISTANCE // itemsize)
        yield from (ahead + offset for offset in range(0, span, per_line))


def _distance(index: Index, loops: Sequence[Variable], span: float, elements: int) -> Index:
    """How far the index moves while so many elements are used. After a short strip of one row comes the next row's."""
    for variable in reversed(loops):
        if (slope := index.slope(variable)) is None or slope.variables:
            break
        if slope.constant is None:
            return slope * min(math.ceil(elements / span), _MOST_ROWS_AHEAD)
        span *= variable.bounds[1] + 1 if slope.constant else 1
        if span > 2 * elements:
            return ZERO + (elements if slope.constant > 0 else -elements)
    return ZERO + elements
