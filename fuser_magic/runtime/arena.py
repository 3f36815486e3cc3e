"""Lays out a program's intermediates and scratch in one allocation, reusing the room of those that are dead."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from fuser_magic.graph.layout import span
from fuser_magic.graph.nodes import Node, Shape
from fuser_magic.loops.ir import Buffer, Kernel

_ALIGNMENT = 128


class Arena(NamedTuple):
    offsets: dict[Node | Buffer, int]  # of intermediates by node, and of shared scratch
    size: int


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def scratch_bytes(buffer: Buffer) -> int:
    assert buffer.size is not None
    return aligned(buffer.size.value * buffer.dtype.itemsize)


def lay_out(kernels: Sequence[Kernel], placed: Container[Node], strides: Mapping[Node, Shape]) -> Arena:
    needs: list[dict[Node | Buffer, int]] = [
        {
            **{
                b.node: aligned(span(b.node.shape, strides[b.node]) * b.dtype.itemsize)
                for b in kernel.arrays
                if b.node and b.node not in placed
            },
            **{buffer: scratch_bytes(buffer) for buffer in kernel.scratch if buffer.role == "shared"},
        }
        for kernel in kernels
    ]
    last_use = {thing: number for number, sizes in enumerate(needs) for thing in sizes}
    spans: dict[Node | Buffer, tuple[int, int]] = {}
    alive: list[Node | Buffer] = []
    for number, sizes in enumerate(needs):
        alive = [thing for thing in alive if last_use[thing] >= number]
        for thing, size in sizes.items():
            if thing not in spans:
                start = _first_gap(sorted(spans[other] for other in alive), size)
                spans[thing] = start, start + size
                alive.append(thing)
    return Arena({thing: start for thing, (start, _) in spans.items()}, max((e for _, e in spans.values()), default=0))


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in taken:
        if start - free >= size:
            break
        free = end
    return free
