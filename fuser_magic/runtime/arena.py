"""Static memory planning: lays out intermediates and scratch in one allocation, by first fit over their lifetimes."""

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
    needs = [_sizes_in(kernel, placed, strides) for kernel in kernels]
    last_use = {key: number for number, sizes in enumerate(needs) for key in sizes}
    spans: dict[Node | Buffer, tuple[int, int]] = {}
    alive: list[Node | Buffer] = []
    for number, sizes in enumerate(needs):
        alive = [key for key in alive if last_use[key] >= number]
        for key, size in sizes.items():
            if key not in spans:
                start = _first_fit(sorted(spans[other] for other in alive), size)
                spans[key] = start, start + size
                alive.append(key)
    return Arena({key: start for key, (start, _) in spans.items()}, max((e for _, e in spans.values()), default=0))


def _sizes_in(kernel: Kernel, placed: Container[Node], strides: Mapping[Node, Shape]) -> dict[Node | Buffer, int]:
    arrays = [(buffer.node, buffer.dtype) for buffer in kernel.arrays if buffer.node and buffer.node not in placed]
    sizes = {node: aligned(span(node.shape, strides[node]) * dtype.itemsize) for node, dtype in arrays}
    return sizes | {buffer: scratch_bytes(buffer) for buffer in kernel.scratch if buffer.role == "shared"}


def _first_fit(taken: Sequence[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in taken:
        if start - free >= size:
            break
        free = end
    return free
