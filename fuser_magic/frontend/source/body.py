"""The code of a cell or a function as numbered steps, with the queries that the tracer and the JIT make about it."""

from __future__ import annotations

import ast
import bisect
import operator
from collections.abc import Sequence
from functools import cached_property

from fuser_magic.frontend.source import liveness
from fuser_magic.frontend.source.liveness import Names
from fuser_magic.frontend.source.steps import Block, Statement, Step, outline, statements_in


class Body:
    def __init__(self, nodes: Sequence[ast.stmt], droppable: Names, parameters: Names | None = None) -> None:
        """The variables in `droppable` need not hold anything when the code ends. A cell has no `parameters`."""
        self.nodes, self.block, self.droppable = nodes, outline(nodes), droppable
        self.is_function = parameters is not None
        self.unbound_at_start = Names() if parameters is None else droppable - parameters
        self.positions: dict[int, tuple[Block, int]] = {}  # for each step, its statement's block and index in it
        self.steps: dict[int, Step] = {}
        for block, place in statements_in(self.block):
            for step in block[place].steps:
                self.positions[step.index], self.steps[step.index] = (block, place), step

    def __str__(self) -> str:
        lines = []
        for index, step in sorted(self.steps.items()):
            operands = "".join(f" #{self.statement(index).indices[operand]}" for operand in step.operands)
            detail = getattr(step.node, "id", getattr(step.node, "attr", getattr(step.node, "op", step.node)))
            name = repr(detail.value) if isinstance(detail, ast.Constant) else type(detail).__name__
            lines.append(f"#{index} = {detail if isinstance(detail, str) else name}{operands}")
        return "\n".join(lines)

    def statement(self, index: int) -> Statement:
        block, place = self.positions[index]
        return block[place]

    def enclosing(self, index: int) -> list[Statement]:
        """The compound statements that hold a step in one of their blocks, from the outermost in."""
        found, block = [], self.block
        while block is not self.positions[index][0]:
            found.append(block[bisect.bisect(block, index, key=operator.attrgetter("start")) - 1])
            block = next(nested for nested in reversed(found[-1].blocks) if nested and nested[0].start <= index)
        return found

    def loop_variable(self, start: int, end: int) -> str | None:
        """The variable of the `for` loop whose whole body is these steps, provided that they do not assign it."""
        block, _ = self.positions[start]
        if not start or (block[0].start, block[-1].end) != (start, end):
            return None
        match (loop := self.statement(start - 1)).node:
            case ast.For(ast.Name(name)) if loop.blocks[0] is block:
                return None if name in liveness.names_bound(each.node for each in block) else name
        return None

    def names_bound_outside(self, start: int, end: int) -> Names:
        block, place = self.positions[start]
        inside = liveness.names_bound(statement.node for statement in block[place:] if statement.end <= end)
        return liveness.names_bound(self.nodes) - inside

    def dead_at(self, statement: Statement, index: int) -> tuple[Names, bool]:
        """The variables that nothing reads from step `index` on, and whether some function is yet to be called."""
        if not self.droppable:
            return Names(), False
        before, after = self._liveness.before[statement], self._liveness.after[statement]
        live = after if index >= statement.end else before | after
        if statement.start < index < statement.end and not statement.blocks:
            remaining = (step for step in statement.steps if step.index >= index)
            live = after.union(*(liveness.names_read([step.node], set(step.operands)) for step in remaining))
        calls = liveness.CALL in live
        return self.droppable - live - (self._read_indirectly if calls or self.is_function else Names()), calls

    @cached_property
    def has_loop(self) -> bool:
        return any(isinstance(part, ast.For | ast.While) for node in self.nodes for part in ast.walk(node))

    @cached_property
    def read_by_sums(self) -> Names:
        """The names read by generators passed to `sum`. Only the built-in `sum` is sure to consume them at once."""
        return liveness.names_read_indirectly(self.nodes, False) - self._read_indirectly

    @cached_property
    def _read_indirectly(self) -> Names:
        names = liveness.names_read_indirectly(self.nodes, True)
        return self.droppable if liveness.REFLECTIVE.intersection(liveness.names_read(self.nodes)) else names

    @cached_property
    def _liveness(self) -> liveness.Liveness:
        return liveness.Liveness(self.block)
