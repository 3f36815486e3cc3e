"""A kernel's calling convention: it takes a frame of 64-bit words, and returns a word of status bits."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from fuser_magic.graph.nodes import Scalar, Shape
from fuser_magic.loops.ir import NON_FINITE, Buffer, Kernel
from fuser_magic.symbolic import Size

_LARGEST_ON_STACK = 2048  # bytes


class Limit(NamedTuple):
    """A bound of a buffer, in elements from its first: its lowest element, or one past its highest."""

    buffer: Buffer
    upper: bool

    def value(self, shape: Shape, strides: Shape) -> int:
        reaches = ((extent - 1) * stride for extent, stride in zip(shape, strides))
        return sum(reach for reach in reaches if (reach > 0) == self.upper) + self.upper


FrameWord: TypeAlias = Buffer | Limit | Scalar | Size
"""A buffer's word is its address, or for a private one its offset in the workspace."""


def frame_layout(kernel: Kernel) -> list[FrameWord]:
    buffers = [*kernel.arrays, *(buffer for buffer in kernel.scratch if not count_on_stack(buffer))]
    limits = [Limit(buffer, upper) for buffer in kernel.arrays for upper in (False, True)]
    return [*buffers, *limits, *kernel.scalars, *kernel.sizes()]


def status_bit(fault: int) -> int:
    return NON_FINITE << (fault + 1)


def count_on_stack(buffer: Buffer) -> int:
    """The size of a small private buffer, which LLVM may keep in registers. Zero for any other."""
    count = buffer.size.constant or 0 if buffer.role == "private" and buffer.size is not None else 0
    return count if count * buffer.dtype.itemsize <= _LARGEST_ON_STACK else 0
