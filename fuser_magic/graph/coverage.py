"""Which nodes a graph computes in full. A kernel skips the elements that nothing reads, and their faults with them."""

from __future__ import annotations

from collections.abc import Iterable

from fuser_magic.graph.nodes import Graph, Node, View


def computed_whole(graph: Graph) -> set[Node]:
    """Conservative: it misses a node that is covered only by slices along several axes."""
    whole = {output.node for output in graph.outputs}
    views: dict[Node, list[View]] = {}
    for node in reversed(graph.nodes):
        if node in whole or node.size == 1 or _cover(node, views.get(node, ())):
            whole.add(node)
            if isinstance(node, View):
                views.setdefault(node.operands[0], []).append(node)
            else:
                whole.update(node.operands)
    return whole


def _cover(node: Node, views: Iterable[View]) -> bool:
    slices: dict[int, list[range]] = {}  # of the views that cut one axis alone
    for view in views:
        moving = [p.axis for p, extent in zip(view.view_map, node.shape) if extent > 1 and p.axis is not None]
        if len(set(moving)) < len(moving):
            continue  # a diagonal
        taken = [
            range(p.start, p.start + p.step * (1 if p.axis is None else view.shape[p.axis]), p.step)
            for p in view.view_map
        ]
        cut = [axis for axis, extent in enumerate(node.shape) if len(taken[axis]) < extent]
        if not cut:
            return True
        if len(cut) == 1 and taken[cut[0]].step == 1:
            slices.setdefault(cut[0], []).append(taken[cut[0]])
    return any(_covered_prefix(ranges) == node.shape[axis] for axis, ranges in slices.items())


def _covered_prefix(ranges: Iterable[range]) -> int:
    """The largest n for which the ranges cover `range(n)`."""
    end = 0
    for each in sorted(ranges, key=lambda each: each.start):
        end = max(end, each.stop) if each.start <= end else end
    return end
