"""Finds the longest region that starts at a step. Tracing has no effects, so on a stop it simply starts over."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import fuser_magic.capture.operations  # noqa: F401  (fills the table)
from fuser_magic.capture.abstract.host import HostProgram
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Boundary, Escape, Foreseen, Host, Stop, Trivial
from fuser_magic.capture.source.steps import Statement
from fuser_magic.capture.tracing.calls import Calls
from fuser_magic.capture.tracing.places import Places, Scope
from fuser_magic.capture.tracing.region import Ending, Region
from fuser_magic.capture.tracing.statements import Evaluator


@dataclass
class Tracer:
    statements: Sequence[Statement]  # from the one that holds `start` to the end of its block
    start: int
    namespace: dict[str, Any]
    cells: Mapping[str, CellType]
    values: Mapping[int, Any]  # of the steps before `start`
    dead_at: Callable[[Statement, int, Places], frozenset[str]]
    tried: dict[str, set[Any]] = field(default_factory=dict)
    dry: bool = False

    def region(self) -> tuple[Region, Ending | None]:
        """The caller releases the ending's places."""
        limit = self.statements[-1].end
        nothing: Region | None = None  # what to say if there is no array work, which saves later runs from tracing
        while True:
            places = Places(Trace(host := HostProgram(self.tried), self.dry))
            try:
                found = self._trace(places, limit)
            except Stop as stop:
                limit = self._cut(stop, places.trace.step)
                is_stuck = not isinstance(stop, Boundary) or limit == self.start
                nothing = Region(limit + is_stuck, host.lines, host.constants, host.may_warn, str(stop))
                nothing.clear_until, nothing.foresees_error = limit + isinstance(stop, Trivial), isinstance(stop, Foreseen)
                places.release()
                continue
            if found:
                found[0].reason = nothing.reason if nothing else ""
                return found
            places.release()
            return nothing or Region(limit, host.lines, host.constants, host.may_warn, clear_until=limit), None

    def _cut(self, stop: Stop, step: int) -> int:
        if isinstance(stop, Escape):
            return stop.step
        start = next(statement.start for statement in self.statements if statement.end > step)
        return start if isinstance(stop, Boundary) and start > self.start else step

    def _trace(self, places: Places, limit: int) -> tuple[Region, Ending] | None:
        t, calls = places.trace, Calls(Evaluator)
        cells = {
            name: Host(f"cells[{place}]", cell, fixed=True) for place, (name, cell) in enumerate(self.cells.items())
        }
        scope = Scope(places, Host("namespace", self.namespace, fixed=True), cells, is_running=True)
        for statement in self.statements:
            evaluator = calls.evaluator(scope)
            for step in statement.steps:
                t.step = step.index
                if self.start <= step.index < limit:
                    evaluator.visit(step.node)
                elif step.index in self.values:
                    evaluator.values[step.node] = t.host.fetch(f"values[{step.index}]", self.values[step.index])
            if statement.end >= limit:
                break
        if limit == self.start or not (self.dry or any(performed.is_work for performed in t.performed)):
            return None
        needed = {operand for step in statement.steps if step.index >= limit for operand in step.operands}
        waiting = {step.index: step.node for step in statement.steps if step.index < limit and step.node in needed}
        pending = {index: evaluator.values[node] for index, node in waiting.items() if index not in self.values}
        consumed = [index for index in self.values if index not in waiting]
        ending = Ending(places)
        return ending.region(limit, self.dead_at(statement, limit, places), pending, consumed), ending
