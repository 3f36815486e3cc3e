"""Where in memory NumPy would put a result's elements."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.graph.nodes import Shape


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides, in elements, of a contiguous array whose axes nest in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def span(shape: Shape, strides: Shape) -> int:
    """How many elements of memory an array spans, from its lowest address to its highest."""
    return 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, strides))


def memory_order(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def kept_order(rank: int, operands: Sequence[tuple[Shape, Shape]]) -> list[int]:
    """NumPy's order "K" for operands given as (shape, strides): theirs where they agree, and else C's."""
    aligned = [
        [0] * (rank - len(shape)) + [abs(stride) * (extent > 1) for extent, stride in zip(shape, strides)]
        for shape, strides in operands
    ]
    inner_first: list[int] = []
    for axis in reversed(range(rank)):
        place = len(inner_first)
        for position, other in reversed(list(enumerate(inner_first))):
            votes = [strides[axis] < strides[other] for strides in aligned if strides[axis] and strides[other]]
            if not all(votes):
                break
            if votes:
                place = position
        inner_first.insert(place, axis)
    return inner_first[::-1]
