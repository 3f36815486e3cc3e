"""Finds the stages, and what each one reads. A stage needs loops of its own: it is stored, or it reduces.

Every other node is computed where it is used, once for each way that it is read. Where that would repeat too much
work, or make too much code, the node becomes a stage as well.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fuser_magic.fusion.costs import CACHED_BYTES, cost_inlined, cost_of
from fuser_magic.graph.index_maps import IndexMap, compose, same_axes
from fuser_magic.graph.nodes import (
    TINY,
    Concat,
    Elementwise,
    Empty,
    Gather,
    Graph,
    Node,
    Part,
    Reduce,
    Reshape,
    Roll,
    Shape,
    View,
)

_AS_CHEAP_AS_A_LOAD = 4
_CHEAPER_TO_STORE = 100  # repeated instructions for each element that a trip through memory is worth
_MOST_COPIES = 32  # of one node in the code of one stage
_MOST_USERS = 8  # stages that each compute one node
_MOST_TWISTS = 3  # rolls and reshapes in a row: each doubles the size of an index
_MOST_CHOICES = 4  # pieces of a join that is read through a conditional


@dataclass
class StageBody:
    """Each node comes with its axes in terms of the stage's loops, once for each way that it is read."""

    inlined: dict[Node, list[IndexMap]] = field(default_factory=dict)  # consumers first, from the stage itself
    reads: list[tuple[Node, IndexMap]] = field(default_factory=list)  # of stages and of leaves

    @cached_property
    def cost(self) -> int:
        return sum(cost_of(node) * len(ways) for node, ways in self.inlined.items())


class _Path(NamedTuple):
    stage: Node
    index_map: IndexMap
    turns: tuple[Hashable, ...] = ()  # tells apart the paths to different elements that links cannot


class Stages:
    """`also` names more nodes to make stages of. With `in_parts`, a stored join is one stage for each piece."""

    def __init__(self, graph: Graph, also: Container[Node] = (), in_parts: bool = True) -> None:
        self.bodies: dict[Node, StageBody] = {}  # of each stage, producers first
        self.parts: dict[Node, list[Node]] = {}  # of each join that is stored in parts
        self._paths: dict[Node, dict[_Path, float]] = {}  # with how many elements each path asks for
        outputs = {output.node for output in graph.outputs}
        tables = {node.operands[0] for node in graph.nodes if isinstance(node, Gather)}
        self._known = outputs | tables | {node for node in graph.nodes if isinstance(node, Reduce) or node in also}
        shifted = Counter(node.operands[0] for node in graph.nodes if isinstance(node, View))
        shifted.update(2 * [node.operands[0] for node in graph.nodes if isinstance(node, Roll)])
        self._judged_apart = self._known | {node for node in shifted if shifted[node] > 1}  # each level of a stencil
        self._twisted: set[Node] = set()  # the rolls and reshapes, and all that is computed from them
        for node in graph.nodes:
            if isinstance(node, Roll | Reshape) or any(
                o in self._twisted and o not in self._known for o in node.operands
            ):
                self._twisted.add(node)
        for node in reversed(graph.nodes):
            paths = self._paths.pop(node, {})
            if not (paths or node in outputs):
                continue  # a join that its consumer took apart
            is_stage = node in outputs or (bool(node.operands) and (node in self._known or self._repeats(node, paths)))
            if node.operands and not is_stage:
                self._inline(node, paths)
                continue
            for path in paths:
                self.bodies[path.stage].reads.append((node, path.index_map))
            if is_stage:
                self._add_stage(node, in_parts and (_has_many_pieces(node) or not paths))
        self.bodies = dict(reversed(self.bodies.items()))

    def _add_stage(self, node: Node, in_parts: bool) -> None:
        stages = [node]
        if in_parts and isinstance(_skip_copies(node, self._known), Concat | Empty):
            stages = self.parts[node] = list(_parts_of(node, self._known))
        for stage in reversed(stages):
            self.bodies[stage] = StageBody()
            self._inline(stage, {_Path(stage, same_axes(stage.space)): math.prod(stage.space)})

    def _inline(self, node: Node, paths: dict[_Path, float]) -> None:
        for path in paths:
            self.bodies[path.stage].inlined.setdefault(node, []).append(path.index_map)
        turn = _turn_at(node)
        for place, (operand, index_map) in enumerate(node.reads):
            share, turns = (operand.size / node.size, (place,)) if isinstance(node, Concat) else (1.0, turn)
            onward = self._paths.setdefault(operand, {})
            for path, elements in paths.items():
                onward[_Path(path.stage, compose(path.index_map, index_map), path.turns + turns)] = elements * share

    def _repeats(self, node: Node, paths: dict[_Path, float]) -> bool:
        """Whether computing the node along each of these paths would be worse than storing it."""
        if isinstance(node, View):
            return False
        if _has_many_pieces(node):
            return True
        if node in self._twisted and max(map(_twists, paths)) >= _MOST_TWISTS:
            return True
        # The scheduler hoists or buffers a small value under a broadcast, with no help.
        most = node.size if node.nbytes <= CACHED_BYTES else math.inf
        if len(paths) == 1 and min(most, *paths.values()) <= node.size:
            return False
        copies = Counter(path.stage for path in paths)
        if max(copies.values()) > _MOST_COPIES:
            return True
        work = dict.fromkeys(copies, 0.0)
        for path, elements in paths.items():
            work[path.stage] += min(most, elements) / node.size
        if len(copies) > _MOST_USERS and len(copies) * cost_inlined(node, self._known) > _CHEAPER_TO_STORE:
            return True
        repeats = sum(max(0, times - 1) for times in work.values())
        cost = cost_inlined(node, self._judged_apart) if repeats else 0
        return cost > _AS_CHEAP_AS_A_LOAD and repeats * cost > _CHEAPER_TO_STORE


def _turn_at(node: Node) -> tuple[Hashable, ...]:
    if isinstance(node, View):
        return tuple(
            (axis, entry.start) for axis, entry in enumerate(node.view_map) if entry.axis is None and entry.start
        )
    return (node,) if isinstance(node, Roll | Reshape) else ()


def _twists(path: _Path) -> int:
    return sum(isinstance(turn, Node) for turn in path.turns)


def _has_many_pieces(node: Node) -> bool:
    """A tiny axis is unrolled, and so chooses its pieces at compile time."""
    return isinstance(node, Concat) and len(node.operands) > _MOST_CHOICES and node.shape[node.axis] > TINY


def _skip_copies(node: Node, stored: Container[Node]) -> Node:
    while isinstance(node, Elementwise) and node.op == "copy" and node.operands[0] not in stored:
        node = node.operands[0]
    return node


def _parts_of(whole: Node, stored: Container[Node]) -> Iterator[Part]:
    first = _skip_copies(whole, stored)
    pending: list[tuple[Node, Shape]] = [(first, (0,) * len(whole.shape))]
    while pending:
        piece, starts = pending.pop()
        if isinstance(piece, Concat) and (piece is first or piece not in stored):
            for operand, start in zip(piece.operands[::-1], piece.starts[::-1]):
                pending.append((operand, tuple(at + start * (axis == piece.axis) for axis, at in enumerate(starts))))
        elif not isinstance(piece, Empty):
            yield Part(piece.shape, piece.dtype, (piece,), whole.origin, whole, starts)
