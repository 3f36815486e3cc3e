"""The value of a stage at one point of its loops, with everything that is inlined into it."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from fuser_magic.graph.nodes import Constant, Elementwise, Scalar, View
from fuser_magic.loops.emitter import Emitter
from fuser_magic.loops.indexing import Coordinate
from fuser_magic.loops.ir import Value
from fuser_magic.schedule.stages import Stage
from fuser_magic.schedule.tensor import Tensor
from fuser_magic.symbolic import ZERO

Point: TypeAlias = tuple[Coordinate, ...]


def evaluate(
    emitter: Emitter, stage: Stage, point: Point, in_memory: Container[Tensor], load: Callable[[Tensor, Point], Value]
) -> Value:
    """For a reduction, this is the term at `point`. Two passes stand in for recursion, which long cells would exhaust."""
    tensors = [stage.tensor, *stage.inlined]
    needs: dict[Tensor, dict[Point, list[Point]]] = {tensor: {} for tensor in tensors}
    needs[stage.tensor][point] = []
    for tensor in tensors:
        if tensor is stage.tensor or tensor not in in_memory:
            for at in needs[tensor]:
                needs[tensor][at] = _operand_points(tensor, at)
                for (operand, _), operand_at in zip(tensor.operands, needs[tensor][at]):
                    needs[operand].setdefault(operand_at, [])

    values: dict[tuple[Tensor, Point], Value] = {}
    for tensor in reversed(tensors):
        for at, operand_points in needs[tensor].items():
            if tensor is not stage.tensor and tensor in in_memory:
                values[tensor, at] = load(tensor, at)
            else:
                operands = [values[operand, where] for (operand, _), where in zip(tensor.operands, operand_points)]
                values[tensor, at] = _compute(emitter, tensor, operands)
    return values[stage.tensor, point]


def _operand_points(tensor: Tensor, point: Point) -> list[Point]:
    if isinstance(tensor.node, View):
        picked = []
        for pick, start in zip(tensor.node.picks, tensor.starts):
            position, guards = Coordinate(ZERO) if pick.axis is None else point[pick.axis]
            picked.append(Coordinate(position * pick.step + start, guards))
        return [tuple(picked)]
    return [tuple(point[link.axis] if link else Coordinate(ZERO) for link in links) for _, links in tensor.operands]


def _compute(emitter: Emitter, tensor: Tensor, operands: Sequence[Value]) -> Value:
    match node := tensor.node:
        case Constant():
            return emitter.number(node.value)
        case Scalar():
            return emitter.argument(node)
        case Elementwise():
            name = tensor.name if node in tensor.schedule.group.names else ""
            return emitter.apply(node.op, *operands, dtype=node.dtype, origin=node.origin, name=name)
    return operands[0]
