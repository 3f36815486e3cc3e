"""Lets a loop that updates an array from its own neighbours take turns between that array and a spare.

One turn of `u[1:-1] += f(u[2:], u[:-2])` stores a temporary, and a last kernel copies that into place. Over many
turns the temporary can be the same elements of a spare copy of `u`, which is then the `u` of the next turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_magic.graph.nodes import Node, Write
from fuser_magic.program.backend import Placement
from fuser_magic.program.kernels import PlannedKernel

_PAYBACK = 3  # how many times its own size a spare must save in copying


@dataclass(frozen=True)
class DoubleBuffering:
    kernels: Sequence[PlannedKernel]  # without the last ones, which only copy
    placements: Mapping[Node, Placement]
    spares: Mapping[int, int]  # for each array's position, that of its spare
    saved_bytes: int  # in each turn

    @staticmethod
    def of(kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]) -> DoubleBuffering | None:
        kept, copies = list(kernels), list[Node]()
        while kept and _only_copies_temporaries(kept[-1]):
            copies += kept.pop().group.stored
        if not copies:
            return None
        updated = dict.fromkeys(placements[write].array for write in copies)
        spares = {array: spare for spare, array in enumerate(updated, max(placements.values()).array + 1)}
        moved: dict[Node, Placement] = {
            node: place._replace(array=spares[place.array])
            for node, place in placements.items()
            if isinstance(node, Write) and place.array in spares
        }
        moved |= {write.operands[0]: moved[write] for write in copies}
        return DoubleBuffering(kept, {**placements, **moved}, spares, sum(w.size * w.dtype.itemsize for w in copies))

    def suits(self, arrays: Sequence[Any], iterations: int, swaps: Sequence[tuple[int, int]]) -> bool:
        """A spare stands in for an array only if it has the same layout, and nothing else leads to that memory."""
        size = 0
        for position in self.spares:
            array, others = arrays[position], (*arrays[:position], *arrays[position + 1 :])
            if not array.flags.forc or any(np.may_share_memory(array, other) for other in others):
                return False
            size += array.nbytes
        is_swapped = any(position in self.spares for pair in swaps for position in pair)
        return not is_swapped and iterations * self.saved_bytes >= _PAYBACK * size

    def with_spares(self, arrays: Sequence[Any], iterations: int) -> tuple[Any, ...]:
        """The first turn reads whichever of the two makes the last turn write the user's own array."""
        extended = list(arrays[: min(self.spares.values())])
        for position in self.spares:
            own, spare = arrays[position], arrays[position].copy(order="K")
            extended[position] = spare if iterations % 2 else own
            extended.append(own if iterations % 2 else spare)
        return tuple(extended)

    def copy_back(self, arrays: Sequence[Any], extended: Sequence[Any]) -> None:
        """For a loop that was interrupted after a turn that wrote the spares."""
        for position, other in self.spares.items():
            arrays[position][...] = extended[other if extended[position] is arrays[position] else position]


def _only_copies_temporaries(planned: PlannedKernel) -> bool:
    group = planned.group
    return all(
        isinstance(write, Write)
        and write.operands[0] in group.sources
        and group.strides[write.operands[0]] == write.strides
        for space in group.sections
        for write in space.dims
    )
