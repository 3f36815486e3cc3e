"""Rough costs, in vector instructions for each element."""

from __future__ import annotations

import math
from collections.abc import Container

from fuser_magic.graph.nodes import Constant, Elementwise, Gather, Node, Reduce
from fuser_magic.graph.primitives import PRIMITIVES

CACHED_BYTES = 1 << 18  # a buffer up to this size stays in the second-level cache
_FURTHEST_LOOK = 64  # nodes; looking no further keeps planning linear


def cost_of(node: Node) -> int:
    if isinstance(node, Gather):
        return 16
    if not isinstance(node, Elementwise | Reduce):
        return 0
    last = node.operands[-1]
    if node.op == "divide" and isinstance(last, Constant) and math.frexp(last.value.item())[0] == 0.5:
        return 1  # a power of two has an exact reciprocal
    return PRIMITIVES[node.op].cost


def cost_inlined(node: Node, stored: Container[Node]) -> float:
    """Of `node` and all that is computed for it, back to loads from inputs and from `stored` nodes."""
    found, seen, cost = [node], {node}, 0
    for current in found:
        if len(found) > _FURTHEST_LOOK:
            return math.inf
        if current is not node and (current in stored or not current.operands):
            cost += current.size > 1
            continue
        cost += cost_of(current)
        found += [operand for operand in dict.fromkeys(current.operands) if operand not in seen]
        seen.update(current.operands)
    return cost
