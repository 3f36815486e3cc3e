"""What a stage reads. A stage is a node that needs loops of its own: a stored result or a reduction.

Every other node is computed where it is used, so a stage reads through them, to stages and inputs.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from fuser_magic.graph.links import Link, Links, compose
from fuser_magic.graph.nodes import Elementwise, Node, Reduce, upstream
from fuser_magic.graph.primitives import PRIMITIVES


@dataclass(frozen=True)
class Reach:
    inlined: tuple[Node, ...]  # the stage and the nodes computed inside it
    reads: tuple[tuple[Node, Links], ...]  # stages and leaves, with their axes in terms of the stage's loops

    @property
    def cost(self) -> int:
        return sum(map(cost_of, self.inlined))


def cost_of(node: Node) -> int:
    return PRIMITIVES[node.op].cost if isinstance(node, Elementwise | Reduce) else 0


def reach_of(stage: Node, stages: Container[Node]) -> Reach:
    paths: dict[Node, dict[Links, None]] = {stage: {tuple(map(Link, range(len(stage.space)))): None}}
    inlined: list[Node] = []
    reads: list[tuple[Node, Links]] = []
    for node in reversed(upstream([stage], stages.__contains__)):
        if node is not stage and (node in stages or not node.operands):
            reads.extend((node, links) for links in paths[node])
            continue
        inlined.append(node)
        for operand, links in node.reads:
            paths.setdefault(operand, {}).update((compose(outer, links), None) for outer in paths[node])
    return Reach(tuple(inlined), tuple(reads))
