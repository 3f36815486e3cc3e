"""Write-after-read hazards: orders writes so that each read of an input sees its old contents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fuser_magic.fusion.space import StageBody
from fuser_magic.graph.index_maps import same_axes
from fuser_magic.graph.layout import span
from fuser_magic.graph.nodes import Node, Shape, Write


class Hazards:
    """Which stages read the memory that each write changes."""

    def __init__(self, bodies: Mapping[Node, StageBody]) -> None:
        self.readers: dict[Node, list[tuple[Node, bool]]] = {}  # with whether the dependence distance is 0
        changed_by: dict[Node, list[Write]] = {}
        for write in bodies:
            if isinstance(write, Write):
                self.readers[write] = []
                for array in write.clobbers:
                    changed_by.setdefault(array, []).append(write)
        for stage in bodies if changed_by else ():
            for node, index_map in bodies[stage].reads:
                for write in changed_by.get(node, ()):
                    zero_distance = (
                        node is write.replaces and stage.shape == write.shape and index_map == same_axes(node.shape)
                    )
                    if not (stage is write and zero_distance):
                        self.readers[write].append((stage, zero_distance))
        self._waits_for = {write: self._earlier_writes(write) for write in self.readers}

    def _earlier_writes(self, write: Node) -> frozenset[Node]:
        """`write`, and the writes that cannot run after it."""
        found, pending = {write}, [write]
        while pending:
            for reader, _ in self.readers[pending.pop()]:
                if reader in self.readers and reader not in found:
                    found.add(reader)
                    pending.append(reader)
        return frozenset(found)

    def temporaries(self) -> Iterator[Node]:
        """The values to store first, to break cycles of hazards, as in `x[:] = x[::-1]`."""
        for write, readers in self.readers.items():
            for reader, zero_distance in readers:
                if not zero_distance and write in self._waits_for.get(reader, ()):
                    yield reader.operands[0]

    def read_first(self) -> list[Node]:
        """The values of writes that read memory which a write changes. Each must be computed before that write."""
        return [
            stage.operands[0] for readers in self.readers.values() for stage, _ in readers if isinstance(stage, Write)
        ]

    def temporary_strides(self) -> dict[Node, Shape]:
        """A temporary gets its target's layout, if that wastes little, so that it can serve as a back buffer."""
        return {
            write.operands[0]: write.strides
            for write in self.readers
            if isinstance(write, Write) and min(write.strides, default=0) >= 0
            if span(write.shape, write.strides) < 1.5 * write.size
        }

    def in_order(self) -> list[list[Node]]:
        """The writes in order. Those that wait for each other, as in a swap, form one list."""
        together: dict[frozenset[Node], list[Node]] = {}
        for write, earlier in sorted(self._waits_for.items(), key=lambda pair: len(pair[1])):
            together.setdefault(earlier, []).append(write)
        return list(together.values())
