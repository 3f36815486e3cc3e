"""What the graph of a run shows: the user's operations, in one cluster for each kernel, and its loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from fuser_magic.graph.nodes import Input, Node, Origin, Part, Reduce, Scalar, Write
from fuser_magic.report import figures
from fuser_magic.report.kernels import KernelSummary, LoopSummary, lines_of
from fuser_magic.report.operations import UserOperation, names_of, operations_of, stored_bytes
from fuser_magic.report.records import Launched, RunRecord, Source, Unfused

if TYPE_CHECKING:
    from fuser_magic.program.kernels import PlannedKernel

Storage = Literal["input", "stored", "buffer", "register", "view", "unfused", "loop"]
_Piece = Launched | Unfused | LoopSummary

_MOST_PARTS = 60
WHOLE_LINE = 10**6  # a column past the end of any line
_EXPLANATIONS: dict[Storage, str] = {
    "input": "Read from memory.",
    "stored": "Stored in memory.",
    "buffer": "Kept in a scratch buffer inside the kernel, and never stored as an array.",
    "register": "Computed in registers where it is used, and never stored.",
    "view": "Only a way of indexing: nothing is computed or copied.",
}


@dataclass(eq=False)
class Box:
    id: str
    name: str  # the user's, if there is one
    op: str
    type: str
    storage: Storage
    source: Source
    origin: Origin
    explanation: str
    advice: str = ""
    reads: list[Box] = field(default_factory=list)
    cluster: Cluster | None = None
    notes: Sequence[str] = ()  # sentences that the drawing shows in the box

    @property
    def title(self) -> str:
        is_assigned = self.name and self.storage not in ("input", "loop")
        return f"{self.name} = {self.op}" if is_assigned else self.name or self.op


@dataclass(eq=False)
class Cluster:
    id: str
    kernel: KernelSummary
    source: Source
    lines: set[int]
    reason: str  # why it is not part of the kernel before
    advice: str
    boxes: list[Box] = field(default_factory=list)

    @property
    def place(self) -> str:
        return figures.place(self.lines, self.source.function)

    @property
    def stores(self) -> str:
        stored = (box for box in self.boxes if box.storage == "stored")
        words = [f"`{box.name}`" if box.name else f"the {box.op}" for box in stored]
        return " and ".join(words) if len(words) == 2 else figures.listed(words)


class Diagram:
    def __init__(self, record: RunRecord, kernels: Mapping[str, KernelSummary], loops: Sequence[LoopSummary]) -> None:
        self.boxes: list[Box] = []  # operands first
        self.clusters: list[Cluster] = []
        self.sequence: list[tuple[Box, Box]] = []  # the end of one region, loop or call, and the start of the next
        self._kernels = kernels
        parts = _in_order(record, loops)
        self._is_one_region = len(parts) == 1
        self.omitted = len(parts[_MOST_PARTS:])
        before: _Piece | None = None
        for part in parts[:_MOST_PARTS]:
            start = len(self.boxes)
            if isinstance(part, Unfused):
                origin, why = Origin(part.line), f"Not fused, since {part.reason}."
                place = figures.place([part.line], part.source.function)
                self._add("", part.op, place, "unfused", part.source, origin, why)
            elif isinstance(part, LoopSummary):
                self._add_loop(part)
            else:
                self._add_region(part, _why_separate(before))
            if 0 < start < len(self.boxes):
                self.sequence.append((self.boxes[start - 1], self.boxes[start]))
            before = part

    def _add(self, name: str, op: str, type: str, storage: Storage, source: Source, origin: Origin, why: str) -> Box:
        self.boxes.append(Box(f"n{len(self.boxes)}", name, op, type, storage, source, origin, why))
        return self.boxes[-1]

    def _add_loop(self, loop: LoopSummary) -> None:
        run, notes = loop.run, [f"It left {exit}." for exit in loop.exits()]
        origin = Origin(run.lines[0], 0, run.lines[-1], WHOLE_LINE)
        launches = figures.counted(run.launches, "launch", "launches")
        why = " ".join([f"The whole loop is one native function, which ran in {launches}.", *notes])
        box = self._add(f"{loop.name} · loop", "", f"{loop.place} · {loop.iterations}", "loop", run.source, origin, why)
        box.notes = notes

    def _add_region(self, region: Launched, why_separate: str) -> None:
        in_memory: dict[Node, Box] = {}
        for planned in region.kernels:
            reason, advice = planned.group.boundary or (why_separate, "")
            kernel = self._kernels[planned.key]
            cluster = Cluster(f"c{len(self.clusters)}", kernel, region.source, lines_of(planned), reason, advice)
            self.clusters.append(cluster)
            self._add_kernel(region, planned, cluster, in_memory)
            why_separate = ""

    def _add_kernel(
        self, region: Launched, planned: PlannedKernel, cluster: Cluster, in_memory: dict[Node, Box]
    ) -> None:
        group, names = planned.group, region.graph.names
        stored, outputs = set(group.stored), [output.node for output in region.graph.outputs]
        buffered = {stage.tensor.node for stage in planned.nest.stages if not stage.tensor.is_reduction}
        results = [node for node in outputs if node in names and not isinstance(node, Write)]
        read = {operand for node in region.graph.nodes for operand in node.operands} if len(results) > 1 else set()
        wanted = [names[node][0] for node in results if node not in read]
        # Other regions have results of their own, which an `-o` of these alone would unbind.
        change = f"`-o {','.join(wanted)}`" if self._is_one_region and len(wanted) < 9 else "an `-o` without it"
        made: dict[Node, Box] = {}

        def box_of(node: Node) -> Box | None:
            if node not in in_memory and (isinstance(node, Input) or (isinstance(node, Scalar) and node in names)):
                why = _EXPLANATIONS["input"] if isinstance(node, Input) else "Passed to the kernel as a number."
                name = names_of(node, names)
                in_memory[node] = self._add(name, "input", _type(node), "input", region.source, Origin(), why)
            return made.get(node) or in_memory.get(node)

        for operation in operations_of(group.nodes, set(group.sources), {*names, *stored}):
            reads = [box for box in map(box_of, operation.reads) if box]
            node = operation.result.whole if isinstance(operation.result, Part) else operation.result
            if node not in made:
                storage = "stored" if node in stored else _storage(operation, buffered)
                why = _why_stored(node, node in outputs) if node in stored else _EXPLANATIONS[storage]
                name, op = names_of(node, names), _op(node)
                box = made[node] = self._add(name, op, _type(node), storage, region.source, node.origin, why)
                if node in read and node in results and wanted and not region.source.function:
                    box.advice = f"If `{box.name}` is not needed later, {change} saves this store."
                box.cluster = cluster
                cluster.boxes.append(box)
            made[node].reads = list(dict.fromkeys([*made[node].reads, *reads]))
        in_memory.update((node, made[node]) for node in stored if node in made)


def _op(node: Node) -> str:
    """`mean` and `var` divide a sum, and one kernel may end with that sum."""
    op = node.origin.op or node.label
    return f"sum for {op}" if isinstance(node, Reduce) and node.op == "add" and not op.endswith("sum") else op


def _storage(operation: UserOperation, buffered: set[Node]) -> Storage:
    return "view" if operation.is_view else "register" if buffered.isdisjoint(operation.nodes) else "buffer"


def _why_stored(node: Node, is_result: bool) -> str:
    why = "it is written in place" if isinstance(node, Write) else "it is a result"
    return f"Stored in memory ({figures.size(stored_bytes(node))}): {why if is_result else 'a later kernel reads it'}."


def _type(node: Node) -> str:
    return f"{node.dtype}{list(node.shape) if node.shape else ''}"


def _why_separate(before: _Piece | None) -> str:
    if isinstance(before, LoopSummary):
        return f"the loop on {before.place} is a kernel of its own"
    if isinstance(before, Unfused):
        return f"`{before.op}` on {figures.place([before.line], before.source.function)} runs first, and is not fused"
    return (before.reason or "Python code runs between it and the kernel before") if before else ""


def distinct_regions(regions: Iterable[Launched]) -> list[Launched]:
    """Each region once, though a loop may have compiled it for many sizes."""
    found: dict[object, Launched] = {}
    for region in regions:
        keys = tuple(planned.key for planned in region.kernels)
        found.setdefault((region.source.filename, tuple(region.operations), keys), region)
    return list(found.values())


def _in_order(record: RunRecord, loops: Sequence[LoopSummary]) -> list[_Piece]:
    """The regions, loops and unfused calls, by line within each source, and the cell's first."""

    def position(part: _Piece) -> tuple[str, float]:
        if isinstance(part, LoopSummary):
            return part.run.source.function, part.run.lines[0]
        if isinstance(part, Unfused):
            return part.source.function, part.line
        # On one line, what fuses is more often the argument of an unfused call than the user of its result.
        return part.source.function, min((origin.line for origin in part.operations), default=0) - 0.5

    return sorted([*distinct_regions(record.launched), *loops, *record.unfused], key=position)
