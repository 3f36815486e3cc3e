"""Double buffering, for a loop that updates an array from its own neighbours, as `u[1:-1] = u[2:] + u[:-2]` does.

    for ...:                                     for ..., swapping front0 and back0:
        launch kernel1(u+16, u) -> temporary         launch kernel1(front0+16, front0) -> back0+8
        launch kernel2(temporary) -> u+8

The temporary becomes the same elements of a back buffer, which is the next iteration's `u`, so nothing is copied back.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.fusion.costs import CACHED_BYTES
from fuser_magic.graph.nodes import Node, Shape, Write
from fuser_magic.program.ir import Block, Call, Do, For, If, Launch, Let, Program, Statement, Var, renamed
from fuser_magic.program.kernels import Placement
from fuser_magic.program.passes.native_loops import FEWEST_ITERATIONS, copy_of

_PAYBACK = 3  # how many times its own size a back buffer must save in copying
_PAGE = 4096


def double_buffer(program: Program) -> Program:
    if not program.recurrence:
        return program
    return program.with_loops(partial(_buffered, program.recurrence.exclusive, program.on_gpu))


def _buffered(exclusive: Mapping[Var, int], on_gpu: bool, loop: For) -> Block:
    kept, copies = list(loop.body), list[Node]()
    while kept and _only_copies_temporaries(kept[-1]):
        copies += kept.pop().kernel.group.stored
    placements = loop.body[0].placements
    updated: list[Any] = list(dict.fromkeys(placements[write].array for write in copies))
    if not updated or not all(array in exclusive for array in updated):
        return [loop]

    fronts, backs = ({array: Var(f"{side}{n}") for n, array in enumerate(updated)} for side in ("front", "back"))
    moved = dict(renamed(kept, fronts)[0].placements)
    for node, (array, offset) in placements.items():
        if isinstance(node, Write) and array in backs:
            moved.update(dict.fromkeys([node, *node.operands[: node in copies]], Placement(backs[array], offset)))
    may_raise = any(fault.kind == "error" for each in kept for fault in each.kernel.first_variant.kernel.faults)
    before, after = list[Statement](), list[Statement]()
    for array, front, back in zip(updated, fronts.values(), backs.values()):
        whole = border = Call(copy_of if on_gpu else staggered_copy, (array,))
        if not (on_gpu or may_raise):
            write = max((node for node in copies if placements[node].array == array), key=lambda node: node.size)
            border = Call(staggered_copy, (array, _Written.of(write, placements[write])))
        # The first iteration reads whichever buffer makes the last one write the user's own array.
        own_first, own_second = [Let(front, array), Let(back, border)], [Let(back, array), Let(front, whole)]
        before.append(If(Call(operator.mod, (loop.bound, 2)), own_second, own_first))
        after.append(If(Call(operator.is_not, (back, array)), [Do(Call(operator.setitem, (array, ..., back)))]))
    body = [launch._replace(placements=moved) for launch in kept]
    buffered = [
        *before,
        loop._replace(body=body, carried=[*loop.carried, *zip(fronts.values(), backs.values())]),
        *after,
    ]

    saved = sum(write.size * write.dtype.itemsize for write in copies)
    fewest = math.ceil(_PAYBACK * sum(exclusive[array] for array in updated) / saved)
    return (
        buffered if fewest <= FEWEST_ITERATIONS else [If(Call(operator.gt, (loop.bound, fewest - 1)), buffered, [loop])]
    )


class _Written(NamedTuple):
    """The elements that each iteration writes. The offset and the strides are in bytes."""

    offset: int
    shape: Shape
    strides: Shape
    itemsize: int

    @classmethod
    def of(cls, write: Node, placement: Placement) -> _Written:
        assert isinstance(write, Write)
        itemsize = write.dtype.itemsize
        return cls(placement[1], write.shape, tuple(stride * itemsize for stride in write.strides), itemsize)

    def slices_around(self, array: Any) -> list[tuple[slice, ...]]:
        """They cover the rest of a contiguous array. That is all of it, unless the written elements are a box in it."""
        if (array.strides, array.itemsize) != (self.strides, self.itemsize) or self.offset % self.itemsize:
            return [()]
        corner = np.unravel_index(self.offset // self.itemsize, array.shape, "C" if array.flags.c_contiguous else "F")
        box = [slice(start, start + extent) for start, extent in zip(corner, self.shape)]
        if any(side.stop > extent for side, extent in zip(box, array.shape)):
            return [()]
        outside = ((slice(side.start), slice(side.stop, None)) for side in box)
        return [(*box[:axis], part) for axis, parts in enumerate(outside) for part in parts]


def staggered_copy(array: Any, except_for: _Written | None = None) -> Any:
    """Half a page out of step with the contiguous array, since a load waits for a store to its place in any page."""
    memory = np.empty(array.nbytes + _PAGE, np.uint8)
    start = (array.ctypes.data - memory.ctypes.data + _PAGE // 2) % _PAGE
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    for part in except_for.slices_around(array) if except_for and array.nbytes > CACHED_BYTES else [...]:
        copy[part] = array[part]
    return copy


def _only_copies_temporaries(launch: Launch) -> bool:
    group = launch.kernel.group
    return all(
        isinstance(write, Write)
        and write.operands[0] in group.sources
        and group.strides[write.operands[0]] == write.strides
        for space in group.sections
        for write in space.dims
    )
