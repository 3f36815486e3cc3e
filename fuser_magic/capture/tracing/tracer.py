"""Finds the longest region that starts at a step. Tracing has no effects, so on a stop it simply starts over."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import fuser_magic.capture.operations  # noqa: F401  (fills the table)
from fuser_magic.capture.abstract.host import HostProgram
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Boundary, Escape, Foreseen, Host, Stop, Trivial
from fuser_magic.capture.source.steps import Statement, Step
from fuser_magic.capture.tracing.calls import Calls
from fuser_magic.capture.tracing.places import Places, Scope
from fuser_magic.capture.tracing.region import Ending, Region
from fuser_magic.capture.tracing.statements import Evaluator

_STORING = ast.Delete, ast.Import, ast.ImportFrom  # these may stop after some of their stores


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
        self._limit = self.statements[-1].end
        self._nothing: Region | None = None  # what to say if there is no array work, so that later runs need not trace
        while True:
            places = Places(Trace(host := HostProgram(self.tried), self.dry))
            found = None
            try:
                if found := self._end(places, *self._evaluate(places)):
                    return found
                return self._nothing or Region(
                    self._limit, host.lines, host.constants, host.may_warn, "", self._limit
                ), None
            except Stop as stop:
                self._cut(stop, places.trace)
            finally:
                if not found:
                    places.release()

    def _cut(self, stop: Stop, t: Trace) -> None:
        limit = stop.step if isinstance(stop, Escape) else t.step
        if isinstance(stop, Boundary):
            # What comes after the last write does better in the next region, with the work that uses it.
            starts = [statement.start for statement in self.statements if self.start < statement.start <= t.step]
            after_writes = (start for start in starts if t.last_write is not None and start > t.last_write)
            limit = next(after_writes, starts[-1] if starts else t.step)
        is_stuck = not isinstance(stop, Boundary) or limit == self.start
        self._limit = limit
        self._nothing = Region(limit + is_stuck, t.host.lines, t.host.constants, t.host.may_warn, str(stop))
        self._nothing.clear_until = limit + isinstance(stop, Trivial)
        self._nothing.foresees_error = isinstance(stop, Foreseen)

    def _evaluate(self, places: Places) -> tuple[Statement, Evaluator]:
        """Goes as far as the limit, and returns the statement that it got to."""
        t, calls = places.trace, Calls(Evaluator)
        cells = {name: Host(f"cells[{n}]", cell, fixed=True) for n, (name, cell) in enumerate(self.cells.items())}
        scope = Scope(places, Host("namespace", self.namespace, fixed=True), cells, is_running=True)
        for statement in self.statements:
            evaluator = calls.evaluator(scope)
            for step in statement.steps:
                if self.start <= step.index < self._limit:
                    self._visit(evaluator, step)
                elif step.index in self.values:
                    evaluator.values[step.node] = t.host.fetch(f"values[{step.index}]", self.values[step.index])
            if statement.end >= self._limit:
                break
        return statement, evaluator

    def _visit(self, evaluator: Evaluator, step: Step) -> None:
        t = evaluator.t
        t.step, actions = step.index, t.actions
        try:
            evaluator.visit(step.node)
        except Stop as stop:
            if t.actions > actions + 1 or isinstance(stop, Boundary) or isinstance(step.node, _STORING):
                raise
            self._cut(stop, t)  # the step has changed nothing, so there is no need to start over

    def _end(self, places: Places, statement: Statement, evaluator: Evaluator) -> tuple[Region, Ending] | None:
        limit = self._limit
        if limit == self.start or not (self.dry or any(performed.is_work for performed in places.trace.performed)):
            return None
        needed = {operand for step in statement.steps if step.index >= limit for operand in step.operands}
        waiting = {step.index: step.node for step in statement.steps if step.index < limit and step.node in needed}
        pending = {index: evaluator.values[node] for index, node in waiting.items() if index not in self.values}
        consumed = [index for index in self.values if index not in waiting]
        ending = Ending(places)
        region = ending.region(limit, self.dead_at(statement, limit, places), pending, consumed)
        region.reason = self._nothing.reason if self._nothing else ""
        return region, ending
