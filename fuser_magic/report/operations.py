"""Puts a graph's primitives back together into the operations that the user wrote."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fuser_magic.graph.nodes import Constant, Graph, Input, Node, Reshape, Scalar, View


@dataclass(eq=False)
class UserOperation:
    result: Node
    nodes: list[Node] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)  # the results of other operations, and what came from outside

    @property
    def is_view(self) -> bool:
        return all(isinstance(node, View | Reshape) for node in self.nodes)


def operations_of(nodes: Sequence[Node], outside: Collection[Node], results: Collection[Node]) -> list[UserOperation]:
    """`nodes` and the returned list are in topological order. Each node in `results` ends an operation."""
    users: dict[Node, set[UserOperation]] = {}
    operations: list[UserOperation] = []
    for node in reversed(nodes):
        if node in outside or isinstance(node, Constant | Scalar | Input):
            continue
        operation, *others = users.get(node) or [None]
        if operation is None or others or node in results or not _is_same_call(operation.result, node):
            operations.append(operation := UserOperation(node))
        operation.nodes.append(node)
        for operand in node.operands:
            users.setdefault(operand, set()).add(operation)
    for operation in operations:
        inside = set(operation.nodes)
        operands = (operand for node in reversed(operation.nodes) for operand in node.operands)
        operation.reads = [n for n in dict.fromkeys(operands) if n not in inside and not isinstance(n, Constant)]
    return operations[::-1]


def _is_same_call(one: Node, other: Node) -> bool:
    return one.origin._replace(is_quiet=other.origin.is_quiet) == other.origin


def unfused_bytes(graph: Graph) -> int:
    """The memory traffic of one run if each operation read its operands and wrote its result, as in NumPy."""
    operations = operations_of(graph.nodes, (), {*graph.names, *(output.node for output in graph.outputs)})
    arrays = (node for each in operations if not each.is_view for node in (each.result, *each.reads))
    return sum(stored_bytes(node) for node in arrays if node.size > 1)


def stored_bytes(node: Node) -> int:
    """Broadcasting repeats elements without storing them again."""
    if isinstance(node, Input):
        return math.prod(extent for extent, step in zip(node.shape, node.strides) if step) * node.dtype.itemsize
    if isinstance(node, View):
        return min(node.size * node.dtype.itemsize, stored_bytes(node.operands[0]))
    return node.size * node.dtype.itemsize


def names_of(node: Node, names: Mapping[Node, tuple[str, ...]]) -> str:
    return ", ".join(names.get(node, ()))
