"""Merges stages into groups while the graph stays acyclic and a scheduler accepts the union."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fuser_magic.fusion.reads import Reach, reach_of
from fuser_magic.fusion.space import LoopSpace, Refusal, line_up, refusal_of
from fuser_magic.graph.layout import dense_strides
from fuser_magic.graph.nodes import Elementwise, Graph, Input, Node, Reduce, Shape, upstream

_CHEAPER_TO_STORE = 100  # the cost past which a value is stored rather than computed by two kernels
_GROUPS_TRIED = 8  # how far back a stage looks for a group, which keeps long cells linear


@dataclass(frozen=True, eq=False)
class Group:
    space: LoopSpace
    stored: tuple[Node, ...]
    names: Mapping[Node, tuple[str, ...]]
    boundary: Refusal | None  # why it is not part of an earlier group

    @cached_property
    def sources(self) -> list[Node]:
        """The arrays that it reads from memory."""
        reads = (node for stage in self.space.dims for node, _ in self.space.reach[stage].reads)
        return [node for node in dict.fromkeys(reads) if node in self.space.strides and node not in self.space.dims]

    @cached_property
    def nodes(self) -> list[Node]:
        return upstream(self.space.dims, set(self.sources).__contains__)


def describe(node: Node, names: Mapping[Node, tuple[str, ...]]) -> str:
    return f"`{names[node][0]}`" if node in names else f"the {node.origin.op or node.label} on line {node.origin.line}"


def find_groups(graph: Graph) -> list[Group]:
    """Groups in an order that they can run in."""
    stages = _stages(graph)
    groups = _Grouping(graph, stages).merged()
    if shared := _worth_storing(groups, stages):
        return _Grouping(graph, stages | shared).merged()
    return groups


def single_group(graph: Graph) -> Group:
    """The whole graph as one kernel, which any schedule by hand may span."""
    grouping = _Grouping(graph, _stages(graph))
    return grouping.finish([grouping.stages], [None])[0]


def _stages(graph: Graph) -> set[Node]:
    return {output.node for output in graph.outputs} | {node for node in graph.nodes if isinstance(node, Reduce)}


def _worth_storing(groups: Sequence[Group], stages: set[Node]) -> set[Node]:
    """The last nodes of costly stretches that more than one group would compute."""
    users: dict[Node, set[Group]] = {}
    for group in groups:
        for node in group.nodes:
            users.setdefault(node, set()).add(group)
    ends = {operand for node in users for operand in node.operands if users.get(operand, set()) > users[node]}
    candidates = (node for node in users if node in ends and isinstance(node, Elementwise) and node not in stages)
    chosen = set(stages)
    for node in candidates:
        if reach_of(node, chosen).cost > _CHEAPER_TO_STORE:
            chosen.add(node)
    return chosen - stages


class _Grouping:
    def __init__(self, graph: Graph, stages: set[Node]) -> None:
        self.graph = graph
        self.stages = [node for node in graph.nodes if node in stages]
        self.reach: dict[Node, Reach] = {stage: reach_of(stage, stages) for stage in self.stages}
        self.outputs: dict[Node, Shape] = {output.node: output.strides for output in graph.outputs}

    def merged(self) -> list[Group]:
        if not self._refusal(self.stages):
            return self.finish([self.stages], [None])
        members: list[list[Node]] = []
        boundaries: list[Refusal | None] = []
        home: dict[Node, int] = {}
        for stage in sorted(self.stages, key=self._depths().__getitem__):
            # Groups run in order, so joining one before a producer's would make a cycle.
            earliest = max((home[node] for node in self._producers(stage)), default=0)
            refusals = []
            for place in range(max(earliest, len(members) - _GROUPS_TRIED), len(members)):
                refusals.append(self._refusal([*members[place], stage]))
                if not refusals[-1]:
                    break
            else:
                place = len(members)
                members.append([])
                boundaries.append(refusals[0] if refusals else None)
            members[place].append(stage)
            home[stage] = place
        return self.finish(members, boundaries)

    def finish(self, members: Sequence[Sequence[Node]], boundaries: Sequence[Refusal | None]) -> list[Group]:
        crossing = {
            node for group in members for stage in group for node in self._producers(stage) if node not in group
        }
        groups = []
        for group, boundary in zip(members, boundaries):
            stored = tuple(stage for stage in group if stage in self.outputs or stage in crossing)
            groups.append(Group(self._space(group, stored), stored, self.graph.names, boundary))
        return groups

    def _producers(self, stage: Node) -> list[Node]:
        return [node for node, _ in self.reach[stage].reads if node in self.reach]

    def _depths(self) -> dict[Node, int]:
        depths: dict[Node, int] = {}
        for stage in self.stages:
            depths[stage] = 1 + max((depths[node] for node in self._producers(stage)), default=0)
        return depths

    def _space(self, stages: Sequence[Node], stored: Iterable[Node]) -> LoopSpace:
        reads = [node for stage in stages for node, _ in self.reach[stage].reads]
        strides: dict[Node, Shape] = {node: node.strides for node in reads if isinstance(node, Input)}
        for node in (*stored, *(node for node in reads if node in self.reach and node not in stages)):
            strides[node] = self.outputs.get(node) or dense_strides(node.shape)
        return line_up(stages, self.reach, strides)

    def _refusal(self, stages: Sequence[Node]) -> Refusal | None:
        space = self._space(stages, (stage for stage in stages if stage in self.outputs))
        return refusal_of(space, lambda node: describe(node, self.graph.names))
