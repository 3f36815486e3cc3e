"""Orders writes, so that every read of an input still sees what it held before the graph ran."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fuser_magic.fusion.space import StageBody
from fuser_magic.graph.index_maps import same_axes
from fuser_magic.graph.layout import span
from fuser_magic.graph.nodes import Node, Shape, Write


class Hazards:
    """Which stages read the memory that each write changes."""

    def __init__(self, bodies: Mapping[Node, StageBody]) -> None:
        self.readers: dict[Node, list[tuple[Node, bool]]] = {}  # each with whether it reads element for element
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
        """The write, and those that cannot run after it."""
        found, pending = {write}, [write]
        while pending:
            for reader, _ in self.readers[pending.pop()]:
                if reader in self.readers and reader not in found:
                    found.add(reader)
                    pending.append(reader)
        return frozenset(found)

    def temporaries(self) -> Iterator[Node]:
        """The values of writes that can run neither before nor along with a write that they read across."""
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
        """A temporary is laid out as its target is, where that wastes little, so that it can stand in for that."""
        return {
            write.operands[0]: write.strides
            for write in self.readers
            if isinstance(write, Write) and min(write.strides, default=0) >= 0
            if span(write.shape, write.strides) < 1.5 * write.size
        }

    def in_order(self) -> list[list[Node]]:
        """Writes that wait for each other, as in a swap, come together."""
        together: dict[frozenset[Node], list[Node]] = {}
        for write, earlier in sorted(self._waits_for.items(), key=lambda pair: len(pair[1])):
            together.setdefault(earlier, []).append(write)
        return list(together.values())
